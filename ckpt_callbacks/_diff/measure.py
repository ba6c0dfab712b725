"""The way in to the diff: each backend in turn takes the pieces that it can."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ckpt_callbacks._core.figures import Fingerprint, Totals
from ckpt_callbacks._diff import eager, fused, gpu
from ckpt_callbacks._diff.fingerprint import Digests
from ckpt_callbacks._diff.lattice import Sampling
from ckpt_callbacks._diff.measurement import Measurement
from ckpt_callbacks._diff.pieces import Pieces
from ckpt_callbacks._diff.readable import readable, undisturbed


class Backend(Protocol):
    """A module with these two functions. Each returns the pieces that it leaves to the next."""

    def add_totals(self, job: Measurement, pieces: Pieces) -> Pieces: ...
    def add_sums(self, job: Digests, pieces: Pieces) -> Pieces: ...


BACKENDS: tuple[Backend, ...] = (gpu, fused, eager)


def measure(
    pairs: Sequence[tuple[Tensor, Tensor]],
    threshold: float = 0.0,
    *,
    refresh: bool = False,
    threaded: bool = True,
) -> Totals:
    """A row of totals for each ``(before, after)`` pair, whose values match up in row-major order.

    The work runs on the device of ``after``. If ``before`` is there too, it waits for that device
    at most once for each backend, and once more for values that float32 cannot measure.
    With ``refresh``, ``before`` ends equal to ``after``; it must be contiguous and of its dtype.
    A caller that has threads of its own turns ``threaded`` off.
    """
    with undisturbed():
        job = Measurement(pairs, threshold, refresh, threaded)
        pieces = job.whole()
        for backend in BACKENDS:
            pieces = backend.add_totals(job, pieces)
        return job.totals()


def fingerprint(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Fingerprints of the values in row-major order. It waits as ``measure`` does."""
    with undisturbed():
        job = Digests([readable(tensor) for tensor in tensors])
        pieces = job.whole()
        for backend in BACKENDS:
            pieces = backend.add_sums(job, pieces)
        return job.fingerprints()


def sample(tensors: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    """A copy of so many values of each, on its device. It does not wait."""
    with undisturbed():
        job = Sampling([readable(tensor) for tensor in tensors], counts)
        eager.add_samples(job, gpu.add_samples(job, job.whole()))
        return job.samples()
