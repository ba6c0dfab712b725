"""Whole runs on the device: precision, compilation, graphs and each framework."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.gpu.models import Net, tokens, train


@pytest.mark.parametrize("budget", ["1GiB", 0])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_ends_bit_identical(device, dtype, fused, budget):
    def run(monitored):
        model = Net().to(device)
        optimizer = model.optimizer(fused=fused)
        # The first scale overflows, so some steps are skipped.
        scaler = torch.amp.GradScaler(device.type, 2.0**24, enabled=dtype == torch.float16)
        options = {"memory_budget": budget, "every_n_steps": 7, "trace_gradients": fused}
        with ParamUpdateMonitor(model, optimizer, **options) if monitored else nullcontext() as m:
            for _ in range(30):
                with torch.autocast(device.type, dtype):
                    loss = model(tokens(device))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                monitored and m.step()
        if monitored:
            assert (m.report.step, m.report.summary.update_rate) == (30, 1)
            assert m.device_report.device == str(device)
        assert scaler.get_scale() < 2.0**24
        return model.state_dict(), optimizer.state_dict()["state"], torch.rand(4, device=device)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def outcome(bug):
    return pytest.raises(ParamUpdateError, match="not-in-optimizer") if bug else nullcontext()


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize(
    "mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.cuda)]
)
def test_compile(device, mode, bug):
    torch._dynamo.reset()
    model = Net(bug).to(device)
    # Inductor would spend a minute on C++ for a CPU.
    settings = {"mode": mode} if device.type == "cuda" else {"backend": "aot_eager"}
    compiled, optimizer = torch.compile(model, fullgraph=True, **settings), model.optimizer()
    with outcome(bug), ParamUpdateMonitor(compiled, optimizer) as monitor:
        train(compiled, optimizer, monitor, 55, device)
    assert monitor.report.summary.changed == (5 if bug else 7)


@pytest.mark.cuda
@pytest.mark.parametrize("monitor_first", [True, False])
def test_a_whole_step_in_a_cuda_graph(monitor_first):
    model, batch, side = Net().cuda(), tokens("cuda"), torch.cuda.Stream()
    optimizer = model.optimizer(capturable=True)
    monitor = ParamUpdateMonitor(model, optimizer) if monitor_first else None
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, optimizer, monitor, 3, "cuda")
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(batch).backward()
        optimizer.step()
        monitor_first and monitor.step()
    with monitor or ParamUpdateMonitor(model, optimizer) as monitor:
        for _ in range(60):
            graph.replay()
            monitor.step()
    assert monitor.report.step == 60 + 3 * monitor_first
    assert monitor.report.summary.update_rate == 1


@pytest.mark.parametrize("bug", [False, True])
def test_lightning(device, bug):
    import lightning

    from ckpt_callbacks.lightning import ParamUpdateMonitor

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(bug)

        def training_step(self, batch, batch_idx):
            return self.net(batch)

        def configure_optimizers(self):
            return self.net.optimizer()

    monitor = ParamUpdateMonitor()
    trainer = lightning.Trainer(
        accelerator=device.type, devices=1, precision="bf16-mixed", max_epochs=1, callbacks=monitor
    )
    with outcome(bug):
        trainer.fit(Module(), DataLoader([tokens() for _ in range(25)], batch_size=None))
    assert (monitor.report.step, monitor.device_report.device) == (3 if bug else 25, str(device))


@pytest.mark.parametrize("bug", [False, True])
def test_accelerate(device, bug):
    from accelerate import Accelerator

    from ckpt_callbacks.accelerate import ParamUpdateMonitor

    accelerator, net = Accelerator(mixed_precision="bf16"), Net(bug)
    model, optimizer = accelerator.prepare(net, net.optimizer())
    with outcome(bug), ParamUpdateMonitor(accelerator, model, optimizer) as monitor:
        train(model, optimizer, monitor, 25, accelerator.device)
    assert (monitor.report.step, monitor.device_report.device) == (3 if bug else 25, str(device))


@pytest.mark.parametrize("bug", [False, True])
def test_transformers(device, bug):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    from ckpt_callbacks.transformers import ParamUpdateMonitor

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes)).to(device)
    optimizer = torch.optim.AdamW((model.model if bug else model).parameters())
    arguments = TrainingArguments(
        "out", max_steps=25, bf16=True, use_cpu=device.type == "cpu", report_to=[], save_steps=10
    )
    rows, monitor = [{"input_ids": row, "labels": row} for row in tokens()], ParamUpdateMonitor()
    trainer = Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=[monitor]
    )
    with outcome(bug):
        trainer.train()
    assert (monitor.report.step, monitor.device_report.device) == (3 if bug else 25, str(device))
