"""Open a file or folder as one model's named tensors."""

from __future__ import annotations

import os
from dataclasses import replace

from ckpt_callbacks._checkpoints import layout, limits, models
from ckpt_callbacks._checkpoints.files import OpenFiles
from ckpt_callbacks._checkpoints.formats import deepspeed
from ckpt_callbacks._checkpoints.formats.rank_shards import RANK_SHARD
from ckpt_callbacks._checkpoints.formats.shards import SHARD
from ckpt_callbacks._checkpoints.formats.torchscript import is_scripted
from ckpt_callbacks._checkpoints.layout import Part
from ckpt_callbacks._checkpoints.models import Choice
from ckpt_callbacks._checkpoints.steps import is_numbered, step_from_name
from ckpt_callbacks._checkpoints.tensors import StoredTensor, Unreadable
from ckpt_callbacks._checkpoints.trainer_state import TRAINER_STATE, trainer_step
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import hub, paths
from ckpt_callbacks._files.faults import NotWeightsError, blaming, describe, fault, some
from ckpt_callbacks._files.paths import Entry


class Checkpoint:
    """One model of a saved checkpoint. Close it, or use it as a context manager.

    ``key`` says where in the file or folder the model was found, and ``other_keys`` what else
    could be chosen. ``notes`` tell the user what was chosen for them and what cannot be read.
    """

    def __init__(self, path: str, choice: Choice, files: OpenFiles) -> None:
        self.path = path
        self.key, self.other_keys = choice.key, choice.other_keys
        self.stored_step, self.is_export = choice.step, choice.is_export
        self.step = step_from_name(path) if choice.step is None else choice.step
        self.tensors = {n: t for n, t in choice.tensors.items() if isinstance(t, StoredTensor)}
        self.unreadable = {
            name: leaf.reason
            for name, leaf in choice.tensors.items()
            if isinstance(leaf, Unreadable)
        }
        self.notes = [printable(f"{path}: {note}") for note in choice.notes + self._left_out()]
        self._files = files

    def renumber(self, step: int | None) -> None:
        """For a caller that knows the step better than the file or its name does."""
        self.step = step

    def verify_unchanged(self) -> None:
        """Raise CheckpointError if a file has been rewritten or lost since it was opened."""
        self._files.verify_unchanged()

    def ends_in_zeros(self) -> bool:
        return self._files.any_ends_in_zeros()

    def close(self) -> None:
        self._files.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _left_out(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.unreadable.items():
            by_reason.setdefault(reason, []).append(name)
        return [
            f"{counted(len(names), 'tensor')} cannot be read ({reason}): {some(names, 3)}"
            for reason, names in by_reason.items()
        ]


def open_checkpoint(
    path: str | os.PathLike[str], *, key: str | None = None, allow_empty: bool = False
) -> Checkpoint:
    """Read the names and shapes in a file, folder or URL; values are read on demand.

    Local files stay readable after deletion or replacement by rename, where hard links work.

    Args:
        key: Which of several models to take, or ``"*"`` for all of them.
        allow_empty: Accept a model with no tensors, or with only empty ones.
    """
    path, files = paths.as_text(path), OpenFiles()
    try:
        with blaming(path):
            entry = _look_up(path)
            reader = None if entry.is_folder else layout.reader_for(entry.name)
            choice = _read(Part(entry.name, entry, reader), key or None, files)
            if choice.other_keys and not key:
                choice.notes.append(
                    f"holds several models; chose {choice.key!r}. "
                    f"Use key= or --key to choose {some(choice.other_keys)}, or '*' for all."
                )
            if reader and RANK_SHARD.fullmatch(entry.name):
                choice.notes.append("is one rank's part; give its folder to read whole tensors.")
            elif reader and (shard := SHARD.fullmatch(entry.name)) and int(shard["total"]) > 1:
                total = int(shard["total"])
                choice.notes.append(f"is one shard of {total}; give its folder to read them all.")
            checkpoint = Checkpoint(path, choice, files)
            _check_size(checkpoint, files.size, allow_empty)
        return checkpoint
    except BaseException:
        files.close()
        raise


def _look_up(path: str) -> Entry:
    try:
        return paths.look_up(path)
    except FileNotFoundError as error:
        raise fault(path, describe(error) + hub.hint(path)) from error


def _check_size(checkpoint: Checkpoint, stored_bytes: int, allow_empty: bool) -> None:
    declared = sum(tensor.bytes_to_read for tensor in checkpoint.tensors.values())
    allowed = limits.MAX_EXPANSION * stored_bytes + limits.EXPANSION_ALLOWANCE_BYTES
    limits.check("the number of bytes that its tensors declare", declared, allowed)
    if checkpoint.unreadable and not checkpoint.tensors:
        name, reason = next(iter(checkpoint.unreadable.items()))
        raise fault(
            checkpoint.path, f"none of its tensors can be read, such as {name!r} ({reason})"
        )
    if declared or allow_empty:
        return
    if not checkpoint.tensors:
        raise fault(checkpoint.path, "it holds no tensors: an empty state dict was saved")
    cause = "every tensor has zero elements; under ZeRO-3 or FSDP, gather the weights to save them"
    raise fault(checkpoint.path, cause)


def _read(part: Part, key: str | None, files: OpenFiles) -> Choice:
    path = part.entry.path
    with blaming(path):
        if part.read is not None:
            content = part.read(path, files)
            choice = models.choose_model(path, content, key, files.budget)
            return replace(choice, is_export=is_scripted(content))
        entries = paths.listing(path)
        choice = _choose_part(path, _parts(path, entries), key, files)
        if choice.step is None and TRAINER_STATE in entries:
            _add_trainer_step(entries[TRAINER_STATE].path, choice)
        return choice


def _add_trainer_step(path: str, choice: Choice) -> None:
    try:
        choice.step = trainer_step(path)
    except CheckpointError as error:  # The weights are still good.
        cause = str(error).removeprefix(printable(f"{path}: "))
        choice.notes.append(f"has a {TRAINER_STATE} that gives no step: {cause}.")


def _parts(folder: str, entries: dict[str, Entry]) -> list[Part]:
    parts = layout.all_parts(entries)
    if not parts:
        found = f"only {some(list(entries))}" if entries else "it is empty"
        raise fault(folder, f"the directory holds no checkpoint: {found}", NotWeightsError)
    if any(part.read and layout.is_standard(part) for part in parts):
        # The final model of a run, beside the saves that led to it.
        return [part for part in parts if part.read or not is_numbered(part.key)]
    latest = entries.get(deepspeed.LATEST)
    if latest and not latest.is_folder and latest.size < 1000:
        tag = deepspeed.latest_tag(latest.path)
        if tagged := [part for part in parts if part.key == tag]:
            return tagged
        raise fault(latest.path, f"it names {some([tag])}, but that checkpoint is missing")
    saves = [part.entry.name for part in parts if is_numbered(part.key)]
    if len(saves) > 1 and len({step_from_name(name) or name for name in saves}) > 1:
        cause = f"the directory holds several checkpoints ({some(saves, 3)})"
        raise fault(folder, f"{cause}; name one, or use `ckpt-callbacks history`")
    return parts


def _choose_part(folder: str, parts: list[Part], key: str | None, files: OpenFiles) -> Choice:
    if key == models.ALL_MODELS and len(parts) > 1:
        tensors = {part.key: _read(part, None, files).tensors for part in parts}
        return Choice(models.merged(tensors), key)
    named = _named_part(parts, key) if key else None
    try:
        part, choice = _first_with_weights(*(named or (parts, key)), files)
    except models.UnknownKeyError as error:
        if named or len(parts) == 1:
            raise
        raise models.unknown_key(
            folder, key or "", [*(p.key for p in parts), *error.keys]
        ) from None
    if choice.step is None:
        choice.step = step_from_name(part.entry.name)
    others = [other.key for other in (parts if named else parts[parts.index(part) :])]
    others.remove(part.key)
    if others or named:
        inner = [f"{part.key}/{other}" for other in choice.other_keys]
        is_whole = choice.key in (None, models.TOP_LEVEL) or (not inner and key in (None, part.key))
        choice.key = part.key if is_whole else f"{part.key}/{choice.key}"
        choice.other_keys = inner + others
    return choice


def _named_part(parts: list[Part], key: str) -> tuple[list[Part], str | None] | None:
    """The part that a key starts with, and the rest of the key."""
    first, _, rest = key.partition("/")
    named = [part for part in parts if first in (part.key, part.entry.name)]
    return (named[:1], rest or None) if named else None


def _first_with_weights(
    parts: list[Part], key: str | None, files: OpenFiles
) -> tuple[Part, Choice]:
    """An export is taken only for want of anything else."""
    export = None
    for part in parts:
        try:
            choice = _read(part, key, files)
        except NotWeightsError:
            if part is parts[-1] and export is None:
                raise
            continue
        if not choice.is_export:
            return part, choice
        export = export or (part, choice)
    assert export is not None
    return export
