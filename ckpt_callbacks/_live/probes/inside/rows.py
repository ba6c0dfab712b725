"""Rows of embeddings and heads that were never trained, and whether their tokens are used."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ckpt_callbacks._compat.torch_modules import HiddenHook, hookable
from ckpt_callbacks._compat.torch_tensors import is_plain
from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.model.roles import LEAST_TOKENS
from ckpt_callbacks._core.rows import LEAST_COLUMNS, zero_or_alike
from ckpt_callbacks._core.signals import RowReading, Use
from ckpt_callbacks._diff.samples import Sample, Values, read
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.hooks import is_recording
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors

_COLUMNS = 16
_MOST_ROWS = 1 << 19
# Of the median row's norm. Added rows are within 0.1% of each other, and trained ones 4% apart.
_ALIKE = 5e-3


class _Lookups(HiddenHook):
    """Counts each token that an embedding is given: at all, within a text, and next to itself."""

    def __init__(self, module: nn.Module, rows: int) -> None:
        super().__init__(module)
        self.has_run, self._rows = False, rows
        self.marks: Tensor | None = None

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not (module.training or torch.is_grad_enabled()):
            return
        self.has_run, ids = True, args[0] if args else None
        if not isinstance(module, nn.Embedding) or not is_plain(ids) or ids.is_floating_point():
            return
        if torch.is_inference_mode_enabled() or is_recording():
            return
        if self.marks is None or self.marks.device != ids.device:
            self.marks = torch.zeros(3, self._rows + 1, dtype=torch.float32, device=ids.device)
        ids = torch.atleast_1d(ids).long()  # the last place takes whatever does not count
        ids = torch.where((ids >= 0) & (ids < self._rows), ids, self._rows)
        repeats = ids[..., 1:] == ids[..., :-1]
        within = torch.where(repeats[..., 1:], self._rows, ids[..., :-2])
        repeated = torch.where(repeats, ids[..., 1:], self._rows)
        for counts, tokens in zip(self.marks, (ids, within, repeated), strict=True):
            counts.index_add_(0, tokens.reshape(-1), counts.new_ones(tokens.numel()))


@dataclass
class _Table:
    first_row: int  # of those that this rank holds
    untrained: NDArray[np.intp]  # counted from there
    values: Values  # what those rows began with


class RowProbe(Probe):
    """Reads a few columns of each table once. Only untrained rows make it look any further."""

    tensor_readings = (RowReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._candidates: list[TensorEntry] = []
        self._at_start: Sample | None = None
        self._tables: dict[TensorEntry, _Table] = {}
        self._hooks: dict[TensorEntry, _Lookups] = {}
        self._has_looked = False

    def before_first_step(self) -> None:
        if not self._has_looked:
            self._has_looked, self._candidates = True, self._find_tables()
            self._at_start = _sections(self._candidates)

    def read(self, occasion: Occasion) -> Found:
        if self._at_start is not None:
            [sections], self._at_start = read(self._at_start), None
            for (entry, first), flat in sections.items():
                rows = _as_rows(entry, flat)
                if (untrained := _untrained(rows, entry.info.dtype, first == 0)).size:
                    self._tables[entry] = _Table(first, untrained, rows[untrained])
            # A rank without such rows of its own cannot know that another has some.
            yield from ((entry, RowReading(has_untrained=True)) for entry in self._tables)
        elif self._hooks and self.run.counter.real_steps >= self._enough_steps():
            yield from self._readings()

    def follow(self, evidence: RunEvidence, suspects: Tensors) -> None:
        if evidence.age >= evidence.long_patience:
            self.close()
        elif self._candidates:
            tensors = (evidence.tensors.get(entry.info.name) for entry in self._candidates)
            sizes = {t.info.shape[0] for t in tensors if t and t.readings[RowReading].has_untrained}
            entries, self._candidates = (
                [e for e in self._candidates if e.info.shape[0] in sizes],
                [],
            )
            modules = hookable(self.run.index.modules(), [entry.module for entry in entries])
            self._hooks = {
                e: _Lookups(e.module, e.info.shape[0]) for e in entries if e.module in modules
            }

    def close(self) -> None:
        self._candidates, self._at_start, self._tables = [], None, {}
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _enough_steps(self) -> int:
        return min(self.run.options.patience_steps, 10)

    def _find_tables(self) -> list[TensorEntry]:
        """Embeddings, and the heads that have a row for each of their tokens."""
        entries = [
            entry
            for name, entry in self.run.index.entries.items()
            if len(shape := entry.info.shape) == 2 and name.endswith("weight")
            if LEAST_TOKENS <= shape[0] <= _MOST_ROWS and shape[1] >= LEAST_COLUMNS
            if name not in self.watched.ignored and name not in self.watched.expect_frozen
        ]
        tables = [entry for entry in entries if isinstance(entry.module, nn.Embedding)]
        sizes = {entry.info.shape[0] for entry in tables}
        heads = (e for e in entries if e.info.kind == "head" and e.info.shape[0] in sizes)
        return list(dict.fromkeys([*tables, *heads]))

    def _readings(self) -> Found:
        running = [entry for entry, hook in self._hooks.items() if hook.has_run]
        marks = {e: m for e in running if (m := self._hooks[e].marks) is not None}
        tables = _sections([entry for entry in running if entry in self._tables])
        sections, used = read(tables, Sample(marks))
        now = {entry: flat for (entry, _), flat in sections.items()}
        for entry in running:
            stuck = np.zeros(entry.info.shape[0])
            if entry in now:
                table = self._tables[entry]
                then, rows = table.values, _as_rows(entry, now[entry])[table.untrained]
                stuck[table.first_row + table.untrained] = _has_only_decayed(then, rows) * (
                    1 + ~rows.any(1)
                )
            uses = _uses(entry, used[entry]) if entry in used else np.zeros(0)
            is_head = entry.info.kind == "head" or any("head" in a for a in entry.info.aliases)
            yield entry, RowReading(entry in self._tables, is_head, stuck, uses)


def _uses(entry: TensorEntry, marks: Values) -> Values:
    seen, within, repeated = marks.reshape(3, -1)[:, :-1]
    uses = np.select([seen == 0, within == 0], [Use.NEVER, Use.AT_THE_END], Use.WITHIN)
    # Padding comes in runs, and so do the placeholders that an image's features replace.
    uses[(repeated > 0) & (4 * repeated >= seen)] = Use.AS_PADDING
    if (padding := getattr(entry.module, "padding_idx", None)) is not None:
        uses[padding] = Use.AS_PADDING
    return uses.astype(float)


def _sections(entries: list[TensorEntry]) -> Sample:
    """Both ends of the whole rows that this rank holds, by entry and first row.

    One end would not do: a table of sines and then cosines begins with half a row of zeros.
    """
    views = {}
    for entry in entries:
        values = entry.shard.values()
        if values is not None and values.is_floating_point() and values.itemsize > 1:
            width = min(entry.info.shape[1], _COLUMNS)
            blocks = [(at[0], block) for at, block in entry.shard.blocks(values) if not at[1]]
            for first, block in blocks[:1]:
                if block.shape[1] >= width:
                    ends = block[:, : width // 2], block[:, width // 2 - width :]
                    views[entry, first] = torch.cat(ends, 1)
    return Sample(views)


def _as_rows(entry: TensorEntry, flat: Values) -> Values:
    return flat.reshape(-1, min(entry.info.shape[1], _COLUMNS))


def _untrained(rows: Values, dtype: str, is_the_start: bool) -> NDArray[np.intp]:
    """Those at zero, like a neighbour, or at the mean of the others, as one added token is."""
    sizes = np.linalg.norm(rows, axis=1)
    near = np.maximum(_ALIKE * np.median(sizes), rounding_step(dtype) * sizes)
    found = zero_or_alike(rows, near)
    if is_the_start and len(rows) > 1:
        found[-1] |= np.linalg.norm(rows[-1] - rows[:-1].mean(0)) < near[-1]
    # Most of a table may be constant by design, as the slow waves of a position table are.
    return np.flatnonzero(found & (2 * found.sum() < len(rows)))


def _has_only_decayed(then: Values, now: Values) -> NDArray[np.bool_]:
    squares = (then * then).sum(1, keepdims=True)
    factor = (now * then).sum(1, keepdims=True) / np.where(squares > 0, squares, 1)
    rest: NDArray[np.bool_] = np.linalg.norm(now - factor * then, axis=1) <= 1e-6 * np.sqrt(
        squares[:, 0]
    )
    return rest
