"""The step in the ``trainer_state.json`` that the transformers Trainer writes."""

from contextlib import closing

from ckpt_callbacks._checkpoints.files import open_file, read_whole
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.steps import step_from_content
from ckpt_callbacks._files.faults import FormatError, blaming

TRAINER_STATE = "trainer_state.json"
_LONG_BYTES = 2**20


def trainer_step(path: str) -> int:
    """Raises ``CheckpointError`` unless the file gives one."""
    with closing(open_file(path)) as file, blaming(path):
        state = parse_json(_without_long_log(read_whole(file)), "it", file.budget)
        if (step := step_from_content(state)) is None:
            is_there = "global_step" in state
            raise FormatError("its global_step is no step" if is_there else "it has no global_step")
        return step


def _without_long_log(data: bytes) -> bytes:
    """A long run logs millions of numbers here, and none of them is needed."""
    key = data.find(b'"log_history"')
    if key < 0 or len(data) < _LONG_BYTES:
        return data
    # In indented JSON, the list closes in the column of its key.
    indent = data[data.rfind(b"\n", 0, key) : key]
    closing_mark = indent + b"]" if indent.isspace() else b"}]"
    if (end := data.find(closing_mark, key)) < 0:
        return data
    view = memoryview(data)
    return b'"log_history": []'.join((view[:key], view[end + len(closing_mark) :]))
