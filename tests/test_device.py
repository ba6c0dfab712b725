import json
import pickle
import subprocess
import sys
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckpt_callbacks import DeviceReport, check_device
from ckpt_callbacks._device import check, hardware
from ckpt_callbacks._device.check import startup_check
from ckpt_callbacks._outputs.device import device_line, device_scalars

CPU = torch.device("cpu")


class Products(TorchDispatchMode):
    """Calls ``observe(matrix)`` before each real matrix product."""

    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.mm:
            self.observe(args[0])
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _fresh_cache():
    check._attempt_once.cache_clear()
    yield
    check._attempt_once.cache_clear()


def test_report_holds_the_facts_and_consistent_timings():
    report = check_device("cpu", size=256, iterations=3)
    assert (report.device, report.matrix_size, report.iterations) == ("cpu", 256, 3)
    assert report.torch_version == torch.__version__
    assert report.threads == torch.get_num_threads()
    assert report.bf16_speedup == pytest.approx(report.fp32_ms / report.bf16_ms)
    assert report.fp32_tflops == pytest.approx(2 * 256**3 / (report.fp32_ms / 1e3) / 1e12)
    assert device_scalars(report)["device/bf16_speedup"] == report.bf16_speedup
    assert report.name in device_line(report)
    assert "256 x 256" in str(report)


def test_report_survives_json_and_pickle():
    report = startup_check(CPU, [torch.bfloat16, torch.float32, torch.float32], torch.float16)
    assert report.parameter_dtypes == ["bfloat16", "float32"]
    assert report.autocast_dtype == "float16"
    text = json.dumps(report.to_dict(), allow_nan=False)
    assert text.startswith('{"schema": 1,')
    assert DeviceReport.from_dict(json.loads(text)) == report
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.5}, TypeError, "size must be a whole number"),
        ({"iterations": True}, TypeError, "iterations must be a whole number"),
        ({"size": 10**7}, ValueError, "more memory"),
        ({"device": "cuda:99"}, ValueError, "'cuda:99' is not available; this machine has .*cpu"),
        ({"device": "gpu"}, ValueError, "'gpu' is not available"),
    ],
)
def test_bad_options_name_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        check_device(**options)


def test_ignores_and_keeps_autocast_default_dtype_and_default_device():
    dtypes = []
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        observer = Products(lambda matrix: dtypes.append((matrix.dtype, matrix.device)))
        with torch.autocast("cpu", torch.float16), torch.device("meta"), observer:
            report = startup_check(CPU, [], None)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert report.bf16_speedup > 0
    assert set(dtypes) == {(torch.float32, CPU), (torch.bfloat16, CPU)}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_startup_times_a_device_once_but_judges_each_run():
    first = startup_check(CPU, [torch.float32], None)
    products = []
    with Products(products.append):
        second = startup_check(torch.device("cpu", 0), [torch.float32], torch.bfloat16)
    assert not products
    assert (second.fp32_ms, second.autocast_dtype) == (first.fp32_ms, "bfloat16")


@pytest.mark.parametrize("seconds_at_128", [0.0005, 0.005, 0.05])
def test_startup_asks_little_of_a_device_with_very_slow_bf16(seconds_at_128):
    delays = []

    def emulate(matrix):
        if matrix.dtype == torch.bfloat16:
            delays.append(seconds_at_128 * (len(matrix) / 128) ** 3)
            assert sum(delays) < 0.6
            time.sleep(delays[-1])

    with Products(emulate):
        report = startup_check(CPU, [torch.bfloat16], None)
    assert report.bf16_ms >= 1000 * delays[-1]
    assert report.matrix_size < 1024


@pytest.mark.parametrize(
    ("parameters", "autocast", "severity"),
    [
        (torch.bfloat16, None, "warning"),
        (torch.float32, torch.bfloat16, "warning"),
        (torch.float32, torch.float16, "info"),
    ],
)
def test_a_device_without_bf16_is_reported_at_the_level_of_its_use(parameters, autocast, severity):
    def refuse(matrix):
        if matrix.dtype == torch.bfloat16:
            raise RuntimeError("not implemented for BFloat16")

    with Products(refuse):
        report = startup_check(CPU, [parameters], autocast)
    assert (report.bf16_support, report.bf16_ms) == ("missing", None)
    assert report.fp32_ms > 0
    assert [(found.rule, found.severity) for found in report.findings] == [("slow-bf16", severity)]


def test_running_out_of_memory_shrinks_the_matrices():
    def nearly_full(matrix):
        if len(matrix) > 64:
            raise torch.OutOfMemoryError("out of memory")

    with Products(nearly_full):
        report = startup_check(CPU, [], None)
    assert (report.matrix_size, report.conclusive) == (64, False)
    assert report.bf16_ms > 0


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, OSError])
def test_a_failing_device_gives_a_note(error):
    def fail(matrix):
        raise error("the driver gave up\nand here is a trace")

    with Products(fail):
        report = startup_check(CPU, [torch.float32], None)
    assert report.fp32_ms is None
    assert report.notes[0].endswith(": the driver gave up")
    assert device_scalars(report) == {}


def test_a_device_that_cannot_be_timed_gives_a_note_and_no_finding():
    report = startup_check(torch.device("meta"), [torch.bfloat16], None)
    assert report.notes == ["Nothing was timed: meta devices are not supported"]
    assert report.findings == []


_SETTINGS_PROBE = """
import os, sys, torch
from torch import backends as b
from torch.utils._python_dispatch import TorchDispatchMode
from ckpt_callbacks import check_device

def read(*names):
    for name in names:
        try:
            yield eval(name)
        except (RuntimeError, AttributeError):
            yield "unreadable"

class FullPrecision(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.get_float32_matmul_precision() == "highest" and not b.cuda.matmul.allow_tf32
        return func(*args, **(kwargs or {}))

def trace(setting, checked):
    # Later changes to the parents show whether a setting is inherited or its own.
    exec(setting)
    if checked:
        with FullPrecision():
            report = check_device("cpu", size=8, iterations=1)
        assert report.fp32_ms and report.tf32_matmul == ("# on" in setting), report
    for later in ("pass", "b.fp32_precision = 'ieee'", "b.cudnn.fp32_precision = 'ieee'"):
        exec(later)
        yield list(read(
            "torch.get_float32_matmul_precision()", "b.cuda.matmul.allow_tf32",
            "b.cudnn.allow_tf32", "b.fp32_precision", "b.cuda.matmul.fp32_precision",
            "b.cudnn.conv.fp32_precision", "b.mkldnn.matmul.fp32_precision",
        ))

with FullPrecision():
    torch.ones(1)  # Imports what dispatch modes need, once for all children.
for setting in sys.argv[1:]:
    for checked in (False, True):
        if os.fork() == 0:
            print(list(trace(setting, checked)), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, setting
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to start from untouched settings")
def test_tf32_is_off_for_the_timing_and_then_exactly_as_found():
    settings = [
        "pass",
        "b.cuda.matmul.allow_tf32 = True  # on",
        "torch.set_float32_matmul_precision('high')  # on",
        "torch.set_float32_matmul_precision('medium')  # on",
        "b.cudnn.allow_tf32 = False",
    ]
    if hasattr(torch.backends, "fp32_precision"):
        settings += [
            "b.fp32_precision = 'tf32'  # on",
            "b.cuda.matmul.fp32_precision = 'tf32'  # on",
            "b.fp32_precision = b.cuda.matmul.fp32_precision = 'tf32'  # on",
            "b.mkldnn.matmul.fp32_precision = 'bf16'",
            "torch.set_float32_matmul_precision('high'); b.cuda.matmul.fp32_precision = 'ieee'",
        ]
    command = [sys.executable, "-c", _SETTINGS_PROBE, *settings]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == 2 * len(settings)
    assert lines[1::2] == lines[::2]


@pytest.mark.parametrize(
    ("major", "architecture", "support"),
    [
        (7, None, "emulated"),
        (8, None, "native"),
        (12, None, "native"),
        (9, "gfx906:sramecc+:xnack-", "emulated"),
        (9, "gfx90a:sramecc+:xnack-", "native"),
        (9, "gfx942", "native"),
        (10, "gfx1030", "emulated"),
        (11, "gfx1100", "native"),
    ],
)
def test_gpu_generations(major, architecture, support):
    assert hardware.gpu_bf16_support(major, architecture) == support


@pytest.mark.parametrize(
    ("cpuinfo", "support"),
    [
        ("model name\t: Xeon\nflags\t\t: avx2 avx512f avx512_vnni\n", "emulated"),
        ("model name\t: Xeon\nflags\t\t: avx2 avx512_bf16 amx_bf16\n", "native"),
        ("Features\t: fp asimd i8mm bf16\n", "native"),
        ("cpu\t\t: POWER9\n", "unknown"),
    ],
)
def test_cpu_flags(cpuinfo, support):
    assert hardware.cpu_bf16_support(hardware.parse_cpuinfo(cpuinfo)) == support
