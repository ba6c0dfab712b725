"""The way in to the diff: each backend in turn takes the pieces that it can."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ckpt_callbacks._core.figures import Fingerprint, Totals
from ckpt_callbacks._diff import eager, fused
from ckpt_callbacks._diff.fingerprint import Digests
from ckpt_callbacks._diff.measurement import Measurement
from ckpt_callbacks._diff.pieces import Piece, readable, undisturbed, whole_pieces


class Backend(Protocol):
    """A module with these two functions. Each returns the pieces that it leaves to the next."""

    def add_totals(self, job: Measurement, pieces: list[Piece]) -> list[Piece]: ...
    def add_sums(self, job: Digests, pieces: list[Piece]) -> list[Piece]: ...


BACKENDS: tuple[Backend, ...] = (fused, eager)


def measure(
    pairs: Sequence[tuple[Tensor, Tensor]],
    threshold: float = 0.0,
    *,
    refresh: bool = False,
    threaded: bool = True,
) -> Totals:
    """A row of totals for each ``(before, after)`` pair, whose values match up in row-major order.

    The work runs on the device of ``after``, and waits for each device at most three times.
    With ``refresh``, ``before`` ends equal to ``after``; it must be contiguous and of its dtype.
    A caller that has threads of its own turns ``threaded`` off.
    """
    with undisturbed():
        job = Measurement(threshold, refresh, threaded)
        for before, after in pairs:
            job.add(before, after)
        pieces = whole_pieces(job.afters)
        for backend in BACKENDS:
            pieces = backend.add_totals(job, pieces)
        return job.totals()


def fingerprint(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Fingerprints of the values in row-major order. Waits for each device once."""
    with undisturbed():
        job = Digests([readable(tensor) for tensor in tensors])
        pieces = whole_pieces(job.tensors)
        for backend in BACKENDS:
            pieces = backend.add_sums(job, pieces)
        return job.fingerprints()
