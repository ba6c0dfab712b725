import warnings
from pathlib import Path

import pytest

from ckpt_callbacks import ParamUpdateWarning


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    """A fault of the monitor's own shows only as a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", ParamUpdateWarning)
        yield


@pytest.fixture
def event_folders():
    def folders():
        found = {path.parent for path in Path().rglob("events.out.tfevents.*")}
        return sorted(str(folder) for folder in found if folder.name != "dashboard")

    return folders


@pytest.fixture
def warned():
    """Findings are read from the monitor; any other warning still fails the test."""
    warnings.filterwarnings("ignore", r"step \d+: checkpoint-", ParamUpdateWarning)
