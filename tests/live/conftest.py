import warnings

import pytest

from ckpt_callbacks import ParamUpdateWarning
from ckpt_callbacks.torch import ParamUpdateMonitor


@pytest.fixture
def watch():
    """Makes monitors, for which any warning that a test does not expect is a failure."""
    monitors = []

    def make(model, optimizer, **options):
        monitors.append(ParamUpdateMonitor(model, optimizer, **{"device_check": False, **options}))
        return monitors[-1]

    with warnings.catch_warnings():
        warnings.simplefilter("error", ParamUpdateWarning)
        yield make
    for monitor in monitors:
        monitor._abort()
