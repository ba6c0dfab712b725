"""Real architectures, built small from their configs."""

import diffusers
import peft
import torch
import transformers as hf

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
