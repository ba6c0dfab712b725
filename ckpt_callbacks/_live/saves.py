"""Check that what has learned is what a save wrote, from a few values of each tensor."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from ckpt_callbacks._checkpoints import Checkpoint, StoredTensor, open_checkpoint
from ckpt_callbacks._diff.names import strip_wrappers
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._live.inventory import Entry, Inventory
from ckpt_callbacks._rules.finding import Finding
from ckpt_callbacks._rules.saves import SaveEvidence, judge_save

_SAMPLED_VALUES = 64
_MOST_REMOTE_READS = 16
# peft leaves the adapter's name out of what it saves.
_ADAPTER_NAME = re.compile(
    r"(?<=\.)(?:(lora_(?:embedding_)?[AB]|lora_magnitude_vector)\.(?!weight$|bias$)[^.]+"
    r"|(?:modules_to_save\.[^.]+|default|base_layer|module)\.)"
)


class SaveCheck:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._initial: dict[str, Tensor] = {}
        self._marked: dict[str, Tensor] = {}
        self._last_saved: dict[str, Tensor] = {}
        self._learned: Collection[str] = ()

    def mark(self, learned: Collection[str]) -> None:
        """Note what the tensors hold now. A save made from here on cannot hold anything older."""
        self._learned = learned
        entries = self._inventory.entries.values()
        self._marked = _samples(entry for entry in entries if entry.shard.tensor.requires_grad)
        self._initial = self._marked | self._initial

    def restart(self) -> None:
        self._initial = {}
        self.mark(())

    def check(self, checkpoints: Sequence[Checkpoint], step: int) -> list[Finding]:
        saves = []
        for checkpoint in checkpoints:
            # A file that has gone or changed meanwhile proves nothing.
            with checkpoint, suppress(CheckpointError):
                saves.append(self._examine(checkpoint, step))
        # An adapter is often saved beside a checkpoint that leaves it out.
        if any(not (save.empty or save.missing) for save in saves):
            saves = [save for save in saves if not (save.empty or save.missing)]
        return [finding for save in saves for finding in judge_save(save)]

    def _examine(self, checkpoint: Checkpoint, step: int) -> SaveEvidence:
        entries = self._inventory.entries
        with ExitStack() as others:
            stored = list(checkpoint.tensors.items())
            for key in checkpoint.other_keys:
                other = open_checkpoint(checkpoint.path, key=key, allow_empty=True)
                stored += others.enter_context(other).tensors.items()
            matches, spare_values = _match(entries, [item for item in stored if item[1].numel])
            learned = self._learned_in_saved_models(matches)
            remote = "://" in checkpoint.path
            sampled = [name for name in learned if name in matches and name in self._marked]
            stale = self._stale(sampled[: _MOST_REMOTE_READS if remote else None], matches)
            checkpoint.verify_unchanged()
        missing = [name for name in learned if name not in matches]
        # Tensors under other names, fused or split, can hold whatever seems to be missing.
        renamed = spare_values >= sum(entries[name].info.values for name in missing)
        unreadable = bool(checkpoint.unreadable)
        return SaveEvidence(
            path=checkpoint.path,
            step=step,
            learned=learned,
            missing=[] if renamed or unreadable else missing,
            stale=stale,
            empty=not (matches or spare_values or unreadable),
            kept_elsewhere=any(entry.shard.under_engine for entry in entries.values()),
        )

    def _learned_in_saved_models(self, matches: Collection[str]) -> list[str]:
        """Several models may each go to a file of their own."""
        roots = [f"{root}." for root in self._inventory.models if root]
        saved = tuple(root for root in roots if any(name.startswith(root) for name in matches))
        return [
            name
            for name in self._learned
            if name in self._inventory.entries and (not saved or name.startswith(saved))
        ]

    def _stale(self, names: list[str], matches: Mapping[str, list[StoredTensor]]) -> list[str]:
        self._marked, self._initial = _on_host(self._marked), _on_host(self._initial)
        stale = []
        for name in names:
            values, now = self._inventory.entries[name].info.values, self._marked[name]
            start, stop = _sampled_range(values)
            written = [t.read(start, stop).clone() for t in matches[name] if t.numel == values]
            earlier = [old[name] for old in (self._initial, self._last_saved) if name in old]
            if written and all(_is_old(sample, now, earlier) for sample in written):
                stale.append(name)
            elif written:
                self._last_saved[name] = written[0]
        return stale


def _is_old(written: Tensor, now: Tensor, earlier: list[Tensor]) -> bool:
    def differences(other: Tensor) -> int:
        return int((written.cdouble() != other.to(written.dtype).cdouble()).sum())

    # In half precision a value or two can step away and come back.
    moved_on = differences(now) >= min(3, written.numel())
    return moved_on and any(old.shape == written.shape and not differences(old) for old in earlier)


def _sampled_range(values: int) -> tuple[int, int]:
    start = max(0, (values - _SAMPLED_VALUES) // 2)
    return start, min(values, start + _SAMPLED_VALUES)


def _samples(entries: Iterable[Entry]) -> dict[str, Tensor]:
    """Of the tensors that this rank holds whole: one copy per device and dtype, and no wait."""
    batches: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for entry in entries:
        values = entry.shard.values()
        if values is not None and values.numel() == entry.info.values and values.is_contiguous():
            start, stop = _sampled_range(entry.info.values)
            batches[values.device, values.dtype][entry.info.name] = values.view(-1)[start:stop]
    samples: dict[str, Tensor] = {}
    for batch in batches.values():
        copies = torch.cat(list(batch.values())).split([view.numel() for view in batch.values()])
        samples.update(zip(batch, copies, strict=True))
    return samples


def _on_host(samples: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample.cpu() for name, sample in samples.items()}


def _match(
    entries: Mapping[str, Entry], stored: list[tuple[str, StoredTensor]]
) -> tuple[dict[str, list[StoredTensor]], int]:
    """Pair names of which one ends with the other. Also count the stored values left over."""
    whole: dict[str, list[str]] = defaultdict(list)
    tails: dict[str, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        for alias in (name, *entry.info.aliases):
            first, *rest = _tails(alias)
            whole[first].append(name)
            for tail in rest:
                tails[tail].append(name)
    matches, spare_values = defaultdict(list), 0
    for key, tensor in stored:
        first, *rest = _tails(key)
        candidates = whole.get(first) or tails.get(first)
        candidates = candidates or next((whole[tail] for tail in rest if tail in whole), [])
        fitting = [name for name in candidates if entries[name].info.values == tensor.numel]
        for name in fitting:
            matches[name].append(tensor)
        spare_values += 0 if fitting else tensor.numel
    return dict(matches), spare_values


def _tails(name: str) -> list[str]:
    segments = _ADAPTER_NAME.sub(r"\1", f".{strip_wrappers(name)}")[1:].split(".")
    return [".".join(segments[start:]) for start in range(len(segments))]
