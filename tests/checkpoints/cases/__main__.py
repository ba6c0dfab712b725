"""Write every case and cases.json into a folder: python -m tests.checkpoints.cases FOLDER"""

import json
import os
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from tests.checkpoints.cases import files, frameworks, refusals, runs
from tests.checkpoints.cases.catalog import Catalog

BUILDERS = (
    files.plain_files,
    files.nested_files,
    files.dtypes_and_shapes,
    frameworks.lightning_files,
    frameworks.pretrained_dirs,
    frameworks.accelerate_dirs,
    frameworks.trainer_dirs,
    frameworks.distributed_dirs,
    refusals.bad_inputs,
)

if __name__ == "__main__":
    os.chdir(sys.argv[1])  # Some savers record the path they are given, so give them relative ones.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME=loopback)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # No thread pool, so forking is safe.

    catalog = Catalog()
    for build in BUILDERS:
        build(catalog)
    runs.write_runs(frameworks.START_METHOD)
    Path("cases.json").write_text(json.dumps(asdict(catalog)))
