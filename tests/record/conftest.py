import warnings

import pytest


@pytest.fixture(autouse=True)
def _only_findings_may_warn():
    warnings.filterwarnings("ignore", r"step \d+: ")
    warnings.filterwarnings("error", "ParamUpdateMonitor")
