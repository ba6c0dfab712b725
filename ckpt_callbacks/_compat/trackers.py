"""Text for W&B and MLflow, which no framework's logger passes on."""

import sys
from typing import Any

from ckpt_callbacks._compat.instances import is_a


def tracker_name(logger: Any) -> str:
    """Accelerate's trackers go by a name. That of a Lightning logger is the experiment's."""
    return str(logger.name) if is_a(logger, "GeneralTracker") else type(logger).__name__


def takes_text(logger: object) -> bool:
    return _is_wandb(logger) or is_a(logger, "MLFlowLogger", "MLflowTracker", "MLflowCallback")


def write_text(logger: Any, nickname: str, text: str) -> None:
    """Replaces the text before. It never starts a run, as these libraries would gladly do."""
    key = f"param_updates_{nickname}" if nickname else "param_updates"
    if is_a(logger, "MLFlowLogger"):
        logger.experiment.log_text(logger.run_id, text, f"{key}.txt")
    elif _is_wandb(logger):
        # The summary, since a row of its own would shift the user's steps.
        if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            (logger.experiment if is_a(logger, "WandbLogger") else run).summary[key] = text
    elif (mlflow := sys.modules.get("mlflow")) and mlflow.active_run():
        mlflow.log_text(text, f"{key}.txt")


def _is_wandb(logger: object) -> bool:
    return is_a(logger, "WandbLogger", "WandBTracker", "WandbCallback")
