"""Where FSDP2 can be tested."""

import pytest
import torch


def skip_without_fsdp2(device):
    if torch.device(device).type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
