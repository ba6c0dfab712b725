"""What a check asks of a GPU, counted on a stand-in for one."""

import pytest
import torch
from torch import nn

from benchmarks.counts import count
from benchmarks.llama import Idle
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.stand_in import CUDA, Costs, StandIn

MIB = 1 << 20


@pytest.mark.parametrize("hollow", [False, True])
def test_the_stand_in_counts_and_refuses(hollow):
    with StandIn(hollow) as device:
        ones, host = torch.ones(MIB, device=CUDA), torch.ones(4)
        assert (ones.device, ones[:2].is_cuda, ones.is_cpu, host.is_cpu) == (
            CUDA,
            True,
            False,
            True,
        )
        assert device.count(lambda: ones + ones) == Costs(1, 12 * MIB, peak=4 * MIB)
        assert device.count(lambda: ones.view(2, -1).T) == Costs()
        assert device.count(ones[:4].cpu) == Costs(waits=1, to_host=16)
        assert device.count(host.cuda) == Costs(waits=1, to_device=16, peak=16)
        assert device.waits(lambda: bool(ones.sum())) == 1
        with pytest.raises(RuntimeError, match="same device"):
            ones[:4] + host
        with pytest.raises(TypeError, match="numpy"):
            ones.numpy()


@pytest.mark.parametrize(
    ("backend", "launches", "reads"), [("torch", 3000, 11), ("Triton", 900, 2.1)]
)
def test_a_check_of_seven_billion_values(backend, launches, reads):
    costs, size, held = count("7B", backend)
    assert size > 13e9
    assert costs.launches < launches
    assert 2 * size < costs.traffic < reads * size < 150e9
    assert costs.waits <= 5
    assert costs.to_device + costs.to_host < 16 * MIB
    assert costs.pinned < 100
    assert costs.peak <= 330 * MIB
    assert held <= 73 * MIB


@pytest.mark.parametrize("shapes", [[(50_000_000, 16)], [(50_000_000, 128)], [(200_000, 128)] * 40])
def test_narrow_tables_need_no_more_scratch(shapes):
    with StandIn(hollow=True) as device:
        model = nn.ParameterList(torch.empty(shape, device=CUDA) for shape in shapes)
        for weight in model:
            weight.grad = torch.empty_like(weight)
        optimizer = Idle(list(model))
        with ParamUpdateMonitor(model, optimizer, device_check=False) as monitor:
            for _ in range(2):  # at first every gradient is read in full
                optimizer.step()
                monitor.step()
            assert 0 < device.count(optimizer.step).peak <= 330 * MIB
