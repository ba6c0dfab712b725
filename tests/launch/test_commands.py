"""`ckpt-callbacks run` on a real script, under each launcher and framework."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fsdp2 import skip_without_fsdp2
from tests.scripts import run

JOB = Path(__file__).with_name("job.py")
RUN = [sys.executable, "-m", "ckpt_callbacks", "run", "--no-device-check"]
BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--standalone", "--nproc-per-node", "2"]
OK = "OK: 6 of 6 trainable tensors learned in steps 0 to {}\n"


@pytest.fixture(autouse=True)
def _script(_own_working_directory):
    shutil.copy(JOB, ".")


def line_of(text):
    lines = JOB.read_text().splitlines()
    return f"job.py:{next(i for i, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize("arguments", ["plain workers", "plain compile", "lightning"])
def test_a_healthy_script_gets_one_verdict_and_its_output_is_bit_identical(arguments):
    command, options = [sys.executable, "-m", "job", *arguments.split()], {"capture_output": True}
    alone = subprocess.run(command, check=True, text=True, **options)
    watched = subprocess.run([*RUN, "--", *command], check=True, text=True, **options)
    assert watched.stdout == alone.stdout
    assert watched.stderr.count("ParamUpdateMonitor: ") == 2
    assert OK.format(30) in watched.stderr


def test_a_stop_names_the_line_and_leaves_a_record():
    output = run(*RUN, "--log-dir", "log", "job.py", "plain", "cut", status=1)
    assert f"{line_of('.detach()')}, .detach()" in output
    record = json.loads(run(*RUN[:3], "report", "log", "--json", status=1))
    assert (record["ended"], record["findings"][0]["rule"]) == ("stopped", "no-gradient")


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "job.py", "trainer"],
        [BIN / "accelerate", "launch", "--cpu", "job.py", "accelerate"],
    ],
    ids=["trainer", "accelerate"],
)
def test_a_layer_that_is_left_out_is_named_with_the_optimizers_line(command):
    output = run(*RUN, *command, "left-out", status=1)
    assert "step 3: not-in-optimizer" in output
    assert f"The optimizer was built at {line_of('AdamW')}." in output


def test_an_error_that_the_script_swallows_still_fails():
    output = run(*RUN, "job.py", "plain", "left-out", "swallow", status=1)
    assert output.endswith("failed on not-in-optimizer.\n")


def test_a_warning_shows_through_the_scripts_filters_and_does_not_fail():
    output = run(*RUN, "--severity", "no-gradient=warning", "job.py", "plain", "cut")
    assert "ParamUpdateWarning: step 20: no-gradient" in output
    assert "--expect-frozen=body." in output


def test_a_flag_traces_a_nan_to_its_step():
    output = run(*RUN, "--trace-gradients", "job.py", "plain", "nan", status=1)
    assert "first appeared at step 12, before any clipping, in the gradient of 4 tensors" in output


def test_a_flag_gives_an_unfreeze_its_step():
    output = run(*RUN, "--expect-update", "body=15", "job.py", "plain", "frozen", status=1)
    assert "ParamUpdateError: step 15: expected-update" in output


def test_a_script_that_dies_still_gets_its_verdict():
    assert "learned in steps 0 to 20" in run(*RUN, "job.py", "plain", "killed", status=9)


@pytest.mark.parametrize("loop", ["accelerate", "trainer"])
def test_steps_ends_the_script_with_a_verdict(loop):
    output = run(*RUN, "--steps", "12", "job.py", loop)
    assert OK.format(12) in output
    assert "weights " not in output


def test_a_script_keeps_its_own_monitor_whose_findings_set_the_status():
    output = run(*RUN, "--steps", "9", "job.py", "lightning", "own", "left-out", status=1)
    assert output.count("checks the first steps") == output.count("every 7 steps") == 1
    assert "in steps 0 to 9" in output


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp1"])
def test_two_ranks_give_one_verdict(wrapper):
    if wrapper == "fsdp":
        skip_without_fsdp2("cpu")
    output = run(*RUN, "--steps", "25", *TORCHRUN, "job.py", "plain", wrapper, "probe")
    assert (output.count("checks the first steps"), output.count(OK.format(25))) == (1, 1)
    assert "trains unwatched" in output  # the probe that only one rank has


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_cut_is_found_on_two_ranks(wrapper):
    if wrapper == "fsdp":
        skip_without_fsdp2("cpu")
    output = run(*RUN, *TORCHRUN, "job.py", "plain", wrapper, "cut", status=1)
    assert f"{line_of('.detach()')}, .detach()" in output


def test_a_script_that_does_not_train_is_told_how_far_it_came():
    code = "import torch; torch.optim.SGD([torch.ones(1)])"
    assert "built an optimizer, but" in run(*RUN, sys.executable, "-c", code, status=2)
