"""Bad options, the wrong framework's class, and a framework that is not installed."""

import inspect
import math
import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
from accelerate import Accelerator

import ckpt_callbacks
from ckpt_callbacks import accelerate, lightning, torch, transformers
from ckpt_callbacks._live.options import OptionArguments
from tests.frameworks.runs import Lit, Net, adamw, hf_trainer, lightning_trainer, loader


def create(adapter, **options):
    model = Net()
    loop = (model, adamw(model))
    arguments = {torch: loop, accelerate: (Accelerator(cpu=True), *loop)}.get(adapter, ())
    return adapter.ParamUpdateMonitor(*arguments, **{"device_check": False} | options)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("every_n_steps", 0, ValueError),
        ("every_n_steps", 2.5, TypeError),
        ("every_n_steps", True, TypeError),
        ("patience_steps", "20", TypeError),
        ("fail_on", "warn", ValueError),
        ("fail_on", None, ValueError),
        ("threshold", -1e-3, ValueError),
        ("threshold", math.nan, ValueError),
        ("source", "disk", ValueError),
        ("memory_budget", "lots", ValueError),
        ("memory_budget", -1, ValueError),
        ("expect_update", 3, TypeError),
        ("expect_frozen", [None], TypeError),
        ("ignore", "", ValueError),
        ("categories", "no-such-preset", ValueError),
        ("severity", {"no-gradients": "off"}, ValueError),
        ("severity", {"no-gradient": "fatal"}, ValueError),
        ("log_dir", 3, TypeError),
        ("log_dir", "", ValueError),
        ("checkpoint_dir", "a-file", ValueError),
        ("device_check", "no", TypeError),
        ("every_n_step", 5, TypeError),
    ],
)
def test_a_bad_option_fails_in_the_constructor_by_name(option, value, error):
    Path("a-file").touch()

    for adapter in (lightning, transformers, torch, accelerate):
        with pytest.raises(error, match=option):
            create(adapter, **{option: value})
    assert not Path("runs").exists()


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean patience_steps"):
        create(lightning, patience=5)


@pytest.mark.parametrize(
    ("given", "size"),
    [("1GiB", 2**30), ("2 GB", 2e9), ("0.5mib", 2**19), ("64", 64), (0, 0), (None, math.inf)],
)
def test_memory_budgets(given, size):
    assert create(lightning, memory_budget=given)._options.memory_budget == size


def test_every_adapter_has_the_same_keyword_options():
    parameters = inspect.signature(ckpt_callbacks.ParamUpdateMonitor).parameters

    assert list(parameters) == list(OptionArguments.__annotations__)
    assert {parameter.kind for parameter in parameters.values()} == {inspect.Parameter.KEYWORD_ONLY}


def names_import(module):
    return pytest.raises(TypeError, match=re.escape(f"ckpt_callbacks.{module}"))


@pytest.mark.parametrize("adapter", [transformers, torch, accelerate])
@pytest.mark.parametrize("bare", [False, True], ids=["list", "bare"])
def test_the_wrong_class_in_lightning(adapter, bare):
    if not bare and L.__version__.startswith("2.5."):
        pytest.skip("Lightning 2.5 may refuse it first, without calling anything on it")
    monitor = create(adapter)

    with names_import("lightning"):
        trainer = L.Trainer(callbacks=monitor, max_steps=1) if bare else lightning_trainer(monitor)
        trainer.fit(Lit(), loader())


@pytest.mark.parametrize("adapter", [lightning, torch, accelerate])
def test_the_wrong_class_in_the_transformers_trainer(adapter):
    monitor = create(adapter)
    with names_import("transformers"):
        hf_trainer(Net(), monitor)

    trainer = hf_trainer(Net())
    trainer.add_callback(monitor)
    with names_import("transformers"):
        trainer.train()


def test_the_lightning_class_in_fabric():
    fabric = L.Fabric(accelerator="cpu", callbacks=[create(lightning)])

    with names_import("torch"):
        fabric.setup(Net())


@pytest.mark.parametrize("adapter", [ckpt_callbacks, transformers])
def test_a_callback_called_like_a_loops_monitor(adapter):
    model = Net()

    with names_import("torch"):
        adapter.ParamUpdateMonitor(model, adamw(model))
    with names_import("accelerate"):
        adapter.ParamUpdateMonitor(model=model, optimizer=adamw(model))


def test_a_loops_monitor_with_the_wrong_arguments():
    model = Net()
    optimizer = adamw(model)

    for adapter in (torch, accelerate):
        with names_import("lightning"):
            adapter.ParamUpdateMonitor()
    with names_import("torch"):
        accelerate.ParamUpdateMonitor(model, optimizer)
    with names_import("accelerate"):
        torch.ParamUpdateMonitor(Accelerator(cpu=True), model, optimizer)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module.*AdamW"):
        torch.ParamUpdateMonitor(optimizer, model)
    with pytest.raises(TypeError, match="optimizer must be a torch optimizer"):
        torch.ParamUpdateMonitor(model, model.parameters())


def test_checkpoints_as_the_source_need_saves():
    with pytest.raises(ValueError, match="checkpoint_dir"):
        create(torch, source="checkpoints")
    with pytest.raises(ValueError, match="saves no checkpoints"):
        lightning_trainer(create(lightning, source="checkpoints")).fit(Lit(), loader())
    with pytest.raises(ValueError, match="saves no checkpoints"):
        hf_trainer(Net(), create(transformers, source="checkpoints")).train()


WITHOUT_FRAMEWORKS = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        hidden = name in ("lightning", "pytorch_lightning", "accelerate", "transformers")
        return None if hidden else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
from ckpt_callbacks.torch import ParamUpdateMonitor
for module in ("", ".lightning", ".accelerate", ".transformers"):
    try:
        exec(f"from ckpt_callbacks{module} import ParamUpdateMonitor")
    except ImportError as error:
        print(error)
"""


def test_a_missing_extra_is_named():
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS]

    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    extras = re.findall(r'pip install "ckpt-callbacks\[(\w+)\]"', printed)
    assert extras == ["lightning", "lightning", "accelerate", "transformers"]
