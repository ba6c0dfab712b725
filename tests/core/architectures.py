"""Real architectures, built small from their configs."""

import diffusers
import peft
import transformers as hf
from torch import nn

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "vocab_size": 32}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 32}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def lora(**options):
    targets = ["q_proj", "gate_proj", "embed_tokens"]
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=targets, **options))


def whisper():
    sides = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
    }
    config = hf.WhisperConfig(d_model=16, decoder_start_token_id=1, **TOKENS, **sides)
    return hf.WhisperForConditionalGeneration(config)


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )


BUILDERS = {
    "llama": llama,
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=2, **DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **TOKENS)),
    "bert": lambda: hf.BertForPreTraining(hf.BertConfig(vocab_size=32, **SIZES)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, **SIZES)),
    "whisper": whisper,
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    ),
    "unet": unet,
    "dit": lambda: diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=4
    ),
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "sequential": lambda: nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Linear(2, 2), nn.LayerNorm(2)
    ),
    "transformer": lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True),
    "lstm": lambda: nn.LSTM(2, 2, bidirectional=True),
}
