"""A record of each version opens whole. Each folder holds one, and its `report --json`.

It is of a run that was resumed at step 20 and lost a layer at step 30. Never edit one.
"""

import json
from pathlib import Path

import pytest

from ckpt_callbacks._record.storage import VERSION
from tests.record.runs import report
from tests.released.test_promises import assert_holds


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_record_opens_whole(version):
    folder = Path(__file__).with_name(f"record-version-{version}")
    stored = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    assert (len(stored["checks"]), len(stored["findings"])) == (6, 1)
    assert_holds(report(folder / "record", "--html", "page.html"), stored)
