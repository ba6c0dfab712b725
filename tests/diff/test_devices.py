"""What the torch path asks of an accelerator: few waits, few kernels and bounded memory."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ckpt_callbacks._diff import fused
from ckpt_callbacks._diff.measure import fingerprint, measure
from tests.diff.reference import assert_right, figures_of, random_tensor
from tests.stand_in import CUDA, StandIn

pytestmark = pytest.mark.usefixtures("_torch_path")


@pytest.fixture
def _torch_path(monkeypatch):
    monkeypatch.setattr(fused, "worthwhile", lambda values: False)


class HostReads(TorchFunctionMode):
    """Copies to the host, which on a CPU never reach the dispatcher."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("cpu", "tolist")
        return func(*args, **(kwargs or {}))


class Kernels(TorchDispatchMode):
    launched = waits = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.waits += bool(needs_values & set(func.tags))
        if isinstance(result, torch.Tensor):
            given = {a.untyped_storage().data_ptr() for a in args if isinstance(a, torch.Tensor)}
            is_new = result.untyped_storage().data_ptr() not in given
            self.launched += is_new or func._schema.is_mutable
            self.largest = max(self.largest, is_new * result.untyped_storage().nbytes())
        return result


def watch(call):
    with HostReads() as reads, Kernels() as kernels:
        call()
    kernels.waits += reads.count
    return kernels


def mixed_pairs(copies):
    pairs = [
        (random_tensor((size,), dtype), random_tensor((size,), dtype, 1))
        for dtype in (torch.float32, torch.bfloat16, torch.int64)
        for size in (8, 33) * copies
    ]
    return pairs + [(torch.ones(8), torch.full((8,), math.nan)) for _ in range(copies)]


def test_the_counter_sees_waits():
    values = torch.ones(3)
    for wait in (lambda: bool(values[0]), values[0].item, values.cpu, values.nonzero):
        assert watch(wait).waits == 1


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda pairs: measure(pairs, 0.5, refresh=True), 2),
        (lambda pairs: fingerprint([after for _, after in pairs]), 2),
    ],
    ids=["measure", "fingerprint"],
)
def test_more_tensors_add_no_waits_and_no_kernels(call, waits):
    few_pairs, many_pairs = mixed_pairs(2), mixed_pairs(40)
    few, many = watch(lambda: call(few_pairs)), watch(lambda: call(many_pairs))
    assert few.waits == many.waits == waits
    assert 0 < few.launched == many.launched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_scratch_does_not_grow_with_a_non_contiguous_tensor(dtype):
    def largest_allocation(rows):
        before = torch.ones(2, rows, 512, dtype=dtype)
        after = torch.zeros(512, rows, 2, dtype=dtype).transpose(0, 2)
        return watch(
            lambda: (measure([(before, after)], refresh=True), fingerprint([after]))
        ).largest

    assert largest_allocation(1024) == largest_allocation(3072) < 10 << 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["large", "transposed", "many"])
def test_scratch_on_an_accelerator_is_bounded(dtype, layout):
    with StandIn(hollow=True) as device:
        shapes = [(1024, 1024)] * 80 if layout == "many" else [(3, 5000, 5000)]
        befores = [torch.empty(shape, dtype=dtype, device=CUDA) for shape in shapes]
        afters = [torch.empty(shape, dtype=dtype, device=CUDA) for shape in shapes]
        afters = [each.mT for each in afters] if layout == "transposed" else afters
        if dtype == torch.float64:  # its many small batches are slow to count
            befores, afters = ([each[:1] for each in side] for side in (befores, afters))
        pairs = list(zip(befores, afters, strict=True))
        costs = device.count(lambda: (measure(pairs, refresh=True), fingerprint(afters)))
    assert 0 < costs.peak <= 330 << 20


def test_a_full_device_gets_smaller_batches():
    before, after = (random_tensor((3_000_001,), torch.bfloat16, seed) for seed in (1, 2))
    with StandIn() as device:
        snapshot, weights = before.cuda(), after.cuda()
        device.capacity = device.allocated + (10 << 20)
        [row], prints = measure([(snapshot, weights)], refresh=True), fingerprint([weights])
        assert torch.equal(snapshot.cpu(), after)
    assert_right(figures_of(row, after), before, after)
    assert prints == fingerprint([after])
