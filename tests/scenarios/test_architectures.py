"""Real architectures, built small from their configs, with default options."""

import copy

import diffusers
import lightning as L
import peft
import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn

from ckpt_callbacks import ParamUpdateMonitor, ParamUpdateWarning
from tests.scenarios.runners import run
from tests.scenarios.scenario import Scenario

TINY = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VOCABULARY = 64


def tokens():
    return torch.randint(3, VOCABULARY, (4, 8))


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **TINY, **settings))


def lora(model=None, **settings):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], **settings})
    return peft.get_peft_model(model or llama(), config)


def language_loss(model):
    ids = tokens()
    return model(input_ids=ids, labels=ids).loss


def image_loss(model):
    return model(pixel_values=torch.randn(4, 3, 16, 16), labels=torch.randint(2, (4,))).loss


def denoising_loss(model, **conditions):
    noise = torch.randn(2, 4, 8, 8)
    return (
        (model(noise, timestep=torch.randint(1000, (2,)), **conditions).sample - noise)
        .square()
        .mean()
    )


def whisper():
    sides = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    ids = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
    )
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=8,
        max_target_positions=8,
        **sides,
        **ids,
    )
    return hf.WhisperForConditionalGeneration(config)


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )


def dit():
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=4,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=10,
    )


TRANSFORMER = {"attention", "mlp", "norm", "embedding"}
ADAPTERS = {"lora_a", "lora_b"}
# Name -> the model, its loss, and the categories that must be seen to learn.
ARCHITECTURES = {
    "llama": (llama, language_loss, TRANSFORMER | {"head"}),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **TINY)
        ),
        language_loss,
        {"moe", "attention", "norm", "embedding", "head"},
    ),
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=VOCABULARY, **TINY)),
        lambda model: model(input_ids=tokens(), labels=torch.randint(2, (4,))).loss,
        TRANSFORMER | {"head"},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=VOCABULARY,
                d_model=16,
                d_kv=8,
                d_ff=32,
                num_layers=2,
                num_heads=2,
                decoder_start_token_id=0,
            )
        ),
        language_loss,
        TRANSFORMER,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **TINY)),
        image_loss,
        TRANSFORMER | {"head"},
    ),
    "whisper": (
        whisper,
        lambda model: model(input_features=torch.randn(4, 8, 16), labels=tokens()).loss,
        TRANSFORMER | {"conv"},
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        image_loss,
        {"conv", "norm", "head"},
    ),
    "unet": (
        unet,
        lambda model: denoising_loss(model, encoder_hidden_states=torch.randn(2, 3, 8)),
        TRANSFORMER | {"conv"},
    ),
    "dit": (
        dit,
        lambda model: denoising_loss(model, class_labels=torch.randint(10, (2,))),
        TRANSFORMER,
    ),
    "lora": (lora, language_loss, ADAPTERS),
    "dora": (lambda: lora(use_dora=True), language_loss, ADAPTERS),
    "lora-with-a-saved-head": (
        lambda: lora(modules_to_save=["lm_head"]),
        language_loss,
        ADAPTERS | {"head"},
    ),
    "prompt-tuning": (
        lambda: peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
        language_loss,
        {"embedding"},
    ),
}


class Real(Scenario):
    steps, lr = 25, 1e-4
    make, loss_of = staticmethod(llama), staticmethod(language_loss)

    def build(self):
        del self.encoder, self.head
        self.model = self.make().train()

    def loss(self):
        return self.loss_of(self.model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_healthy_architecture_is_quiet_and_well_categorised(name):
    make, loss_of, learning = ARCHITECTURES[name]
    outcome = run(
        type(name, (Real,), {"make": staticmethod(make), "loss_of": staticmethod(loss_of)})
    )
    assert outcome.findings == []
    categories = outcome.report.categories
    assert {name for name, group in categories.items() if group.learning_fraction > 0.8} >= learning
    assert "other" not in categories


class UnusedPooler(Real):
    make = staticmethod(lambda: hf.BertModel(hf.BertConfig(vocab_size=VOCABULARY, **TINY)))

    def loss(self):
        return self.model(tokens()).last_hidden_state[..., 0].square().mean()


def test_berts_unused_pooler_is_a_warning():
    outcome = run(UnusedPooler)
    [finding] = outcome.findings
    assert (finding.rule, finding.severity, outcome.raised) == ("no-gradient", "warning", [])
    assert finding.names == ["model.pooler.dense.weight", "model.pooler.dense.bias"]


class OptimizerBeforePeft(Real):
    def optimizers(self):
        early = super().optimizers()
        self.model = lora(self.model)
        return early if self.bug else super().optimizers()


class EmbeddingsResizedLate(Real):
    def optimizers(self):
        early = super().optimizers()
        self.model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
        return early if self.bug else super().optimizers()


class AdapterReloadedFrozen(Real):
    def make(self):
        lora().save_pretrained("adapter")
        model = peft.PeftModel.from_pretrained(llama(), "adapter", is_trainable=not self.bug)
        model.enable_input_require_grads()
        return model


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.attention(x, x, x)[0])


class LoraOnOutProj(Real):
    def make(self):
        return lora(Attending(), target_modules=["out_proj" if self.bug else "attention", "last"])

    def loss(self):
        return self.model(torch.randn(5, 2, 8)).square().mean()


class AllLabelsMasked(Real):
    make, lr = staticmethod(lora), 1e-2

    def loss(self):
        ids = tokens()
        return self.model(
            input_ids=ids, labels=torch.full_like(ids, -100) if self.bug else ids
        ).loss


class Bf16FineTune(Real):
    lr = 1e-5

    def make(self):
        return llama().to(torch.bfloat16 if self.bug else torch.float32)


SILENT_FAILURES = [
    (
        OptimizerBeforePeft,
        "not-in-optimizer",
        "error",
        "layers.{0-1}.self_attn.{q,v}_proj.lora_{A,B}",
    ),
    (EmbeddingsResizedLate, "stale-optimizer", "error", "  model.lm_head.weight\n"),
    (AdapterReloadedFrozen, "nothing-trainable", "error", "is_trainable=True"),
    (LoraOnOutProj, "no-gradient", "warning", "reads out_proj.weight and never calls out_proj"),
    (AllLabelsMasked, "zero-gradient", "warning", "masked (-100)"),
    (Bf16FineTune, "precision-loss", "warning", "% of these values stood still"),
]


@pytest.mark.parametrize(("scenario", "rule", "severity", "says"), SILENT_FAILURES)
def test_silent_failure_is_reported_with_its_cause(scenario, rule, severity, says):
    [finding] = run(scenario, bug=True).findings
    assert (finding.rule, finding.severity) == (rule, severity)
    assert says in f"{finding.message}\n{finding.fix}"
    assert run(scenario).findings == []


def test_weight_decay_alone_counts_as_updating_but_not_as_learning():
    lora_a = run(AllLabelsMasked, bug=True).report.categories["lora_a"]
    assert (lora_a.update_rate, lora_a.learning_fraction) == (1, 0)
    assert lora_a.cosine == pytest.approx(-1, abs=1e-3)


def test_precision_loss_gives_the_true_share_and_a_rate_that_works():
    class Measured(Bf16FineTune):
        steps = 20

        def optimizers(self):
            Measured.pair = copy.deepcopy(self.state_dict()), self.state_dict()
            return super().optimizers()

    [finding] = run(Measured, bug=True).findings
    before, after = Measured.pair
    still = torch.cat([(before[name] == after[name]).flatten() for name in finding.names])
    assert f"{still.double().mean():.0%} of these values" in finding.message

    Measured.lr = float(finding.message.split()[-1].rstrip("."))
    assert run(Measured, bug=True).report.categories["attention"].value_update_rate > 0.5


class WithBackbone(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.head = nn.Linear(8, 1)

    def training_step(self, batch):
        return (self.head(self.backbone(batch)) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters())


def test_backbone_finetuning_that_leaves_batchnorm_out():
    monitor = ParamUpdateMonitor(device_check=False, every_n_steps=10)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=[BackboneFinetuning(2, train_bn=False), monitor],
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    with pytest.warns(ParamUpdateWarning, match="train_bn=False"):
        trainer.fit(WithBackbone(), torch.utils.data.DataLoader(torch.randn(80, 4), 4))
    [finding] = monitor.findings
    assert (finding.rule, finding.severity) == ("not-in-optimizer", "warning")
    assert finding.names == ["backbone.1.weight", "backbone.1.bias"]
