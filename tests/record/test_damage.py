"""Bad input to `report` gets a clear error, or the part that is whole with a note. Never an OK."""

import json
import random
import shutil
from pathlib import Path

import pytest

from ckpt_callbacks import ParamUpdateWarning
from ckpt_callbacks._record import history, reader
from tests.record.runs import command, detach, report, rules, spans, train

BLOCKS = [f"attempt-001-checks-00000{number}.safetensors" for number in (1, 2, 3)]
ATTEMPT, TABLE = "attempt-001.json", "attempt-001-tensors-001.json"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), 120, every_n_steps=1).record


@pytest.fixture
def record(whole):
    return Path(shutil.copytree(whole, "record"))


def refusal(*arguments):
    result = command("report", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(("name", "left"), [(BLOCKS[1], 70), (BLOCKS[2], 100), (ATTEMPT, 120)])
def test_what_is_whole_is_shown_with_a_note(record, damage, name, left):
    damage(record / name)
    content = report(record, "--html", "page.html", status=2)
    assert (len(content["checks"]), content["verdict"], len(content["errors"])) == (
        left,
        "inconclusive",
        1,
    )
    assert "Damaged:" in Path("page.html").read_text()
    assert command("report", record).stdout.startswith("INCONCLUSIVE: ")
    assert report(record, record, status=2)["errors"]


def test_no_flipped_bit_changes_a_figure_unnoticed(record):
    good, content = report(record), (record / BLOCKS[1]).read_bytes()
    for place in random.Random(0).sample(range(len(content)), 25):
        (record / BLOCKS[1]).write_bytes(flipped(content, place))
        assert spans(report(record, status=2)) == spans(good)[:50] + spans(good)[100:]


@pytest.mark.parametrize("content", ["[]", "{}", '{"version": 1}', '{"version": 1, "name": 3}'])
def test_without_its_table_nothing_can_be_read(record, content):
    (record / TABLE).write_text(content)
    assert f"no part of the record can be read. {TABLE}: the file is damaged" in refusal(record)


def test_findings_outlive_the_figures():
    record = Path(train("logs", 60, {0: detach(1)}).record)
    (record / TABLE).unlink()
    assert rules(report(record, "--html", "page.html", status=2)) == ["no-gradient"]
    assert "1 warning: no-gradient" in Path("page.html").read_text()


def test_a_later_version_is_refused_whole(record):
    (record / ATTEMPT).write_text(json.dumps({"version": 2}))
    assert "has version 2, and this release reads 1. Upgrade" in refusal(record)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_has_saved_reads_the_same(record, encoding):
    good = report(record)
    for path in record.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()) | {"comment": "stored run"}, indent=2)
        path.write_text(text, encoding, newline="\r\n")
    for stray in (".DS_Store", f"{BLOCKS[2]}.partial", f"._{BLOCKS[0]}"):
        (record / stray).write_bytes(b"half")
    assert report(record) == good


def test_limits_are_refused(record, monkeypatch):
    with (record / BLOCKS[0]).open("ab") as file:
        file.truncate(reader.MOST_FILE_BYTES + 1)
    assert "over the limit of 268,435,456 bytes" in report(record, status=2)["errors"][0]
    monkeypatch.setattr(history, "MOST_CELLS", 100)
    assert "over the limit of 100 checks times tensors" in refusal(record)


def test_paths_that_are_no_run():
    train("runs/a", 11, saves="saves")
    train("runs/b", 1)
    assert "missing: no such file or directory" in refusal("missing")
    assert "saves: it holds no record" in refusal("saves")
    assert "For checkpoints, use `compare`" in refusal("saves/step-0.pt")
    assert "runs holds 2 records. Choose one:\n  runs/a/param-updates-" in refusal("runs")
    assert "only when two runs" in refusal("runs/a", "--ignore", "head")


def test_a_run_that_compared_nothing_is_not_ok():
    with pytest.warns(ParamUpdateWarning, match="compared nothing"):
        train("logs", 5, source="checkpoints", checkpoint_dir="saves")
    assert report("logs", "--html", "page.html", status=2)["verdict"] == "inconclusive"
    assert "holds no check" in refusal("logs", "logs")


def test_after_the_folder_is_deleted_the_rest_of_the_run_is_kept():
    with pytest.warns(ParamUpdateWarning, match="cannot write to TensorBoard's folder"):
        train("logs", 80, {60: lambda *_: shutil.rmtree("logs")}, every_n_steps=1)
    content = report("logs", status=2)
    assert (spans(content)[0], spans(content)[-1]) == ((50, 51), (79, 80))
    assert content["errors"] == ["attempt 1 lacks 1 of its 2 files of checks."]


def test_checks_that_a_full_disk_lost_are_damage():
    def block(*_):
        [record] = Path("logs").glob("param-updates-*")
        (record / f"{BLOCKS[0]}.partial").mkdir()

    with pytest.warns(ParamUpdateWarning, match="cannot write"):
        train("logs", 60, {10: block}, every_n_steps=1)
    content = report("logs", status=2)
    assert content["errors"] == ["attempt 1 could not write some of its checks."]
    assert content["notes"] == ["No check covers the steps from 10 to 50."]


def test_a_skipped_checkpoint_is_not_ok():
    train("live", 41, saves="saves")
    Path("saves/step-20.pt").write_bytes(Path("saves/step-10.pt").read_bytes()[:500])
    assert command("history", "saves", "--log-dir", "logs").stdout.startswith("INCONCLUSIVE")
    assert "step-20.pt" in report("logs", status=2)["errors"][0]
    assert not report("live", "logs", status=2)["conclusive"]


def test_a_run_that_took_no_step_does_not_pass_for_the_one_before():
    train("logs", 20)
    train("logs", 0)
    assert report("logs", status=2)["checks"] == []
