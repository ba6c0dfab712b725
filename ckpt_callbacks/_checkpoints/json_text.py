"""JSON, paid for before it is parsed: the parser cannot be stopped half way."""

import json
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._files.faults import FormatError

# Each mark stands for an object that the parser will build.
_WORK_PER_MARK = {b"{": 6, b"[": 3, b",": 2, b":": 4}


def json_work(data: bytes) -> int:
    # The text is held three times, and one wide character makes each of its others as wide.
    is_narrow = data.isascii() and b"\\u" not in data
    marks = sum(data.count(mark) * work for mark, work in _WORK_PER_MARK.items())
    return marks + len(data) // (12 if is_narrow else 4)


def parse_json(data: bytes, what: str, budget: limits.Budget) -> dict[str, Any]:
    budget.spend(json_work(data))
    try:
        content = json.loads(data)
    except RecursionError:
        raise limits.over(f"the nesting of {what}", limits.MAX_NESTING) from None
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise FormatError(f"{what} is not a JSON object")
    return content
