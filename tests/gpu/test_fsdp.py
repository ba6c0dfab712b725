"""FSDP on one NCCL rank, or on one of gloo without a GPU."""

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.fsdp2 import skip_without_fsdp2
from tests.gpu.models import Net, train
from tests.gpu.test_training import outcome

pytestmark = pytest.mark.filterwarnings("ignore:FSDP is switching")


@pytest.fixture(autouse=True)
def _one_rank(device):
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def sharded(model, version, device, offload):
    if version == 1:
        settings = {"cpu_offload": fsdp.CPUOffload(offload), "use_orig_params": True}
        return fsdp.FullyShardedDataParallel(model, device_id=device, **settings)
    skip_without_fsdp2(device)
    policy = fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
    fsdp.fully_shard(model, mesh=init_device_mesh(device.type, (1,)), offload_policy=policy)
    return model


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("version", [1, 2])
def test_a_run(device, version, offload, bug):
    model = sharded(net := Net(bug), version, device, offload)
    optimizer = net.optimizer()
    with outcome(bug), ParamUpdateMonitor(model, optimizer) as monitor:
        train(model, optimizer, monitor, 25, device)
    assert monitor.report.summary.changed == (5 if bug else 7)
    assert monitor.device_report.device == str(device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real offload is tested")
@pytest.mark.parametrize("version", [1, 2])
def test_shards_on_the_cpu_do_not_hide_the_device_that_computes(device, version, monkeypatch):
    model, index = sharded(Net(), version, device, False), ModelIndex()
    if version == 1:
        model.compute_device = torch.device("cuda")
    else:
        monkeypatch.setattr(type(model.head.weight.device_mesh), "device_type", "cuda", False)
    index.add({"": model})
    index.refresh()
    assert index.main_device() == torch.device("cuda")
