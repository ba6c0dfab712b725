"""Read TensorBoard event files back."""

from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def _values(folder):
    for path in sorted(Path(folder).rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                yield event.step, value


def scalars(folder):
    """Tag -> [(step, value)], from every event file under the folder."""
    found = defaultdict(list)
    for step, value in _values(folder):
        if value.HasField("simple_value"):
            found[value.tag].append((step, value.simple_value))
    return dict(found)


def texts(folder):
    """Tag -> [text]."""
    found = defaultdict(list)
    for _, value in _values(folder):
        if value.tag.endswith("/text_summary"):
            tag = value.tag.removesuffix("/text_summary")
            found[tag].append(value.tensor.string_val[0].decode())
    return dict(found)
