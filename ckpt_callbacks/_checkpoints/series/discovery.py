"""Which files and folders of a run are its checkpoints, and in which order, by names alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckpt_callbacks._checkpoints import layout, limits, naming
from ckpt_callbacks._checkpoints.steps import is_numbered, own_epoch, own_step
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.paths import Entry

_DIGITS = re.compile(r"(\d{1,18})")
_PIPELINE_INDEX = "model_index.json"
_LAST_WORDS = {"last", "latest", "final"}


@dataclass(frozen=True)
class Saved:
    """One save of a run."""

    path: str
    step: int | None
    name: str = ""  # Its path inside the run's folder; empty for that folder itself.
    files: frozenset[Entry] = frozenset()
    folder: Entry | None = None

    @cached_property
    def modified(self) -> float:
        return max((entry.modified for entry in self.files), default=0.0)

    @cached_property
    def named_step(self) -> int | None:
        return _innermost(self.name, own_step)

    @cached_property
    def epoch(self) -> int | None:
        return _innermost(self.name, own_epoch)

    @cached_property
    def is_last(self) -> bool:
        return not self.name or not _LAST_WORDS.isdisjoint(naming.words(self.name))

    @property
    def may_be_copy(self) -> bool:
        """``last.pt``, ``best.pt`` and a run's final model often repeat a numbered save."""
        return self.step is None and (self.is_last or "best" in naming.words(self.name))


def discover(run: str, known: Mapping[str, Saved] | None = None) -> list[Saved]:
    """Everything that looks like a save, complete or not, with its step from its name.

    A numbered folder in ``known`` is not listed again unless its own entry has changed.
    """
    found = _inside(paths.look_up(run), "", known or {}, set())
    found = [replace(saved, step=saved.named_step) for saved in found]
    # With D_100.pth beside G_100.pth, or an EMA copy beside each save, follow the main model.
    secondary = {saved.name for saved in found if naming.is_secondary(saved.name)}
    main = {_numbers(saved.name) for saved in found if saved.name not in secondary}
    companions = {_template(name) for name in secondary if _numbers(name) in main}
    return [saved for saved in found if _template(saved.name) not in companions]


def in_order(saves: Sequence[Saved]) -> list[Saved]:
    """By step, else by epoch, else by a count in the name. The rest fit in by time of writing."""
    keyed = _keyed(saves)
    ordered = sorted(keyed, key=lambda saved: (keyed[saved], _precedence(saved)))
    rest = [saved for saved in saves if saved not in keyed]
    for saved in sorted(rest, key=lambda s: (s.is_last, s.modified, _natural(s.name))):
        earlier = [i for i, other in enumerate(ordered) if other.modified <= saved.modified]
        ordered.insert(len(ordered) if saved.is_last else max(earlier, default=-1) + 1, saved)
    return ordered


def _keyed(saves: Sequence[Saved]) -> dict[Saved, Any]:
    stepped = [saved for saved in saves if saved.step is not None]
    with_epoch = [saved for saved in saves if saved.epoch is not None]
    if len(with_epoch) >= max(len(stepped), 1):  # Some loops count steps within each epoch.
        return {saved: (saved.epoch, saved.step or 0) for saved in with_epoch}
    if stepped:
        return {saved: saved.step for saved in stepped}
    families: dict[str, list[Saved]] = {}
    for saved in saves:
        if not re.search(r"\d\.\d", saved.name):  # A loss or an accuracy is no count.
            families.setdefault(_template(saved.name), []).append(saved)
    largest = max(families.values(), key=len, default=[])
    return {saved: _numbers(saved.name) for saved in largest if len(largest) > 1}


def _precedence(saved: Saved) -> tuple[Any, ...]:
    """Of two saves of one step, the one to keep comes first."""
    is_clash = re.search(r"-v\d+\.ckpt$", saved.name) is not None
    labels = [(label is None, label or 0) for label in (saved.named_step, saved.epoch)]
    return naming.is_secondary(saved.name), labels, saved.is_last, is_clash, _natural(saved.name)


def _inside(folder: Entry, name: str, known: Mapping[str, Saved], files: set[Entry]) -> list[Saved]:
    """The saves in a folder, or the folder as one save. Adds the files it sees to ``files``."""
    entries = paths.listing(folder.path)
    own = {e for e in entries.values() if not e.is_folder and layout.is_part_of_a_save(e.name)}
    below: set[Entry] = set()
    parts = layout.own_parts(entries)
    own |= {part.entry for part in parts}
    is_model = _PIPELINE_INDEX in entries or any(map(layout.is_standard, parts))
    prefix = f"{name}/" if name else ""
    inner = [
        Saved(part.entry.path, None, prefix + part.entry.name, frozenset([part.entry]))
        for part in parts
        if not (is_model and layout.is_piece(part))
    ]
    if prefix.count("/") < limits.MAX_FOLDER_DEPTH:
        for entry in layout.subfolders(entries):
            earlier = known.get(entry.path)
            if earlier and earlier.folder == entry and is_numbered(entry.name):
                inner.append(earlier)
                below |= earlier.files
                continue
            with suppress(OSError):
                inner += _inside(entry, prefix + entry.name, known, below)
    files |= own | below

    numbered = [s for s in inner if any(map(is_numbered, s.name[len(prefix) :].split("/")))]
    step = own_step(folder.name)
    is_run = any(step is None or saved.named_step != step for saved in numbered)
    if is_numbered(folder.name) or folder.name.endswith(".ckpt"):
        is_one_save = is_model or (bool(inner) and not is_run)
    else:
        is_one_save = is_model and not is_run
    if name and is_one_save:
        return [Saved(folder.path, None, name, frozenset(own | below), folder)]
    if not is_model:
        return inner
    # A run that ends by saving its model at the top, beside its checkpoints.
    if _PIPELINE_INDEX in entries:
        inner, own = numbered, own | below
    final = frozenset(own).difference(*(saved.files for saved in inner))
    return [*inner, Saved(folder.path, None, name, final, folder)]


def _innermost(name: str, number_in: Callable[[str], int | None]) -> int | None:
    return next((n for n in map(number_in, reversed(name.split("/"))) if n is not None), None)


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(name)))


def _template(name: str) -> str:
    return _DIGITS.sub("#", name)


def _natural(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(_DIGITS.split(name))]
