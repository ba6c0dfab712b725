"""On a GPU every read of a value is a wait. On a CPU the reads can be counted."""

import pytest
import torch
from torch import nn

from tests.diff.test_devices import _torch_path  # noqa: F401
from tests.diff.test_devices import watch as count_kernels
from tests.live.loops import train

pytestmark = pytest.mark.usefixtures("_torch_path")


class Deep(nn.Module):
    """Healthy layers, layers that get zeros, and layers that get nothing."""

    def __init__(self, depth):
        super().__init__()
        self.live, self.muted, self.unused = (
            nn.ModuleList(nn.Linear(8, 8) for _ in range(depth)) for _ in range(3)
        )

    def forward(self, x):
        return sum(
            live(x) + 0 * muted(x) for live, muted in zip(self.live, self.muted, strict=True)
        )


def waits_at_each_step(watch, depth, steps, **options):
    model = Deep(depth)
    # Fused, since the other optimizers read their step counts back.
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(1e-3), fused=True)
    levels = {"no-gradient": "info", "zero-gradient": "info"}
    monitor = watch(model, optimizer, severity=levels, **options) if options else None
    return [count_kernels(lambda: train(model, optimizer, monitor, 1)).waits for _ in range(steps)]


@pytest.mark.parametrize("budget", [None, 0])
def test_only_checks_wait_and_no_more_often_for_more_tensors(watch, budget):
    def added_waits(depth):
        alone = waits_at_each_step(watch, depth, 52)
        watched = waits_at_each_step(watch, depth, 52, memory_budget=budget)
        return {
            step: b - a for step, (a, b) in enumerate(zip(alone, watched, strict=True), 1) if b != a
        }

    few = added_waits(2)
    assert list(few) == [1, 3, 20, 50]
    assert max(few.values()) <= 10
    assert added_waits(8) == few


def test_a_frozen_base_is_never_read(watch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    model.base = nn.Parameter(torch.ones(1 << 20), requires_grad=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def run(**options):
        with watch(model, optimizer, **options) as monitor:
            train(model, optimizer, monitor, 4)

    assert (
        count_kernels(run).largest
        < 1 << 16
        < count_kernels(lambda: run(expect_frozen="base")).largest
    )
