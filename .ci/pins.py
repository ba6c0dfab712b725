"""Rewrite constraints.txt from the environment that runs this script."""

import itertools
from importlib.metadata import distributions
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

OLDEST_MINOR = 10
UNPINNED = ("ckpt-callbacks", "triton")  # each build of torch chooses its own Triton
HEADER = """\
# The versions that the tests run on. Written by `make pins`.
# Where a release needs a newer Python than yours, its marker leaves the choice to pip.
"""


def pin(distribution):
    # A local suffix such as "+cpu" names one build, which other machines cannot install.
    line = f"{canonicalize_name(distribution.name)}=={Version(distribution.version).public}"
    pythons = SpecifierSet(distribution.metadata.get("Requires-Python", ""))
    minor = next(m for m in itertools.count(OLDEST_MINOR) if f"3.{m}.99" in pythons)
    return line if minor == OLDEST_MINOR else f'{line}; python_version >= "3.{minor}"'


if __name__ == "__main__":
    pins = {pin(d) for d in distributions() if canonicalize_name(d.name) not in UNPINNED}
    lines = sorted(pins, key=lambda line: line.partition("==")[0])
    Path(__file__).parents[1].joinpath("constraints.txt").write_text(
        HEADER + "\n".join(lines) + "\n", encoding="utf-8"
    )
