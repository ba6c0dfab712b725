"""Results go to standard output; progress and errors go to standard error."""

from __future__ import annotations

import errno
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import typer

from ckpt_callbacks._core.finding import FailOn, Finding
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import CheckpointError

if TYPE_CHECKING:  # slow imports wait for their first use, since `run` must start at once
    from rich import progress
    from rich.text import Text

FOUND, BAD_INPUT = 1, 2
_QUIET_SECONDS = 0.5


def show(lines: Sequence[Text]) -> bool:
    """Print lines, in colour on a terminal. Returns whether anybody is still reading."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True, highlight=False)
    if not console.is_terminal:
        return _write("".join(f"{line.plain}\n" for line in lines))
    with console.capture() as capture:
        console.print(Text("\n").join(lines))
    return _write(capture.get())


def show_json(content: Mapping[str, Any], *, one_line: bool = False) -> bool:
    return _write(json.dumps(content, indent=None if one_line else 2, allow_nan=False) + "\n")


def _write(text: str) -> bool:
    sys.stdout.write(text)
    sys.stdout.flush()
    return getattr(getattr(sys.stdout, "buffer", None), "has_reader", True)


class _Pipe(io.FileIO):
    """A reader that has had enough, such as ``head``, must not change the exit status."""

    has_reader = True

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word
                raise
            self.has_reader = False
        return len(data)


def forgiving(stream: TextIO | None) -> TextIO:
    """A standard stream that takes any character, and may be closed at either end."""
    if stream is None:
        return Path(os.devnull).open("w", encoding="utf-8", errors="backslashreplace")
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    # Unbuffered: a buffer would write a line again when Ctrl-C comes just as it has gone out.
    pipe = _Pipe(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=True)


def tell(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ValueError, OSError) as error:
        tell(f"Error: {error}")
        raise typer.Exit(BAD_INPUT) from None


def save_page(path: Path, page: str) -> None:
    from ckpt_callbacks._outputs.report import write_page

    try:
        write_page(path, page)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    tell(f"Wrote {path}")


def write_each(*outputs: Callable[[], object] | None) -> bool:
    """Returns whether all were written. One that fails does not hold the others back."""
    is_whole = True
    for output in filter(None, outputs):
        try:
            output()
        except OSError as error:
            tell(f"Error: {error}")
            is_whole = False
    return is_whole


def exit_status(findings: Iterable[Finding], fail_on: FailOn) -> int:
    return FOUND if any(finding.reaches(fail_on) for finding in findings) else 0


class ProgressBar:
    """A bar that appears only on a terminal, and only once the work has proved to be long.

    Until it is first told a share, checkpoints are being opened, and it has no end.
    """

    def __init__(self, label: str) -> None:
        self._label = printable(label)
        self._started = time.monotonic()
        self._bar: progress.Progress | None = None
        self._lock = threading.Lock()
        self._opening = threading.Timer(_QUIET_SECONDS, self._show, [None])

    def __call__(self, share: float) -> None:
        if time.monotonic() - self._started >= _QUIET_SECONDS:
            self._show(share)
        self._opening.cancel()

    def __enter__(self) -> ProgressBar:
        if sys.stderr.isatty():
            self._opening.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Take the bar off the screen. It comes back with the next update."""
        self._opening.cancel()
        if self._opening.is_alive():
            self._opening.join()
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show(self, share: float | None) -> None:
        with self._lock:
            if self._bar is None and sys.stderr.isatty():
                self._bar = self._new_bar()
            if self._bar is None:
                return
            if share is not None:
                task = self._bar.task_ids[0]
                self._bar.update(task, description=self._label, total=1, completed=share)
            self._bar.start()

    def _new_bar(self) -> progress.Progress:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("Opening", total=None)
        return bar
