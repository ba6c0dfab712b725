"""Steps that fire no hook of their own, and weights that are not plain tensors."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from tests.diff.test_devices import watch as count_kernels
from tests.events import scalars
from tests.live.loops import loss_of, network, train


def replay(model, stepped, poison=False):
    """Does to a model what a CUDA graph's replay does: no hook fires, and the gradients stay."""
    twin = copy.deepcopy(nn.Sequential(*model))
    twin.zero_grad()
    (loss_of(twin) * (torch.nan if poison else 1)).backward()
    for weight, its_twin in zip(model.parameters(), twin.parameters(), strict=True):
        weight.grad.data.copy_(its_twin.grad)
    for weight in stepped:
        weight.data -= 0.01 * weight.grad


def captured(watch, warm_up_steps, held=slice(None), **options):
    """The monitor sees ``warm_up_steps`` eager steps before the replays."""
    model = network()
    optimizer = torch.optim.SGD(list(model.parameters())[held], 0.01)
    monitor = watch(model, optimizer, every_n_steps=10, **options)
    train(model, optimizer, monitor, warm_up_steps)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    model.optimizer = optimizer  # as a graph's user keeps it
    return model, optimizer.param_groups[0]["params"], monitor


@pytest.mark.parametrize("warm_up_steps", [0, 2, 25])
def test_replays_are_counted_logged_and_checked(watch, warm_up_steps):
    model, held, monitor = captured(watch, warm_up_steps)
    with pytest.raises(ParamUpdateError, match=r"step (4[5-9]|50): non-finite"):  # noqa: PT012
        for step in range(warm_up_steps + 1, 100):
            replay(model, held, poison=step == 45)
            monitor.step()
    assert scalars("runs")["learning_fraction/all"][:4] == [(10, 1), (20, 1), (30, 1), (40, 1)]
    assert len(monitor.findings) == 1


def test_replays_between_eager_steps_are_counted(watch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer) as monitor:
        for step in range(60):
            if step % 12:
                replay(model, model.parameters())
            else:
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
            monitor.step()
    assert (monitor.report.step, monitor.findings) == (60, [])


def test_updates_by_hand_after_the_optimizer_is_dropped_are_counted(watch):
    model, held, monitor = captured(watch, 5)
    del model.optimizer
    with monitor:
        for _ in range(15):
            replay(model, held)
            monitor.step()
    assert (monitor.report.step, monitor.findings) == (20, [])


def test_a_layer_that_the_graph_leaves_out_is_named(watch):
    model, held, monitor = captured(watch, 0, held=slice(-2))
    with pytest.raises(ParamUpdateError, match="not-in-optimizer") as caught:  # noqa: PT012
        for _ in range(10):
            replay(model, held)
            monitor.step()
    assert caught.value.findings[0].names == ["3.weight", "3.bias"]


def test_movement_that_cannot_be_counted_is_said_to_be_unwatched(watch):
    model, held, monitor = captured(watch, 5)
    for _ in range(25):
        replay(model, held[:1])
        monitor.step()
    with pytest.warns(ParamUpdateWarning, match="not-watched"):
        monitor.close()
    assert monitor.findings[0].names == ["0.weight"]


def test_the_first_step_reads_nothing_back(watch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watch(model, optimizer, checkpoint_dir="saves")
    loss_of(model).backward()
    assert count_kernels(optimizer.step).waits == 0


class Offloading:
    """An optimizer for each weight steps a copy of it, and nothing hooks this object's step()."""

    def __init__(self, weights, lr):
        self.copies = {weight: weight.detach().clone() for weight in weights}
        self.inner = [torch.optim.AdamW([each], lr) for each in self.copies.values()]

    @property
    def param_groups(self):
        return [group for inner in self.inner for group in inner.param_groups]

    def step(self):
        for (weight, its_copy), inner in zip(self.copies.items(), self.inner, strict=True):
            its_copy.grad = weight.grad
            inner.step()
            weight.data.copy_(its_copy)

    def zero_grad(self):
        for weight in self.copies:
            weight.grad = None


def offloaded(watch, held=slice(None), lr=1e-2):
    model = network()
    optimizer = Offloading(list(model.parameters())[held], lr)
    with watch(model, optimizer) as monitor:
        for _ in range(25):
            loss_of(model).backward()  # accumulated
            monitor.step()
            train(model, optimizer, monitor, 1)
    return monitor


def test_an_offloading_optimizer_is_followed(watch):
    monitor = offloaded(watch)
    assert (monitor.report.step, monitor.report.summary.learning_fraction) == (25, 1)
    assert monitor.findings == []


@pytest.mark.parametrize(
    ("bug", "rule"), [({"held": slice(2, None)}, "not-in-optimizer"), ({"lr": 0.0}, "zero-lr")]
)
def test_bugs_behind_an_offloading_optimizer_are_named(watch, bug, rule):
    with pytest.raises(ParamUpdateError, match=rule):
        offloaded(watch, **bug)


class Wrapped(torch.Tensor):
    """A weight that keeps its values in an inner tensor, as float8 training's does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        return cls(result) if func is torch.ops.aten.detach.default else result


def test_a_wrapped_weight_has_true_figures(watch):
    model = network()
    model[0].weight = nn.Parameter(Wrapped(model[0].weight.data))
    before, optimizer = model[0].weight.inner.double(), torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer) as monitor:
        train(model, optimizer, monitor, 5)
    delta = (model[0].weight.inner - before).abs().max().item()
    assert monitor.report.tensors["0.weight"].max_delta == pytest.approx(delta)
    assert (delta > 0, monitor.findings) == (True, [])


def _in_bytes(layer):
    layer.weight = nn.Parameter(torch.zeros(2048, 1, dtype=torch.uint8), requires_grad=False)


def test_a_packed_base_does_not_hide_a_save_that_lacks_what_trained(watch):
    model, base = network(), nn.Linear(64, 64, bias=False)
    _in_bytes(base)
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(nn.ModuleDict({"base": base, "used": model}), optimizer) as monitor:
        train(model, optimizer, monitor, 2)
    torch.save({"base.weight": base.weight.data}, "base.pt")
    with pytest.warns(ParamUpdateWarning, match="checkpoint-incomplete"):
        monitor.check_save("base.pt")


def _in_floats(layer):
    layer.weight = nn.Parameter(torch.zeros(1024, 1, dtype=torch.bfloat16), requires_grad=False)
    layer.weight.quant_state = SimpleNamespace(shape=(64, 64))


def _in_a_buffer(layer):
    del layer.weight
    layer.register_buffer("qweight", torch.zeros(8, 64, dtype=torch.int32))


@pytest.mark.parametrize("pack", [_in_bytes, _in_floats, _in_a_buffer])
def test_packed_weights_count_at_their_true_size(watch, capsys, pack):
    used, base = network(), nn.Linear(64, 64, bias=False)
    pack(base)
    optimizer = torch.optim.AdamW(used.parameters())
    with watch([used, base], optimizer) as monitor:
        train(used, optimizer, monitor, 2)
    assert "frozen     1 tensor, 4,096 values" in capsys.readouterr().out
    assert monitor.report.summary.trainable_fraction == pytest.approx(210 / (210 + 4096))
