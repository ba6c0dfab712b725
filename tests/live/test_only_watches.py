import copy
import gc
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from ckpt_callbacks import ParamUpdateWarning
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.events import texts
from tests.live.loops import loss_of, network, train

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, nesterov=True, foreach=True),
}


class WithUnusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = network(), nn.Linear(2, 2)

    def forward(self, x):
        return self.used(x)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("budget", [None, 0])
def test_everything_ends_bit_identical(watch, name, budget):
    def run(monitored):
        random.seed(0)
        np.random.seed(0)
        model = WithUnusedLayer()
        optimizer = OPTIMIZERS[name](model.parameters())
        options = {
            "memory_budget": budget,
            "severity": {"no-gradient": "info"},
            "device_check": True,
        }
        monitor = watch(model, optimizer, every_n_steps=7, **options) if monitored else None
        train(model, optimizer, monitor, 30)
        loss_of(model).backward()
        if monitored:
            monitor.close()
            assert monitor.report.step == 30
        gradients = [weight.grad for weight in model.used.parameters()]
        streams = torch.get_rng_state(), random.random(), np.random.random()
        return model.state_dict(), optimizer.state_dict()["state"], gradients, streams

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_model_pickled_mid_run_loads_without_this_package(watch):
    model = WithUnusedLayer()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, watch(model, optimizer), 5)
    assert model.unused._forward_pre_hooks  # it is under suspicion right now
    data = pickle.dumps((model, optimizer))
    assert b"ckpt_callbacks" not in data
    x = torch.randn(3, 2)
    for clone in (pickle.loads(data)[0], copy.deepcopy(model)):
        assert not clone.unused._forward_pre_hooks
        assert torch.equal(clone.unused(x), model.unused(x))
    assert torch.equal(torch.jit.script(model.unused)(x), model.unused(x))


def test_the_users_own_hooks_survive_a_copy_and_the_monitor(watch):
    model = WithUnusedLayer()
    model.unused.register_forward_pre_hook(lambda module, args: 0 * args[0])
    optimizer = torch.optim.AdamW(model.parameters())
    with watch(model, optimizer, severity={"no-gradient": "info"}) as monitor:
        train(model, optimizer, monitor, 5)
        clone = copy.deepcopy(model)
    for layer in (clone.unused, model.unused):
        assert (len(layer._forward_pre_hooks), vars(layer._forward_pre_hooks)) == (1, {})
        assert torch.equal(layer(torch.ones(2)), layer.bias)


def test_close_leaves_no_hook_behind(watch):
    model = WithUnusedLayer()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(ParamUpdateWarning, match="no-gradient"), watch(model, optimizer) as monitor:
        train(model, optimizer, monitor, 5)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


@pytest.mark.parametrize("way", ["wrapper", "in place", "function", "step"])
def test_compiled_code_does_not_recompile(watch, way):
    def compilations(monitored):
        torch._dynamo.reset()
        counter, model, loss = CompileCounter(), WithUnusedLayer(), loss_of
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if way == "wrapper":
            model = torch.compile(model, backend=counter)
        elif way == "in place":
            model.compile(backend=counter)
        elif way == "function":
            loss = torch.compile(loss_of, backend=counter)
        else:
            optimizer.step = torch.compile(optimizer.step, backend=counter)
        options = {"severity": {"no-gradient": "info"}, "device_check": True}
        monitor = watch(model, optimizer, **options) if monitored else None
        train(model, optimizer, monitor, 55, loss)
        if monitored:
            [finding] = [finding for finding in monitor.findings if finding.rule == "no-gradient"]
            assert finding.names == ["unused.weight", "unused.bias"]
            assert "unknown" in finding.message
        return counter.frame_count

    assert 0 < compilations(False) == compilations(True)


@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_training_step_gets_no_graph_of_ours(watch, inside):
    def graphs(monitored):
        torch._dynamo.reset()
        counter, model = CompileCounter(), WithUnusedLayer()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"severity": {"no-gradient": "info"}, "every_n_steps": 4}
        monitor = watch(model, optimizer, **options) if monitored else None
        step = torch.compile(
            lambda: train(model, optimizer, monitor if inside else None, 1), backend=counter
        )
        for _ in range(8):
            step()
            if monitor and not inside:
                monitor.step()
        assert not monitored or monitor.report.step == 8
        return counter.frame_count

    assert 0 < graphs(False) == graphs(True)


class Tokens(nn.Module):
    """Its padding row is zero, so the monitor counts which tokens are looked up."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 50)

    def forward(self, ids):
        self.head.weight = self.table.weight
        return self.head(self.table(ids)).square().mean()


def test_counting_tokens_stays_out_of_traces_and_transforms(watch):
    model, ids = Tokens(), torch.randint(50, (4, 6))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = watch(model, optimizer)
    for _ in range(2):  # before its counts exist, and after
        train(model, optimizer, monitor, 1, lambda model: model(ids))
        assert model.table._forward_pre_hooks
        assert "index_add" not in str(torch.jit.trace(model.table, ids).inlined_graph)
        assert torch.func.grad(lambda scale: (scale * model.table(ids)).sum())(torch.ones(()))


def test_a_forward_that_ties_weights_compiles_whole(watch):
    torch._dynamo.reset()
    counter, model, ids = CompileCounter(), Tokens(), torch.randint(50, (4, 6))
    model(ids)
    optimizer = torch.optim.AdamW(model.parameters())
    loss = torch.compile(lambda model: model(ids), backend=counter, fullgraph=True)
    train(model, optimizer, monitor := watch(model, optimizer), 25, loss)
    assert monitor.report.summary.update_rate == 1
    assert counter.frame_count <= 2  # once more when the hook on new parameters goes


def test_a_fault_of_its_own_warns_once_and_training_goes_on(watch):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = watch(model, optimizer, every_n_steps=5)
    train(model, optimizer, monitor, 4)
    model.named_children = None  # only the monitor's walk calls it
    before = model[0].weight.clone()
    with pytest.warns(ParamUpdateWarning, match="switched itself off") as caught:
        train(model, optimizer, monitor, 20)
    monitor.close()
    assert len(caught) == 1
    [finding] = monitor.findings
    for text in (str(caught[0].message), finding.message, texts("runs")["findings"][-1]):
        assert "Traceback" in text
        assert "in named_modules" in text
    assert str(monitor.report).startswith("WARNING (not-watched)")
    assert not torch.equal(model[0].weight, before)


def test_a_dropped_optimizer_or_monitor_is_freed(watch):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = ParamUpdateMonitor(model, optimizer, device_check=False)
    train(model, optimizer, monitor, 5)
    first, optimizer = weakref.ref(optimizer), torch.optim.AdamW(model.parameters())
    gc.collect()
    assert first() is None
    train(model, optimizer, monitor, 45)
    assert (monitor.report.step, monitor.findings) == (50, [])

    snapshots, monitor = weakref.ref(monitor._monitor._weights._observer), None
    gc.collect()
    assert snapshots() is None


def test_tensors_that_cannot_be_read_never_break_a_check(watch, capsys):
    model = network()
    model.on_meta = nn.Parameter(torch.empty(4, device="meta"))
    model.sparse = nn.Parameter(torch.eye(3).to_sparse())
    model.offloaded = nn.Parameter(torch.ones(64))
    model.offloaded.untyped_storage().resize_(0)
    packed = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    model.packed = nn.Parameter(packed, requires_grad=False)
    model.eight_bit = nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
    optimizer = torch.optim.AdamW(model.parameters())
    with (
        pytest.warns(ParamUpdateWarning, match="not-watched"),
        watch(model, optimizer, expect_frozen=["packed", "eight_bit"]) as monitor,
    ):
        train(model, optimizer, monitor, 25)
    assert [finding.names for finding in monitor.findings] == [
        ["on_meta", "offloaded"],
        ["sparse", "packed"],
    ]
    assert str(monitor.report).startswith("WARNING (not-watched)")
    assert monitor.report.summary.tensors == 6
    assert capsys.readouterr().out.count("Not checked: 3 tensors") == 1


def test_checks_work_under_inference_mode_and_autocast(watch):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.inference_mode():
        monitor = watch(model, optimizer, every_n_steps=2)
    with torch.autocast("cpu", cache_enabled=False):
        train(model, optimizer, monitor, 6)
    assert monitor.report.summary.update_rate == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_running_out_of_memory_degrades_the_snapshot():
    script = """
import resource, torch
from ckpt_callbacks.torch import ParamUpdateMonitor
model = torch.nn.Linear(4, 4)
model.huge = torch.nn.Parameter(torch.empty(1 << 27))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (480 << 20), resource.RLIM_INFINITY))
monitor = ParamUpdateMonitor(model, optimizer, memory_budget=None, device_check=False)
model(torch.ones(4)).sum().backward()
optimizer.step()
monitor.step()
print({name: (tensor.changed, tensor.exact) for name, tensor in monitor.report.tensors.items()})
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "since memory ran out" in result.stdout
    assert "{'weight': (True, True), 'bias': (True, True), 'huge': (False, False)}" in result.stdout
