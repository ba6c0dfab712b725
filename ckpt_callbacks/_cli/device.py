"""``ckpt-callbacks device``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ckpt_callbacks._cli.console import refusing_bad_input, show_json
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._outputs.device import side_by_side

_LARGEST_REPORT_BYTES = 2**20
_DEVICE = "cpu, cuda, cuda:1 or mps. By default the GPU, if any."
_SIZE = "Side of the matrices. By default 4096, or 1024 on a CPU."
_ITERATIONS = "Timed products per precision. By default up to 10."
_AGAINST = "Another machine's --json output, to show side by side."


def device(
    device: Annotated[str | None, typer.Option("--device", metavar="NAME", help=_DEVICE)] = None,
    size: Annotated[int | None, typer.Option(metavar="N", help=_SIZE)] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help=_ITERATIONS)] = None,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help=_AGAINST)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Describe the device, and time BF16 against FP32."""
    from ckpt_callbacks._device.check import check_device

    with refusing_bad_input():
        other = None if against is None else _read_report(against)
        report = check_device(device, size=size, iterations=iterations)
        # Equal sizes make the comparison fair, but a larger one might take minutes here.
        if other and size is None and 0 < (other.matrix_size or 0) < (report.matrix_size or 0):
            report = check_device(device, size=other.matrix_size, iterations=iterations)

    if as_json:
        extra = {} if other is None else {"against": other.to_dict()}
        show_json(report.to_dict() | extra)
    else:
        typer.echo(str(report) if other is None else side_by_side(report, other, str(against)))


def _read_report(path: Path) -> DeviceReport:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_LARGEST_REPORT_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        if not content.strip():
            raise ValueError("it is empty")
        if len(content) > _LARGEST_REPORT_BYTES:
            raise ValueError("it is far too large")
        # Given bytes, json finds the encoding itself: PowerShell's > writes UTF-16 or a BOM.
        return DeviceReport.from_dict(json.loads(content))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = f"it is not JSON ({error})"
    except ValueError as error:
        cause = str(error)
    raise ValueError(
        f"{path} is not a device report: {cause}. "
        "Write one with: ckpt-callbacks device --json > FILE"
    )
