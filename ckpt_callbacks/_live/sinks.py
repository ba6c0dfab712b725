"""The sinks of a live run, and where its TensorBoard events go."""

import itertools
import os
import time
from collections.abc import Callable
from functools import cache, partial

from torch.utils.tensorboard import SummaryWriter

from ckpt_callbacks._errors import Failsafe, warn
from ckpt_callbacks._live.framework import Logging
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._outputs.events import EventFile
from ckpt_callbacks._outputs.loggers import LoggerSink
from ckpt_callbacks._outputs.record import RecordSink
from ckpt_callbacks._outputs.sinks import CallbackSink, Sink
from ckpt_callbacks._outputs.tensorboard import TensorBoardSink


def open_sinks(
    logging: Logging, options: MonitorOptions, note: Callable[[str], None], record: RecordSink
) -> tuple[list[Sink], str | None]:
    """The sinks, and the folder of the events."""
    connect, folder = cache(partial(_writer, logging, options.log_dir)), None

    def connect_late() -> SummaryWriter | EventFile | None:
        if isinstance(writer := connect(), EventFile):
            note(f"no tracker has been started, so the curves go to {writer.get_logdir()}")
        return writer

    def find_folder() -> str | None:
        return str(writer.get_logdir()) if (writer := connect()) else None

    board = TensorBoardSink(connect)
    with Failsafe(board.name).writing():
        if logging.promised_dir and not (options.log_dir or logging.writer()):
            board, folder = TensorBoardSink(connect_late), logging.promised_dir
            record.open(find_folder, None)
        elif folder := find_folder():
            record.open(partial(str, folder), folder)
    # The loggers come before the board, which flushes the writer that it may share with them.
    loggers = LoggerSink(logging.loggers, logging.nickname)
    return [record, loggers, board, CallbackSink(options.on_check)], folder


def _writer(logging: Logging, wanted: str | None) -> SummaryWriter | EventFile | None:
    theirs = logging.writer()
    if folder := _own_folder(logging, wanted, str(theirs.get_logdir()) if theirs else None):
        try:
            return EventFile(folder)
        except OSError as error:  # the checks are worth having without the curves
            warn(f"ParamUpdateMonitor cannot write events; choose a log_dir. {error}")
    return theirs


def _own_folder(logging: Logging, wanted: str | None, theirs: str | None) -> str | None:
    if wanted and not (theirs and os.path.realpath(theirs) == os.path.realpath(wanted)):
        return wanted
    if theirs is not None:
        return f"{theirs}/{logging.nickname}" if logging.nickname else None
    if logging.output_dir is None:
        return None
    stem = f"{logging.output_dir}/runs/{time.strftime('%Y%m%d-%H%M%S')}".removeprefix("./")
    folders = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
    return next(folder for folder in folders if not os.path.exists(folder))  # noqa: PTH110
