import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ckpt_callbacks._cli import app

OTHER = {
    "schema": 1,
    "device": "cuda:0",
    "name": "NVIDIA® A100 [red]\x1b[2J",
    "torch_version": "2.6.0",
    "cuda_version": "12.4",
    "bf16_support": "native",
    "matrix_size": 4096.0,
    "fp32_ms": 8,
    "bf16_ms": 0.5,
    "bf16_speedup": 16,
    "added_later": True,
}


def run(*arguments):
    return CliRunner().invoke(app, ["device", "--device", "cpu", "--iterations", "2", *arguments])


def test_prints_the_report():
    result = run("--size", "64")
    assert result.exit_code == 0
    assert "64 x 64" in result.stdout
    assert "best of 2 runs" in result.stdout


def test_against_its_own_json_takes_the_same_size():
    Path("other.json").write_text(run("--size", "48", "--json").stdout)
    report = json.loads(run("--against", "other.json", "--json").stdout)
    assert report["against"] == json.loads(Path("other.json").read_text())
    assert report["matrix_size"] == 48


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_side_by_side_in_any_encoding_that_a_shell_writes(encoding):
    text = json.dumps(OTHER, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    Path("other.json").write_bytes(text.encode(encoding))
    result = run("--size", "64", "--against", "other.json")
    assert result.exit_code == 0
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[1].endswith(r"(cpu) NVIDIA® A100 [red]\x1b[2J (cuda:0)")
    assert "* Matrix size 64 x 64 4096 x 4096" in lines
    assert "8.000 ms (17.2 TFLOPS)" in result.stdout
    assert "The matrix sizes differ" in result.stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"Device  NVIDIA A100", "it is not JSON"),
        (b"\x80\x02\xff\xfe", "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        (b" x" * 2**20, "far too large"),
        ([OTHER], "the top level cannot be"),
        ({"schema": 1, "summary": {}}, "has no 'device'"),
        (OTHER | {"schema": 2}, "its schema is 2"),
        (OTHER | {"fp32_ms": "fast"}, "'fp32_ms' cannot be 'fast'"),
        (OTHER | {"fp32_ms": float("nan")}, "'fp32_ms' cannot be nan"),
        (OTHER | {"matrix_size": 10**200}, "'matrix_size' cannot be"),
        (OTHER | {"findings": [{}]}, "'findings' has no 'rule'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_exits_2_with_the_cause(content, cause):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    Path("other.json").write_bytes(data)
    result = run("--against", "other.json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "other.json is not a device report" in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--against", "absent.json"], "cannot read absent.json"),
        (["--against", "."], "cannot read ."),
        (["--device", "cuda:99"], "'cuda:99' is not available"),
        (["--size", "0"], "size must be at least 1"),
        (["--size", "10000000"], "more memory"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(arguments, cause):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
