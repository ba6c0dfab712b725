"""What the name of a key, file or folder says about its content."""

import re
from functools import lru_cache

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# The likeliest home of the weights being trained comes first.
MAIN_NAMES = (
    *("state_dict", "adapter_model", "pytorch_lora_weights"),
    *("model", "model_state_dict", "model_state", "module"),
    *("pytorch_model", "diffusion_pytorch_model", "unet", "transformer"),
    *("net", "network", "weights", "params", "generator", "student", "policy", "actor"),
)
_MODEL_WORDS = {"model", "net", "generator", "gen", "g", "encoder", "decoder", "student", "actor"}
_SECONDARY_WORDS = {
    *("ema", "swa", "avg", "average", "averaged", "shadow", "teacher", "target", "ref"),
    *("reference", "discriminator", "disc", "d", "critic", "vae", "safety"),
}
_TRAINING_STATE = re.compile(
    r"\b(optim|optims|optimi[sz]ers?|opt|schedulers?|scaler|rng|random states?|sampler"
    r"|dataloader|dl state|training args|hyper parameters|hparams|loops|callbacks"
    r"|custom checkpoint|frozen param fragments)\b"
)


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


@lru_cache(maxsize=1024)  # Asked again for every container further in.
def is_training_state(name: str) -> bool:
    """Optimizers, schedulers, random states and settings."""
    return _TRAINING_STATE.search(" ".join(words(name))) is not None


def is_secondary(name: str) -> bool:
    """A model that usually accompanies the one being trained."""
    return not _SECONDARY_WORDS.isdisjoint(words(name))


def names_a_model(name: str) -> bool:
    return name in MAIN_NAMES or is_secondary(name) or not _MODEL_WORDS.isdisjoint(words(name))


def preference(key: str) -> tuple[bool, list[int]]:
    """Sorts the keys of several models so that the best default comes first."""
    ranks = [
        MAIN_NAMES.index(part) if part in MAIN_NAMES else len(MAIN_NAMES)
        for part in key.lower().split(".")
    ]
    return is_secondary(key), ranks
