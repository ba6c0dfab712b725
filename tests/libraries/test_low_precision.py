"""Real float8 training from torchao, and real 4-bit layers from bitsandbytes."""

import pytest
import torch
from torch import nn

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.live.loops import train

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("error::ckpt_callbacks.ParamUpdateWarning"),
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 64))


def watched(model, weights, optimizer=torch.optim.AdamW, **options):
    optimizer = optimizer(weights, lr=1e-2)
    with ParamUpdateMonitor(model, optimizer, device_check=False, **options) as monitor:
        train(model, optimizer, monitor, 5, lambda m: m(torch.randn(16, 64)).square().mean())
    return monitor


def test_float8_weights_are_watched():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    model = convert_to_float8_training(network(), config=config)
    before = model[0].weight._tensor.double()
    figures = watched(model, model.parameters()).report.tensors["0.weight"]
    assert figures.max_delta == pytest.approx((model[0].weight._tensor - before).abs().max().item())
    with pytest.raises(ParamUpdateError, match=r"(?s)not-in-optimizer.*0\.weight"):
        watched(model, model[1:].parameters())


def test_int8_weights_that_train_are_said_to_be_unwatched():
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := network(), int8_weight_only_quantized_training())
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.warns(ParamUpdateWarning, match="(?s)not-watched.*subclass"),
    ):
        [finding] = watched(model, model.parameters(), _AdamW).findings
    assert finding.names == ["0.weight", "2.weight"]


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_4_bit_weights_count_at_their_true_size(storage):
    from bitsandbytes.nn import Linear4bit

    model = network()
    model[0] = Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
    assert model[0].weight.numel() < 4096
    monitor = watched(model, model[1:].parameters(), expect_frozen="0.weight")
    trainable = sum(weight.numel() for weight in model[1:].parameters())
    assert monitor.report.summary.trainable_fraction == trainable / (trainable + 4096)
