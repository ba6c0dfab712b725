"""The save check under Accelerate and the transformers Trainer."""

import copy
from pathlib import Path

import peft
import pytest
from accelerate import Accelerator
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    MixtralConfig,
    MixtralForCausalLM,
    TrainerCallback,
)

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks import accelerate as for_accelerate
from ckpt_callbacks import transformers as for_transformers
from tests.frameworks.runs import Net, adamw, hf_trainer, loader, rules
from tests.frameworks.saves import (
    OPTIONS,
    STALE,
    Saves,
    Saving,
    lora,
    prefixed,
    save_empty_adapter,
    verdicts,
)


def accelerated(model, during=lambda accelerator: None, **settings):
    accelerator = Accelerator(cpu=True, **settings)
    model, optimizer = accelerator.prepare(model, adamw(model))
    with for_accelerate.ParamUpdateMonitor(accelerator, model, optimizer, **OPTIONS) as monitor:
        for step, batch in enumerate(loader(6), 1):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
            if step == 4:
                during(accelerator)
    return monitor, accelerator


@pytest.mark.parametrize("subfolder", ["", "unet"])
@pytest.mark.parametrize("save", [peft.PeftModel.save_pretrained, save_empty_adapter])
def test_accelerate_with_save_pretrained_in_a_hook(subfolder, save):
    def hook(models, weights, folder):
        weights.clear()
        save(models[0], str(Path(folder, subfolder)))

    def save_state(accelerator):
        accelerator.register_save_state_pre_hook(hook)
        accelerator.save_state("checkpoint-4")

    if save is save_empty_adapter:
        with pytest.raises(ParamUpdateError, match="checkpoint-incomplete"):
            accelerated(lora(), save_state)
    else:
        assert accelerated(lora(), save_state)[0].findings == []


@pytest.mark.parametrize("stale", [False, True], ids=["healthy", "stale"])
@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("settings", [{"max_shard_size": 600}, {"safe_serialization": False}])
def test_accelerate_save_model(stale, when, settings, warned):
    model = Net()
    saved = copy.deepcopy(model) if stale else model

    def save(accelerator):
        accelerator.save_model(saved, save_directory="exported", **settings)

    monitor, accelerator = accelerated(model, *[save] * (when == "during"))
    if when == "after":
        save(accelerator)

    assert verdicts(monitor) == [STALE] * stale


def test_accelerate_sees_save_pretrained_under_its_project_dir():
    def run(save, project_dir):
        model = lora()
        return accelerated(model, lambda _: save(model, "project/a"), project_dir=project_dir)[0]

    assert run(peft.PeftModel.save_pretrained, "project").findings == []
    assert run(save_empty_adapter, ".").findings == []  # too wide to be watched
    with pytest.raises(ParamUpdateError, match="step 4: checkpoint-incomplete"):
        run(lambda model, folder: save_empty_adapter(model, f"{folder}2"), Path("project"))


def test_accelerate_save_state_after_close():
    monitor, accelerator = accelerated(Saving(Saves.nothing))
    assert monitor.findings == []

    with pytest.raises(ParamUpdateError, match="checkpoint-incomplete"):
        accelerator.save_state("final")


def test_the_40_byte_adapter_in_the_transformers_trainer():
    model, monitor = lora(), for_transformers.ParamUpdateMonitor(**OPTIONS)
    trainer = hf_trainer(model, monitor, save_strategy="steps", save_steps=2)
    trainer.save_model = lambda folder, **_: trainer._save(folder, state_dict=prefixed(model))

    with pytest.raises(ParamUpdateError, match=r"(?s)checkpoint-incomplete.*checkpoint-2"):
        trainer.train()


def test_the_transformers_trainers_save_model_after_the_run():
    model, monitor = Saving(Saves.prefixed), for_transformers.ParamUpdateMonitor(**OPTIONS)
    trainer = hf_trainer(model, monitor, save_strategy="steps", save_steps=2)
    trainer.train()

    trainer.save_model()
    assert monitor.findings == []
    model.rewrite = Saves.untrained
    with pytest.warns(ParamUpdateWarning, match="checkpoint-stale"):
        trainer.save_model()
    model.rewrite = Saves.hollow
    with pytest.raises(ParamUpdateError, match="final"):
        trainer.save_model(output_dir="final")


def test_a_callbacks_own_save_in_the_trainers_output_dir():
    class SavesAdapter(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 4:
                save_empty_adapter(model, Path(args.output_dir, "adapter"))

    trainer = hf_trainer(lora(), for_transformers.ParamUpdateMonitor(**OPTIONS), SavesAdapter())

    with pytest.raises(ParamUpdateError, match="step 4: checkpoint-incomplete"):
        trainer.train()


def tied():
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    return GPT2LMHeadModel(config)


def experts():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads))


def prefix_tuned():
    settings = {"num_virtual_tokens": 2, "prefix_projection": True, "encoder_hidden_size": 8}
    return peft.get_peft_model(tied(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize("build", [tied, experts, prefix_tuned])
def test_save_pretrained_may_tie_split_and_compute_what_it_writes(build):
    monitor = for_transformers.ParamUpdateMonitor(**OPTIONS)
    trainer = hf_trainer(build(), monitor, save_strategy="steps", save_steps=3)
    trainer.train_dataset = [{"input_ids": [1, 2, 3, i], "labels": [1, 2, 3, i]} for i in range(16)]

    trainer.train()
    trainer.save_model("final")

    assert (monitor.report.step, rules(monitor)) == (6, [])
