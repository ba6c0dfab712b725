import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ckpt_callbacks._cli.watch import Inbox
from tests.cli.weights import COMMAND, save, strict_json, transformer

BRIEFLY = "--interval 0.02 --stop-after-idle 0.1"

# Saves slowly and in place, and deletes each save as soon as the next is whole.
TRAINING = """
import io, sys, time
from pathlib import Path
import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, _ in enumerate(sys.stdin, 1):
    optimizer.zero_grad()
    (model(torch.randn(4, 8)) - 1).square().mean().backward()
    optimizer.step()
    content = io.BytesIO()
    torch.save(model.state_dict(), content)
    Path("run/deep").mkdir(parents=True, exist_ok=True)
    with open(f"run/deep/step{step}_cam_4.ckpt", "wb", buffering=0) as file:
        file.write(content.getvalue()[:700])
        time.sleep(0.15)
        file.write(content.getvalue()[700:] if step != 3 else b"")
    if step not in (3, 4):
        Path(f"run/deep/step{step - 1}_cam_4.ckpt").unlink(missing_ok=True)
"""


@contextmanager
def started(command):
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.timeout(120)
def test_it_follows_a_real_training_process_until_ctrl_c():
    flags = ["run/deep", "--json", "--interval", "0.03", "--log-dir", "events"]
    with (
        started([*COMMAND, "watch", *flags]) as watch,
        started([sys.executable, "-c", TRAINING]) as training,
    ):

        def train(saves):
            print("\n" * saves, end="", file=training.stdin, flush=True)

        assert "Watching" in watch.stderr.readline()
        train(1)
        assert "step1_cam_4" in watch.stderr.readline()
        reports = []
        for saves in (1, 2, 1):
            train(saves)
            reports.append(strict_json(watch.stdout.readline()))
        points = EventAccumulator("events").Reload().Scalars("update_rate/all")
        watch.send_signal(signal.SIGINT)
        rest, errors = watch.stdout.read(), watch.stderr.read()
        assert watch.wait() == 0
    assert [(r["step_before"], r["step"]) for r in reports] == [(1, 2), (2, 4), (4, 5)]
    assert [(point.step, point.value) for point in points] == [(2, 1), (4, 1), (5, 1)]
    skipped, stopped = errors.splitlines()
    assert "step3_cam_4.ckpt" in skipped
    assert (rest, stopped) == ("", "Stopped after 3 comparisons.")


@pytest.fixture
def _stalling_run():
    for step in (0, 10, 20, 30, 40):
        save(transformer(min(step, 20)), f"run/step{step}.pt")


@pytest.mark.usefixtures("_stalling_run")
def test_golden_explains_a_cause_once(run, golden):
    result = run(f"watch run {BRIEFLY}")
    golden("watch", result.stdout)
    assert result.exit_code == 1


@pytest.mark.usefixtures("_stalling_run")
def test_stop_on_finding(run):
    result = run("watch run --json --stop-on-finding --log-dir events")
    assert [strict_json(line)["step"] for line in result.stdout.splitlines()] == [10, 20, 30]
    assert result.exit_code == 1
    (text,) = EventAccumulator("events").Reload().Tensors("findings/text_summary")[-1:]
    assert b"nothing-updated" in text.tensor_proto.string_val[0]


def test_a_save_that_comes_and_goes_during_a_comparison_is_not_missed():
    for step in (1, 2):
        save(transformer(step), f"run/step{step}.pt")
    with closing(Inbox("run", None, interval=1e-9)) as inbox:
        checkpoints = inbox.checkpoints(idle_seconds=0.01)
        with next(checkpoints):
            save(transformer(3), "run/step3.pt")
            inbox.look_if_due()
            Path("run/step3.pt").unlink()
        steps = []
        for checkpoint in checkpoints:
            with checkpoint:
                steps.append(checkpoint.step)
    assert steps == [2, 3]


def test_a_run_with_more_checkpoints_than_files_may_be_open(run):
    resource = pytest.importorskip("resource")
    for step in range(120):
        save({"w": torch.full((2,), step / 2)}, f"run/step{step}.pt")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    try:
        result = run(f"watch run {BRIEFLY}")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Stopped after 119 comparisons." in result.stderr


def test_a_folder_that_never_appears(run):
    result = run(f"watch absent {BRIEFLY}")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Stopped after 0 comparisons." in result.stderr


@pytest.mark.usefixtures("_stalling_run")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("run --interval 0", "seconds"),
        ("run --interval nan", "seconds"),
        ("absent --threshold -1", "threshold"),
        ("run --expect-update nothing", "matches no tensor"),
        ("run/step0.pt", "is a file"),
    ],
)
def test_bad_input(run, flags, words):
    result = run(f"watch {flags} --stop-after-idle 0.1")
    assert (result.exit_code, words in result.stderr) == (2, True)


@contextmanager
def beside(work):
    with ThreadPoolExecutor() as pool:
        done = pool.submit(work)
        yield
        done.result()


def _saved_twice(path, state):
    for _ in range(2):
        save(state, path)
        time.sleep(0.1)


def _sized_first(path, state):
    content = safetensors.torch.save(state)
    with path.open("wb", buffering=0) as file:
        file.truncate(len(content))
        file.write(content[:1500])
        time.sleep(0.3)
        file.write(content[1500:])


@pytest.mark.parametrize("write", [_saved_twice, _sized_first])
def test_a_file_is_compared_once_its_writer_is_done(run, write):
    def train():
        for step in (1, 2, 3):
            write(Path(f"run/step{step}.safetensors"), transformer(step))

    Path("run").mkdir()
    with beside(train):
        watched = run("watch run --json --interval 0.02 --stop-after-idle 1.5")
    afterwards = strict_json(run("history run --json").stdout)["reports"]
    assert list(map(strict_json, watched.stdout.splitlines())) == afterwards


def test_a_watch_that_had_to_skip_everything_is_no_success(run):
    for step in (1, 2):
        save({f"name{step}": torch.ones(2)}, f"run/step{step}.pt")
    result = run(f"watch run {BRIEFLY}")
    assert (result.exit_code, "Skipped" in result.stderr) == (2, True)


@pytest.mark.usefixtures("_stalling_run")
def test_curves_that_cannot_be_written_lose_only_the_curves(run):
    Path("events").mkdir()
    Path("events/dashboard").touch()  # where a folder is needed
    result = run(f"watch run {BRIEFLY} --json --log-dir events")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 4)
    assert result.stderr.count("cannot write to events") == 1
