"""Check that what has learned is what a save wrote, from a few values of each tensor."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from ckpt_callbacks._checkpoints import Checkpoint, StoredTensor, open_checkpoint
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files.faults import NotWeightsError
from ckpt_callbacks._files.paths import is_remote, segments
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.saves.finder import Arrival, SavePoint
from ckpt_callbacks._live.saves.matching import match_saved
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.saves import SaveEvidence

_MOST_REMOTE_READS = 16
# In half precision, a value or two can step away and come back.
_LEAST_MOVED = 3
_BARELY = 0.1
_SAMPLED_VALUES = 64


class SaveVerifier:
    """Keeps samples of the live weights, and holds each save against them."""

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        self._first: dict[str, Tensor] = {}
        self._loaded: Mapping[str, Tensor] = {}
        self._last_saved: dict[str, tuple[int, Tensor]] = {}  # and the step of that save

    def sample(self, learned: Collection[str], may_wait: bool) -> dict[str, Tensor]:
        """The tensors that train, as they are now. The first sample of each is kept."""
        wanted = set(learned)
        training = (
            entry
            for name, entry in self._index.entries.items()
            if entry.shard.tensor.requires_grad or name in wanted
        )
        samples = take_samples(training, may_wait=may_wait)
        self._first = samples | self._first
        return samples

    def note_untrained(self, samples: Mapping[str, Tensor]) -> None:
        self._loaded = samples

    def check(self, arrivals: Sequence[Arrival]) -> list[Finding]:
        saves: list[tuple[SaveEvidence, Arrival]] = []
        for arrival in arrivals:
            with suppress(CheckpointError):  # a file that has changed meanwhile proves nothing
                if (save := self._examine(arrival.checkpoint, arrival.point)) is not None:
                    saves.append((save, arrival))
        findings: list[Finding] = []
        for save, arrival in saves:
            # An adapter is often saved beside a checkpoint that leaves it out.
            beside = [s for s, _ in saves if s is not save and s.step == save.step and not s.empty]
            if save.empty and arrival.announced and beside:
                continue
            held = {name for other in beside for name in {*other.learned} - {*other.missing}}
            missing = [name for name in save.missing if name not in held]
            findings += Engine().judge(replace(save, missing=missing))
        return findings

    def _examine(self, checkpoint: Checkpoint, point: SavePoint) -> SaveEvidence | None:
        entries = self._index.entries
        with ExitStack() as stack:
            models = [checkpoint, *map(stack.enter_context, _other_models(checkpoint))]
            stored, spare_values = match_saved(entries, models, self._index.prefixes)
            unreadable = any(model.unreadable for model in models)
            if not stored and (spare_values or unreadable):
                return None  # every name differs, or this is no model at all
            learned = self._learned_in_saved_models(point.learned, stored)
            sampled = [name for name in learned if name in stored and name in point.samples]
            most = _MOST_REMOTE_READS if is_remote(checkpoint.path) else None
            written = {name: _read_samples(stored[name]) for name in sampled[:most]}
            for model in models:
                model.verify_unchanged()
        missing = [name for name in learned if name not in stored]
        # Tensors under other names, fused or split, can hold whatever seems to be missing.
        renamed = spare_values >= sum(entries[name].info.values for name in missing)
        return SaveEvidence(
            path=checkpoint.path,
            step=point.step,
            learned=learned,
            missing=[] if renamed or unreadable else missing,
            stale=self._stale(written, point, may_repeat=_is_best_so_far(checkpoint)),
            empty=not stored,
            kept_elsewhere=any(entry.shard.under_engine for entry in entries.values()),
        )

    def _learned_in_saved_models(
        self, learned: Collection[str], stored: Collection[str]
    ) -> list[str]:
        """Several models may each go to a file of their own, and may share some names."""
        roots = [f"{root}." for root in self._index.prefixes if root]
        counts = Counter(root for root in roots for name in stored if name.startswith(root))
        best = [root for root, count in counts.items() if count == max(counts.values())]
        # Only the one model that fits best is expected in full.
        whole = tuple(best) if len(best) == 1 else () if best else ("",)
        return [
            name
            for name in learned
            if name in stored or (name in self._index.entries and name.startswith(whole))
        ]

    def _stale(
        self, written: Mapping[str, list[Tensor]], point: SavePoint, *, may_repeat: bool
    ) -> list[str]:
        # A file may hold a reference copy too. Only a known moment shows the real one is absent.
        enough = any if point.sampled_step == point.step else all
        stale, is_average = [], False
        for name, copies in written.items():
            now = point.samples[name]
            earlier = [old[name] for old in (self._first, self._loaded) if name in old]
            saved_step, saved = self._last_saved.get(name, (0, None))
            if saved is None or _offsets(copies[0], saved).any():
                self._last_saved[name] = point.step, copies[0]
            if saved is not None and saved_step < point.sampled_step and not may_repeat:
                earlier.append(saved)
            behind = [_offsets(copy, now) for copy in copies]
            if min(int(each.count_nonzero()) for each in behind) < min(_LEAST_MOVED, now.numel()):
                continue
            ahead = [min((_offsets(c, old).sum() for old in earlier), default=inf) for c in copies]
            if enough(distance == 0 for distance in ahead):
                stale.append(name)
            else:
                # An average so slow that it has barely left its old values leaves others on them.
                is_average |= bool(0 < ahead[0] < _BARELY * behind[0].sum())
        return [] if is_average else stale


def _is_best_so_far(checkpoint: Checkpoint) -> bool:
    return "best" in segments(checkpoint.path)[-1].lower()


def _other_models(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    for key in checkpoint.other_keys:
        with suppress(NotWeightsError):
            yield open_checkpoint(checkpoint.path, key=key, allow_empty=True)


def _read_samples(copies: Sequence[StoredTensor]) -> list[Tensor]:
    return [copy.read(*sampled_range(copy.numel)).clone() for copy in copies]


def _offsets(written: Tensor, other: Tensor) -> Tensor:
    """Each value's distance, in the precision of the file."""
    if written.shape != other.shape:  # the layer has been replaced since
        return torch.full(written.shape, inf)
    wide = torch.complex128 if written.is_complex() else torch.float64
    return torch.abs(written.to(wide) - other.to("cpu", written.dtype).to(wide))


def sampled_range(values: int) -> tuple[int, int]:
    """One run of neighbours, so that a file gives it in one read."""
    start = max(0, (values - _SAMPLED_VALUES) // 2)
    return start, min(values, start + _SAMPLED_VALUES)


def take_samples(entries: Iterable[TensorEntry], *, may_wait: bool = True) -> dict[str, Tensor]:
    """Copies from the tensors that this rank holds whole, with one wait per device and dtype.

    Unless it ``may_wait``, they stay on the device.
    """
    batches: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for entry in entries:
        values = entry.shard.values()
        if values is not None and values.numel() == entry.info.values:
            batches[values.device, values.dtype][entry.info.name] = _sample(values)
    samples: dict[str, Tensor] = {}
    for batch in batches.values():
        joined = torch.cat(list(batch.values()))
        joined = joined.cpu() if may_wait else joined
        samples.update(zip(batch, joined.split([s.numel() for s in batch.values()]), strict=True))
    return samples


def _sample(values: Tensor) -> Tensor:
    start, stop = sampled_range(values.numel())
    if values.is_contiguous():
        return values.view(-1)[start:stop]
    return values.take(torch.arange(start, stop, device=values.device))
