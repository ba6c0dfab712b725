"""One of the two processes that write a distributed checkpoint."""

import os
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@contextmanager
def mesh_of_two(rank, store_path):
    """The process ends with the block: destroying a gloo group has been seen to hang."""
    store = dist.FileStore(store_path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    yield init_device_mesh("cpu", (2,))
    store.set(f"done/{rank}", "")
    store.wait([f"done/{1 - rank}"])
    os._exit(0)
