"""``ckpt-callbacks run``. It loads no torch: the monitor lives in the command's processes."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._core.finding import LEVELS
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._launch import boot
from ckpt_callbacks._launch.mailbox import VARIABLE, Mailbox, ProcessNews, RunNews, Stage
from ckpt_callbacks._launch.process import die_of, run_command

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell says it
_WHY_NOT = {
    Stage.NO_PYTHON: "the command started no Python that reads PYTHONPATH. Python's -I, -E and -S "
    "shut the monitor out, as do a container, another machine and a script that resets the "
    "variable. Put `ckpt-callbacks run` inside those, just before `python`.",
    Stage.PYTHON: "the command never imported torch. If it starts the training elsewhere, as on a "
    "cluster or in a container, put `ckpt-callbacks run` there.",
    Stage.TORCH: "the command imported torch, but built no optimizer and ran no backward pass.",
    Stage.OPTIMIZER: "the command built an optimizer, but ran neither a step nor a backward pass.",
    Stage.BACKWARD: "backward ran, but no optimizer stepped and no weight was seen to change. "
    "An update by hand must write in place: `p = p - lr * p.grad` leaves the model as it was.",
}


class Source(str, Enum):
    memory = "memory"
    checkpoints = "checkpoints"


def _flag(metavar: str | None, text: str, **settings: Any) -> Any:
    return flags.flag("Monitor", metavar, text, **settings)


def run(
    context: typer.Context,
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND...", help="As you would type it. FILE.py means this Python."
        ),
    ],
    steps: Annotated[int | None, _flag("N", "End the script after N steps.", min=1)] = None,
    every_n_steps: Annotated[int, _flag("N", "Steps between logged checks.", min=1)] = 50,
    patience_steps: Annotated[int, _flag("N", "Steps that a tensor may stay idle.", min=1)] = 20,
    memory_budget: Annotated[str | None, _flag("SIZE", "For snapshots: 1GiB, or none.")] = None,
    source: Annotated[Source, _flag(None, "Diff snapshots, or saved files.")] = Source.memory,
    checkpoint_dir: Annotated[str | None, _flag("DIR", "Where the script saves.")] = None,
    log_dir: Annotated[str | None, _flag("DIR", "Where the curves and the record go.")] = None,
    device_check: Annotated[bool, _flag(None, "Check the device and bf16 at start.")] = True,
    trace_gradients: Annotated[bool, _flag(None, "Say where a NaN or a spike began.")] = False,
    ignore: flags.Ignore = None,
    categories: flags.CategoryFlags = None,
    threshold: flags.Threshold = 0.0,
    expect_update: flags.ExpectUpdate = None,
    expect_frozen: flags.ExpectFrozen = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
) -> None:
    """Watch a training script without editing it.

    The script's own failure passes through. Otherwise the status is 2 if nothing was watched.
    """
    with console.refusing_bad_input():
        options: dict[str, Any] = flags.shared_options(context)
        options["checkpoint_dir"] = _anchored(checkpoint_dir)
        options["log_dir"] = _anchored(log_dir)
        if memory_budget is not None:
            options["memory_budget"] = None if memory_budget.lower() == "none" else memory_budget
        options["trace_gradients"] = trace_gradients
        if any(options.values()):  # checking these loads numpy and every rule
            from ckpt_callbacks._live.options import MonitorOptions

            MonitorOptions(**options, source=source.value)
    options |= {"every_n_steps": every_n_steps, "patience_steps": patience_steps}
    options |= {"source": source.value, "device_check": device_check, "fail_on": fail_on.value}
    status, news = _launch(command, options, steps)
    runs = [each for process in news for each in process.runs]
    for unended in (each for each in runs if each.record and each.looked and not each.ended):
        _give_verdict(str(unended.record))
    if gap := _gap(news, runs):
        console.tell(f"ckpt-callbacks run: {gap}")
    if status and _is_done(news):
        console.tell(
            f"ckpt-callbacks run: ended by --steps, so its own status {status} is not kept."
        )
        status = 0
    if status < 0:
        die_of(-status)
    if status or fail_on is flags.Level.never:
        raise typer.Exit(status)
    least = LEVELS.index(fail_on.value)
    found = (rule for each in runs for level, rule in each.findings if LEVELS.index(level) >= least)
    if rules := ", ".join(dict.fromkeys(found)):
        console.tell(f"ckpt-callbacks run: failed on {rules}.")
    raise typer.Exit(console.FOUND if rules else console.BAD_INPUT if gap else 0)


def _give_verdict(record: str) -> None:
    """For a process that died before it could."""
    from ckpt_callbacks._outputs.terminal.verdict import closing_lines
    from ckpt_callbacks._record.history import History
    from ckpt_callbacks._record.reader import open_record

    with suppress(CheckpointError, OSError):
        console.tell(closing_lines(History.read(*open_record(record)).verdict, record))


def _anchored(folder: str | None) -> str | None:
    """The script may change its working directory."""
    if not folder or "://" in folder:
        return folder or None
    return str(Path(folder).expanduser().absolute())


def _launch(
    command: list[str], options: dict[str, Any], steps: int | None
) -> tuple[int, list[ProcessNews]]:
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    with tempfile.TemporaryDirectory(
        prefix="ckpt-callbacks-", ignore_cleanup_errors=True
    ) as folder:
        mailbox = Mailbox(folder)
        mailbox.send_orders(options, steps)
        path = filter(None, [str(Path(boot.__file__).parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {VARIABLE: folder, "PYTHONPATH": os.pathsep.join(path)}
        is_done = None if steps is None else lambda: _is_done(mailbox.news())
        try:
            status = run_command(command, environment, is_done)
        except OSError as error:
            console.tell(f"Error: cannot start {command[0]}: {error.strerror}")
            is_missing = isinstance(error, FileNotFoundError)
            raise typer.Exit(_NOT_FOUND if is_missing else _NOT_EXECUTABLE) from None
        return status, mailbox.news()


def _is_done(news: Sequence[ProcessNews]) -> bool:
    going = (run for process in news if not process.is_done for run in process.runs)
    return any(process.is_done for process in news) and all(run.ended for run in going)


def _gap(news: Sequence[ProcessNews], runs: Sequence[RunNews]) -> str:
    """Why the lack of findings must not pass for health."""
    fault = next((process.fault for process in news if process.fault), "")
    if not runs:
        stage = Stage(max((process.stage for process in news), default=Stage.NO_PYTHON))
        return f"NOTHING WAS WATCHED: {fault or _WHY_NOT[stage]}"
    if fault or any(run.ended == "switched off" for run in runs):
        return f"PART OF THE RUN WAS NOT WATCHED: {fault or 'the monitor switched itself off.'}"
    if not any(run.looked or run.findings for run in runs):
        return "NOTHING WAS CHECKED: the monitor attached, but never had two sets of weights."
    return ""
