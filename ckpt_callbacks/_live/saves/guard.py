"""Stop a non-finite model before it is saved, so that rotation spares the last good save."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from torch import Tensor

from ckpt_callbacks._checkpoints.layout import is_weights_name
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.roles import is_running_statistic
from ckpt_callbacks._core.model.tensors import names_under
from ckpt_callbacks._diff.measure import fingerprint
from ckpt_callbacks._diff.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.weights import NON_FINITE, WeightsAtSave, naming_good_save


class NanGuard:
    """Lives on every rank. Each reads its own values, once for each save."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_off = run.options.severity.get(NON_FINITE.name) == "off"
        self._at_start: dict[str, Tensor] = {}  # each tensor's largest magnitude
        self._good: dict[str, int | None] = {}  # each path's step, the latest last
        self._versions: dict[str, object] = {}  # of those that can be overwritten unseen
        self._is_finite = False
        self._alarms: Counter[int] = Counter()  # in the latest batch; each uses its notes up

    def note_start(self) -> None:
        """Masks and observers hold Inf from the start. This does not wait for the device."""
        self._at_start = _magnitudes(self._values())

    def note_resume(self, path: str) -> None:
        self._good, self._versions = {path: None}, {path: _version(path)}

    def note_save(self, path: str, step: int) -> None:
        """Good or bad as the latest inspection found the weights."""
        self._good.pop(path, None)
        self._versions.pop(path, None)
        if self._is_finite:
            self._good[path] = step

    def inspect(self, collective: bool) -> list[Finding]:
        """Before a save. ``collective`` says that every rank is known to take part in it."""
        self._is_finite = False
        run = self._run
        ranks, sharded, batch = run.ranks, run.index.is_sharded, run.counter.batches
        # One rank that raised alone would leave the others inside the save of their shards.
        if self._is_off or (sharded and ranks.size > 1 and not ranks.together):
            return []
        heard = ranks.compare_notes(
            f"save/{batch}/{self._alarms[batch]}",  # unlike the step, a batch never goes back
            self._broken(),
            all_come=collective or sharded,
            uneven=run.index.replicas.uneven,
        )
        self._is_finite = not heard
        self._alarms = Counter({batch: self._alarms[batch] + bool(heard)})
        counts: Counter[str] = Counter()
        for name, count in (item for broken in heard for item in broken.items()):
            # Shards add up, and replicas count once.
            counts[name] = counts[name] + count if sharded else max(counts[name], count)
        return Engine().judge(WeightsAtSave(counts, run.schedule.step, is_saved=False))

    def review(self, saves: Mapping[str, int]) -> list[Finding]:
        """After saves that nobody announced. NaN stays, so what is finite now was then."""
        if self._is_off or self._run.index.is_sharded:
            return []
        counts = self._broken()
        self._is_finite = not counts
        for path, saved_step in saves.items():
            self.note_save(path, saved_step)
            self._versions[path] = _version(path)
        return Engine().judge(WeightsAtSave(counts, self._run.schedule.step, is_saved=True))

    def naming_the_good_save(self, findings: list[Finding]) -> list[Finding]:
        if not any(f.rule == NON_FINITE.name for f in findings) or self._began_broken():
            return findings
        if not (left := {path: step for path, step in self._good.items() if self._is_intact(path)}):
            return findings
        step = next(reversed(left.values()))
        latest = [path for path in left if left[path] == step]
        return [naming_good_save(finding, latest, step) for finding in findings]

    def _is_intact(self, path: str) -> bool:
        version = _version(path)
        return version is not None and self._versions.get(path, version) == version

    def _began_broken(self) -> bool:
        """A resume from a NaN checkpoint, as opposed to a spare tensor that was never filled."""
        return 2 * sum(bool(size.isnan()) for size in self._at_start.values()) > len(self._at_start)

    def _values(self) -> dict[str, Tensor]:
        """What training writes to. A frozen base is never read."""
        if self._is_off:
            return {}
        entries = self._run.index.entries
        ignored = names_under(self._run.options.ignore, [entry.info for entry in entries.values()])
        trained = {*self._run.learning.learned(), *self._at_start}
        trained.update(filter(is_running_statistic, entries))
        return {
            name: values
            for name, entry in entries.items()
            if (entry.shard.tensor.requires_grad or name in trained)
            and name not in ignored
            and (values := entry.shard.values()) is not None
        }

    def _broken(self) -> dict[str, int]:
        """The count of NaN and Inf in each tensor that is worse off than at the start."""
        values = self._values()
        now = _magnitudes(values)
        sizes = zip(now, to_floats(list(now.values())), strict=True)
        names = [name for name, size in sizes if math.isinf(size)]
        if names and not self._began_broken():
            names = [name for name in names if _is_worse(now[name], self._at_start.get(name))]
        prints = fingerprint([values[name] for name in names])
        return {name: each.nonfinite for name, each in zip(names, prints, strict=True)}


def _version(path: str) -> object:
    """Changes when the weights there are written again. None once they are gone."""
    try:
        if not (entry := paths.look_up(path)).is_folder:
            return entry
        return [each for name, each in sorted(paths.listing(path).items()) if is_weights_name(name)]
    except (OSError, CheckpointError):
        return None


def _magnitudes(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(values, largest_magnitudes(list(values.values())), strict=True))


def _is_worse(now: Tensor, at_start: Tensor | None) -> bool:
    """``now`` is not finite. A tensor that was not read at the start may have held Inf then."""
    if at_start is not None and not at_start.isinf():
        return bool(at_start.isfinite())
    return bool(now.isnan())


class SaveInterval:
    """Foresees the next save from the earlier ones, where nothing can be done at the save itself.

    Nobody announces a ``torch.save``, a loop may delete its oldest save first, and one rank may
    save alone. At the step where such a save is due, every rank can still stop in good time.
    """

    def __init__(self, first_step: int) -> None:
        self.seen = [first_step]  # the steps of the latest saves, on this rank
        self.agreed: list[int] = []  # the same list, as all ranks last heard it
        self._known_until = 0

    def note(self, step: int) -> None:
        if step != self.seen[-1]:
            self.seen = [*(each for each in self.seen[-2:] if each < step), step]

    def agree(self, seen: list[int], next_news: int) -> None:
        """``next_news`` is the step by which a newer list will have come."""
        self.agreed, self._known_until = seen, next_news

    def is_due(self, step: int) -> bool:
        if len(self.agreed) < 2:
            return False
        # The longer gap, since an epoch's save may fall just after a regular one.
        period = max(later - earlier for earlier, later in pairwise(self.agreed))
        since = step - self.agreed[-1]
        return since > 0 and since % period == 0 and (since == period or step <= self._known_until)
