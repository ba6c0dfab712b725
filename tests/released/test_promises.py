"""What a release offered keeps working, and what it stored opens whole.

Each folder here was written by the release that it is named after. Never edit one.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ckpt_callbacks import DeviceReport
from ckpt_callbacks import accelerate as for_accelerate
from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks import torch as for_torch
from ckpt_callbacks._cli import app
from tests.released import record
from tests.released.record import OPTIONS, STEPS, Net

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/interface.txt"))]
PROSE = ("message", "fix")

pytestmark = [
    pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name),
    pytest.mark.filterwarnings("error:ParamUpdateMonitor"),  # such as: its state cannot be read
    pytest.mark.filterwarnings(r"ignore:step \d+"),
]


def stored_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_holds(now, then, place=""):
    """Keys may be added and sentences reworded. Nothing else may change."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(now[key], then[key], f"{place}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, item in enumerate(then):
            assert_holds(now[index], item, f"{place}/{index}")
    elif place.endswith(PROSE):
        assert isinstance(now, str), place
    else:
        assert now == (pytest.approx(then, rel=1e-5) if isinstance(then, float) else then), place


def assert_resumed(monitor, state):
    """After two more steps: the count went on, and the stored finding is whole and not repeated."""
    assert (state["step"], [f["rule"] for f in state["findings"]]) == (STEPS, ["no-gradient"])
    assert [finding.to_dict() for finding in monitor.findings] == state["findings"]
    assert (monitor.report.step_before, monitor.report.step) == (STEPS, STEPS + 2)


def test_every_name_argument_flag_rule_and_tag_is_still_there(release):
    promised = (release / "interface.txt").read_text(encoding="utf-8").splitlines()
    assert len(promised) > 300
    assert sorted(set(promised) - set(record.interface())) == []


@pytest.mark.parametrize("command", ["compare", "history", "watch", "inspect"])
def test_json_keeps_its_keys_and_values(release, command):
    assert_holds(record.command_output(command), stored_json(release / f"{command}.json"))


def test_a_device_report_keeps_its_keys_and_opens_whole(release):
    stored = stored_json(release / "device.json")
    assert stored.keys() <= record.command_output("device").keys()
    assert_holds(DeviceReport.from_dict(stored).to_dict(), stored)
    flags = [*record.COMMANDS["device"].split(), "--json", "--against", release / "device.json"]
    assert_holds(
        json.loads(CliRunner().invoke(app, list(map(str, flags))).stdout)["against"], stored
    )


def test_lightning_resumes_from_its_state(release):
    path, monitor = release / "lightning.ckpt", for_lightning.ParamUpdateMonitor(**OPTIONS)
    state = torch.load(path, weights_only=True)["callbacks"][monitor.state_key]
    record.fit(monitor, STEPS + 2, ckpt_path=path)
    assert_resumed(monitor, state)


def test_accelerate_resumes_from_its_state(release):
    accelerator, model, optimizer = record.accelerated()
    accelerator.save_state("state")
    shutil.copytree(release / "accelerate", "state", dirs_exist_ok=True)
    with for_accelerate.ParamUpdateMonitor(accelerator, model, optimizer, **OPTIONS) as monitor:
        accelerator.load_state("state")
        record.loop(model, optimizer, monitor, 2)
    assert_resumed(monitor, stored_json(release / "accelerate/param_update_monitor.json"))


def test_a_plain_loop_resumes_from_its_state(release):
    model, state = Net(), torch.load(release / "torch.pt", weights_only=True)["monitor"]
    optimizer = model.configure_optimizers()
    with for_torch.ParamUpdateMonitor(model, optimizer, **OPTIONS) as monitor:
        monitor.load_state_dict(state)
        record.loop(model, optimizer, monitor, 2)
    assert_resumed(monitor, state)
