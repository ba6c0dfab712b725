"""Records of other processes, and on an object store."""

import subprocess
import sys
import time
from pathlib import Path

from tests.record.runs import detach, report, rules, spans, train
from tests.record.test_resume import attempt, tens
from tests.scripts import ROOT, run

TRAINING = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.record.runs import *\n"


def test_it_is_whole_at_every_moment_and_after_kill_9():
    script = TRAINING + "train('logs', 10**6, {5: detach(1)}, every_n_steps=1)"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **quiet) as process:
        try:
            while not list(Path().glob("logs/*/*.safetensors")):
                assert process.poll() is None
                time.sleep(0.05)
            while (seen := report("logs")["step"]) < 300:
                assert process.poll() is None
        finally:
            process.kill()
    content = report("logs")
    assert spans(content) == [(step, step + 1) for step in range(content["step"])]
    assert (content["step"] >= seen, content["ended"], rules(content)) == (
        True,
        None,
        ["no-gradient"],
    )


def test_a_monitor_that_is_never_closed_has_its_last_words_at_exit():
    script = (
        "model = Stack(); optimizer = by_layer(model)\n"
        "monitor = ParamUpdateMonitor(model, optimizer, **QUIET)\n"
        "take_steps(model, optimizer, monitor, range(12))"
    )
    assert "OK: 18 of 18 trainable tensors learned in steps 0 to 10" in run(
        sys.executable, "-c", TRAINING + script
    )


def test_report_imports_no_torch():
    train("a", 20)
    train("b", 20, {0: detach(1)})
    python = sys.executable, "-X", "importtime", "-m", "ckpt_callbacks", "report"
    output = run(*python, "a", "--html", "a.html") + run(*python, "a", "b", "--json", status=1)
    loaded = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"torch", "tensorboard", "numba"}


def test_a_log_folder_may_be_a_url(s3):
    _, states = attempt("s3://bucket/logs/first", 30)
    monitor, _ = attempt("s3://bucket/logs/second", 40, states[20])
    assert monitor.record.startswith("s3://bucket/logs/second/param-updates-")
    assert spans(report("s3://bucket/logs/first")) == tens(30)
    assert spans(report("s3://bucket/logs")) == tens(40)
    assert list(Path().iterdir()) == []
