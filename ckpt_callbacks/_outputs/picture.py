"""A verdict as a picture. TensorBoard's landing tab shows charts and images, and no text."""

import textwrap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_COLOURS = {"error": "#c4162f", "warning": "#9a5b00", "inconclusive": "#586372", "ok": "#0c7650"}
# Twice the size of a card, for sharp letters.
_WIDTH, _HEIGHT, _BAND, _MARGIN = 640, 440, 84, 24
_LINE, _COLUMNS = 38, 44


def verdict_picture(level: str, title: str, lines: Sequence[str]) -> NDArray[np.uint8]:
    """An array of height x width x RGB."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "#f5f6f8")
    draw, body = ImageDraw.Draw(image), ImageFont.load_default(27)
    draw.rectangle((0, 0, _WIDTH, _BAND), _COLOURS[level])
    draw.text((_MARGIN, 18), title, "white", ImageFont.load_default(40))
    wrapped = [part for line in lines for part in textwrap.wrap(line, _COLUMNS)]
    room = (_HEIGHT - _BAND - _MARGIN) // _LINE - 1
    for row, line in enumerate(wrapped if len(wrapped) <= room else [*wrapped[: room - 1], "..."]):
        draw.text((_MARGIN, _BAND + 18 + row * _LINE), line, "#18202b", body)
    draw.text((_MARGIN, _HEIGHT - 48), 'More in the tab "Parameter updates"', "#586372", body)
    return np.asarray(image)
