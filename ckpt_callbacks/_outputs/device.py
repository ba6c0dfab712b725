"""Device reports as a line, as Markdown and scalars, side by side, and across ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median_high

from ckpt_callbacks._core.device import DeviceReport, aligned
from ckpt_callbacks._core.text import collapse, printable
from ckpt_callbacks._outputs.markdown import code, code_block

_SCALARS = ("bf16_speedup", "fp32_ms", "bf16_ms", "fp32_tflops", "bf16_tflops", "matrix_size")
_SAME_ON_ALL_RANKS = ("PyTorch", "CUDA", "ROCm", "cuDNN", "TF32 matmul", "TF32 cuDNN", "BF16")
_MOST_RANKS_NAMED = 4
# How many times slower a rank must be to stand out. CPU ranks compete for the same cores, and
# a smaller matrix has a lower rate on the same device.
_GPU_MARGIN = 1.5
_NOISY_MARGIN = 3.0


def device_line(report: DeviceReport) -> str:
    line = f"{report.name} ({report.device}), bf16 {report.bf16_support}"
    if report.bf16_speedup is not None and report.conclusive:
        line += f" at {report.bf16_speedup:.2g}x the speed of fp32"
    return printable(line)


def device_markdown(report: DeviceReport) -> str:
    # A paragraph, since a table would push the findings below it off the screen.
    facts = "; ".join(f"{label} {code(text)}" for label, text in report.rows().items() if text)
    return "\n\n".join([facts, *map(code_block, report.remarks())])


def device_scalars(report: DeviceReport) -> dict[str, float]:
    values = {f"device/{name}": getattr(report, name) for name in _SCALARS}
    return {tag: float(value) for tag, value in values.items() if value is not None}


def side_by_side(here: DeviceReport, other: DeviceReport, label: str) -> str:
    """Two reports in columns, with a star on each row that differs."""
    theirs = other.rows()
    rows = [("", "", "This machine", label)]
    for name, ours in here.rows().items():
        if ours or theirs[name]:
            rows.append(
                ("" if ours == theirs[name] else "*", name, ours or "-", theirs[name] or "-")
            )
    rates = {
        "FP32": (here.fp32_tflops, other.fp32_tflops),
        "BF16": (here.bf16_tflops, other.bf16_tflops),
    }
    ratios = [f"{a / b:.3g}x its speed in {name}" for name, (a, b) in rates.items() if a and b]
    verdict = [f"Against {printable(label)}, this machine has {' and '.join(ratios)}."]
    if here.matrix_size != other.matrix_size:
        verdict.append("The matrix sizes differ: for a fair comparison, give both the same --size.")
    return "\n\n".join([aligned(rows), *(["\n".join(verdict)] if ratios else []), *here.remarks()])


def odd_ranks(reports: Sequence[DeviceReport]) -> str | None:
    """Which ranks have another device, other software or a lower speed. Reports in rank order."""
    differences = [*_odd_facts(reports), *_slow_ranks(reports)]
    return printable(f"The ranks differ: {'; '.join(differences)}.") if differences else None


def _odd_facts(reports: Sequence[DeviceReport]) -> Iterator[str]:
    rows = [report.rows() for report in reports]
    facts = {"device": [report.name for report in reports]}
    facts |= {label: [row[label] or "none" for row in rows] for label in _SAME_ON_ALL_RANKS}
    for label, values in facts.items():
        ranked = [value for value, _ in Counter(values).most_common()]
        for odd in ranked[1:]:
            ranks = [rank for rank, value in enumerate(values) if value == odd]
            yield f"{label} is {odd} on {_named(ranks)}, not {ranked[0]}"


def _slow_ranks(reports: Sequence[DeviceReport]) -> Iterator[str]:
    timed = {
        rank: (report.fp32_tflops, report.bf16_tflops or report.fp32_tflops)
        for rank, report in enumerate(reports)
        if report.conclusive and report.fp32_tflops
    }
    if not timed:
        return
    usual = [median_high(rates) for rates in zip(*timed.values(), strict=True)]
    usual_size = median_high(reports[rank].matrix_size or 0 for rank in timed)
    slow = {}
    for rank, rates in timed.items():
        noisy = reports[rank].device_type == "cpu" or reports[rank].matrix_size != usual_size
        # A slow device is slow in both precisions; a disturbed timing seldom is.
        share = max(rate / typical for rate, typical in zip(rates, usual, strict=True))
        if share < 1 / (_NOISY_MARGIN if noisy else _GPU_MARGIN):
            slow[rank] = share
    for rank in sorted(slow, key=slow.__getitem__)[:_MOST_RANKS_NAMED]:
        yield f"rank {rank} multiplies matrices at {slow[rank]:.0%} of the usual speed"
    if len(slow) > _MOST_RANKS_NAMED:
        yield f"in all, {_named(list(slow))} are slow"


def _named(ranks: Sequence[int]) -> str:
    numbers = collapse(map(str, ranks))[0].strip("{}")
    return f"rank {numbers}" if len(ranks) == 1 else f"ranks {numbers}"
