"""Fuzz the checkpoint readers, guided by coverage: python -m tests.fuzz [libFuzzer's arguments]

An input's first byte chooses a target. Inputs are kept in build/fuzz, and so is each one that
raises the wrong exception, gives an unprintable message, reads otherwise than the format's own
library, or takes too much time or memory. Name such a file to run it again.
"""

import hashlib
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris
import torch

with atheris.instrument_imports(include=["ckpt_callbacks"], enable_loader_override=False):
    import ckpt_callbacks._checkpoints  # noqa: F401

from tests.fuzz import mutations, targets

FOLDER = Path("build/fuzz")
# Instrumented code is several times slower.
LIMITS = "-max_total_time=3600 -timeout=20 -report_slow_units=3 -rss_limit_mb=1500 -max_len=16384"


def mutate(data, most, seed):
    rng = random.Random(seed)
    if rng.random() < 0.6:
        return (data[:1] + mutations.mutated(data[1:], rng))[:most]
    return data[:1] + atheris.Mutate(data[1:] or b"\0", most - 1)


def main(scratch):
    every = list(targets.build(scratch).values())
    (corpus := FOLDER / "corpus").mkdir(parents=True, exist_ok=True)
    for number, target in enumerate(every):
        (corpus / f"seed-{number}").write_bytes(bytes([number]) + target.original)
    seen = set()

    def run(data):
        try:
            every[data[0] % len(every) if data else 0].read(data[1:])
        except Exception as error:  # The run goes on, and keeps one input for each place.
            if (place := str(traceback.extract_tb(error.__traceback__)[-1])) not in seen:
                seen.add(place)
                found = FOLDER / f"found-{hashlib.sha256(data).hexdigest()[:12]}"
                found.write_bytes(data)
                print(f"FOUND {found}\n{traceback.format_exc()}", flush=True)

    inputs = [] if any(Path(each).is_file() for each in sys.argv[1:]) else [str(corpus)]
    options = [*LIMITS.split(), f"-artifact_prefix={FOLDER}/", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:], *inputs], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
