"""Where snapshots lie, and when the host waits for the device."""

import gc

import pytest
import torch
from torch import nn

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.gpu.models import Net, train

MIB = 1 << 20


def on_the_device(**settings):
    with torch.device("cuda"):
        model = Net()
    return model, model.optimizer(fused=True, **settings)


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0}, {"trace_gradients": True}], ids=str)
def test_only_checks_wait_for_the_device(accelerator, options):
    def waits(monitored):
        model, optimizer = on_the_device()
        monitor = monitored and ParamUpdateMonitor(model, optimizer, device_check=False, **options)
        step = lambda: train(model, optimizer, monitor or None, 1, "cuda")  # noqa: E731
        found = [accelerator.waits(step) for _ in range(55)]
        if monitor:
            monitor.close()
            assert (monitor.findings, monitor.report.summary.update_rate) == ([], 1)
        return found

    waits(False)  # a library may wait when it is first used
    pairs = enumerate(zip(waits(False), waits(True), strict=True), 1)
    added = {step: watched - alone for step, (alone, watched) in pairs if watched != alone}
    assert list(added) == [1, 3, 20, 50]
    assert max(added.values()) <= 12


def test_nan_stops_the_run_within_ten_steps(accelerator):
    model, optimizer = on_the_device()
    monitor = ParamUpdateMonitor(model, optimizer, device_check=False)
    train(model, optimizer, monitor, 25, "cuda")
    model.qkv.weight.data.fill_(torch.nan)
    with pytest.raises(ParamUpdateError, match="non-finite"), monitor:
        train(model, optimizer, monitor, 10, "cuda")


@pytest.mark.parametrize(("budget", "is_exact"), [("1GiB", False), ("2GiB", True), (None, True)])
def test_only_a_raised_budget_sends_copies_to_the_host(accelerator, budget, is_exact):
    torch.manual_seed(0)
    sizes = 1000, 17 * MIB  # in float32, the second is over what stays on the device
    model = nn.ParameterList(torch.randn(size, device="cuda") for size in sizes)
    for weight in model:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    gc.collect()
    before = accelerator.allocated
    with ParamUpdateMonitor(model, optimizer, memory_budget=budget, device_check=False) as monitor:
        optimizer.step()
        monitor.step()
        assert 0 < accelerator.allocated - before < MIB
    gc.collect()
    assert accelerator.allocated <= before + 2048  # a few values stay, to check a last save
    small, large = monitor.report.tensors.values()
    assert (small.exact, large.exact) == (True, is_exact)
    assert any("stop at 64 MiB" in note for note in monitor.report.notes) != is_exact
    assert large.relative_update == pytest.approx(0.01, rel=1e-3 if is_exact else 0.05)


@pytest.mark.parametrize("free", [40, 60])
def test_a_full_gpu_is_left_to_the_training(accelerator, free):
    model = nn.ParameterList(torch.randn(4 * MIB, device="cuda") for _ in range(5))
    for weight in model:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    gc.collect()
    with (
        accelerator.with_only(free * MIB),
        ParamUpdateMonitor(model, optimizer, device_check=False) as monitor,
    ):
        for _ in range(4):
            torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")  # the activations
            optimizer.step()
            monitor.step()
    assert monitor.report.summary.update_rate == 1
    assert "since memory ran out" in monitor.report.notes[0]
