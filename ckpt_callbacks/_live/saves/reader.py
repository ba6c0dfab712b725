"""Read each new save: verify it against the live model, or diff it against the one before."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.models import ALL_MODELS
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._live.framework import Saving
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.saves.finder import Arrival, SaveFinder, SavePoint
from ckpt_callbacks._live.saves.series import SavedSeries
from ckpt_callbacks._live.saves.verify import SaveVerifier


def _unless_too_wide(folder: str | None) -> str | None:
    """The working directory holds data sets and other runs, and takes long to list."""
    return None if folder is None or Path.cwd().is_relative_to(Path(folder).resolve()) else folder


class SaveReader:
    """Lives on the main rank only. Its findings wait until all ranks can act."""

    def __init__(self, run: Run, saving: Saving, *, is_dry_run: bool) -> None:
        self._run, self._is_dry_run, options, index = run, is_dry_run, run.options, run.index
        self._in_memory = options.source == "memory"
        self._series = None if self._in_memory else SavedSeries(run)
        polled = options.checkpoint_dir or _unless_too_wide(saving.project_dir)
        self._polls = polled is not None
        self._finder = SaveFinder(
            [polled] if polled else saving.checkpoint_dirs,
            polls=self._polls,
            key=ALL_MODELS if len(index.prefixes) > 1 and not self._in_memory else None,
            keep_repeats=self._in_memory,  # one model may be spread over several files
        )
        self._verifier = SaveVerifier(index)
        self._last_samples: Mapping[str, Tensor] = {}
        # No save that has yet to be found can hold anything older than this.
        self._floor = self._now()
        self.announced = self._follows_announced = False
        self._pending: list[Finding] = []

    def after_loading(self) -> None:
        """The weights have been replaced, and not by training. This runs inside a step."""
        self._floor = self._now(may_wait=False)
        self._verifier.note_untrained(self._floor.samples)

    def announce(self, path: str) -> None:
        """The weights as they are now are being saved to ``path``."""
        point = self._now()
        self._finder.expect(path, point)
        self.announced = True
        if not self._polls:
            self._floor = point

    def has_news(self) -> bool:
        return self.announced or self._finder.has_news()

    def at_check(self) -> dict[str, int]:
        # A file that is overwritten, or is remote, changes nothing that has_news() looks at.
        unannounced = self.collect() if self._polls or self._finder.is_waiting else {}
        if self._polls:
            self._floor = self._now()
        return unannounced

    def collect(self, *, final: bool = False) -> dict[str, int]:
        """Returns the paths of the saves that nobody announced, with their steps."""
        self.announced, schedule = False, self._run.schedule
        step, plotted_step = schedule.step, schedule.plotted_step
        now = replace(self._floor, step=step, plotted_step=plotted_step)
        arrivals = self._finder.collect(now if self._polls else self._floor)
        with ExitStack() as stack:
            diffed = self._to_diff(arrivals)
            for arrival in arrivals:
                if not any(arrival is taken for taken in diffed):
                    stack.enter_context(arrival.checkpoint)
            for finding in self._verifier.check(arrivals):
                self.queue([finding])
        if self._series is not None:
            self._diff_all(self._series, diffed, final)
        saves = (a.checkpoint for a in arrivals if not a.announced and a.checkpoint.tensors)
        return {save.path: step if save.step is None else save.step for save in saves}

    def _diff_all(self, series: SavedSeries, diffed: list[Arrival], final: bool) -> None:
        # A failure may be a save still under way, until another has overtaken it.
        while (diffed or final) and self._finder.failures:
            series.skip(self._finder.failures.pop(0))
        for arrival in diffed:
            self._diff(series, arrival)
        if final and not self._is_dry_run:
            series.finish()

    def check_path(self, path: str) -> list[Finding]:
        """Verify a save at the user's request. One that cannot be read is an error."""
        with open_checkpoint(path, allow_empty=True) as checkpoint:
            return self._verifier.check([Arrival(checkpoint, self._now(), announced=True)])

    def close(self) -> None:
        """Announced saves can still be verified afterwards."""
        self._finder.close()
        series, self._series = self._series, None
        if series is not None:
            series.close()
        self._last_samples = self._now().samples  # for when the model has been freed

    def _now(self, may_wait: bool = True) -> SavePoint:
        schedule, learned = self._run.schedule, self._run.learning.learned()
        step, plotted_step = schedule.step, schedule.plotted_step
        samples = self._verifier.sample(learned, may_wait) if self._in_memory else {}
        return SavePoint(
            step, plotted_step, learned, samples or self._last_samples, sampled_step=step
        )

    def _to_diff(self, arrivals: list[Arrival]) -> list[Arrival]:
        if self._series is None:
            return []
        held = [a for a in arrivals if any(t.numel for t in a.checkpoint.tensors.values())]
        if (folder := self._run.options.checkpoint_dir) is not None:
            inside = Path(folder).resolve()
            held = [a for a in held if Path(a.checkpoint.path).resolve().is_relative_to(inside)]
        # A folder may be shared with other runs, so the framework's word comes first.
        self._follows_announced |= any(arrival.announced for arrival in held)
        return [arrival for arrival in held if arrival.announced or not self._follows_announced]

    def _diff(self, series: SavedSeries, arrival: Arrival) -> None:
        step, plotted_step = arrival.point.step, arrival.point.plotted_step
        if self._polls and not arrival.announced and arrival.checkpoint.step is not None:
            step = plotted_step = arrival.checkpoint.step  # by the user's own count
        if (report := series.add(arrival.checkpoint, step)) is not None:
            self.queue([replace(finding, step=step) for finding in report.findings])
            self._run.publisher.log(report, plotted_step, self._pending)

    def queue(self, findings: list[Finding]) -> None:
        self._pending += self._run.engine.reported.take_news(findings)

    def take_pending(self) -> list[Finding]:
        pending, self._pending = self._pending, []
        return pending
