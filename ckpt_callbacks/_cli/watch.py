"""``ckpt-callbacks watch``."""

from __future__ import annotations

import math
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._cli.log_folder import LogFolder
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._errors import CheckpointError, Failsafe
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.terminal.history import WatchLog

if TYPE_CHECKING:
    from ckpt_callbacks._checkpoints import Checkpoint

_TIMING = "Timing"
_STOP = "End at the first finding that reaches --fail-on."
_REST_SECONDS = 1.0


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number of seconds above 0")
    return value


def _duration(text: str) -> Any:
    return flags.flag(_TIMING, "S", text, callback=_seconds)


def watch(
    context: typer.Context,
    folder: flags.RunFolder,
    interval: Annotated[float, _duration("Seconds between looks at the folder.")] = 2.0,
    stop_after_idle: Annotated[
        float | None, _duration("End when no checkpoint has arrived for this many seconds.")
    ] = None,
    stop_on_finding: Annotated[bool, flags.flag(_TIMING, None, _STOP, "--stop-on-finding")] = False,
    key: flags.Key = None,
    ignore: flags.Ignore = None,
    categories: flags.CategoryFlags = None,
    threshold: flags.Threshold = 0.0,
    expect_update: flags.ExpectUpdate = None,
    expect_frozen: flags.ExpectFrozen = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    as_json: flags.AsJson = False,
    log_dir: flags.LogDir = None,
) -> None:
    """Compare each checkpoint with the one before as it arrives, until Ctrl-C."""
    status = compared = 0
    inbox = logs = None
    board, screen = Failsafe(f"{log_dir}", _warn), Failsafe("standard output", _warn)
    with console.refusing_bad_input(), _until_interrupted():
        options = flags.compare_options(context)
        logs, log = None if log_dir is None else LogFolder(log_dir, options), WatchLog(folder)

        def show(report: Report) -> bool:
            if as_json:
                return console.show_json(report.to_dict(), one_line=True)
            return console.show(log.lines(report))

        inbox = Inbox(folder, options["key"], interval)
        with closing(_reports(inbox, options, stop_after_idle or math.inf)) as reports:
            for report in reports:
                compared += 1
                status |= console.exit_status(report.findings, fail_on.value)
                if logs is not None:
                    with board.writing():
                        logs.add(report)
                    with screen.writing():
                        show(report)
                elif not show(report):  # nobody is left to tell
                    break
                if status and stop_on_finding:
                    break
    if logs is not None and inbox is not None:
        with board.writing():
            logs.close(inbox.skipped)
    console.tell(f"Stopped after {counted(compared, 'comparison')}.")
    raise typer.Exit(console.BAD_INPUT if inbox and inbox.skipped and not compared else status)


def _warn(text: str) -> None:
    console.tell(f"Warning: {text}")


@contextmanager
def _until_interrupted() -> Iterator[None]:
    """Ctrl-C and a scheduler's SIGTERM are how a watch normally ends."""
    # A shell starts background jobs with SIGINT ignored, so that handler is set here as well.
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _reports(
    inbox: Inbox, options: dict[str, Any], idle_seconds: float
) -> Generator[Report, None, None]:
    from ckpt_callbacks._compare import CompareOptions, Series

    with closing(inbox), closing(Series(CompareOptions(**options))) as series:
        console.tell(f"Watching {inbox.folder} for checkpoints. Ctrl-C stops.")
        for count, checkpoint in enumerate(inbox.checkpoints(idle_seconds)):
            if not count:
                console.tell(f"Starting from {checkpoint.path}")
            try:
                with console.ProgressBar("Comparing") as bar:
                    report = series.add(checkpoint, partial(_meanwhile, bar, inbox))
            except CheckpointError as error:
                inbox.skip(error)
                continue
            if report is not None:
                yield report


def _meanwhile(bar: console.ProgressBar, inbox: Inbox, share: float) -> None:
    """A long comparison must not miss a checkpoint that is deleted before it ends."""
    bar(share)
    inbox.look_if_due()


class Inbox:
    """Checkpoints that have arrived, kept until their turn so that deletion loses none."""

    def __init__(self, folder: str, key: str | None, interval: float) -> None:
        from ckpt_callbacks._checkpoints.series.folder import Arrivals

        if Path(folder).is_file():
            raise ValueError(f"{folder} is a file; watch takes the folder that checkpoints go to")
        self._arrivals = Arrivals(folder, key=key, rest_seconds=_REST_SECONDS)
        self.folder, self._interval, self.skipped = folder, interval, list[str]()
        self._waiting: deque[Checkpoint] = deque()
        self._next_look = -math.inf

    def checkpoints(self, idle_seconds: float) -> Iterator[Checkpoint]:
        """Each in turn, until none has come for that long. The caller closes them."""
        deadline = time.monotonic() + idle_seconds
        while True:
            is_last = time.monotonic() >= deadline
            self._look(final=is_last)
            if is_last and not self._waiting:
                return
            while self._waiting:
                yield self._waiting.popleft()
                deadline = time.monotonic() + idle_seconds
            time.sleep(max(0.0, min(self._next_look, deadline) - time.monotonic()))

    def look_if_due(self) -> None:
        if time.monotonic() >= self._next_look:
            self._look()

    def skip(self, error: CheckpointError) -> None:
        console.tell(f"Skipped: {error}")
        self.skipped.append(str(error))

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().close()
        self._arrivals.close()

    def _look(self, final: bool = False) -> None:
        for arrival in self._arrivals.poll(final=final):
            if isinstance(arrival, CheckpointError):
                self.skip(arrival)
            else:
                self._waiting.append(arrival)
        self._next_look = time.monotonic() + self._interval
