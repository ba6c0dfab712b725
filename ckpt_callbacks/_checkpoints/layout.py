"""Which files and subfolders of a folder hold a model, judging by names alone where possible."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ckpt_callbacks._checkpoints import limits, naming
from ckpt_callbacks._checkpoints.files import OpenFiles
from ckpt_callbacks._checkpoints.formats import deepspeed
from ckpt_callbacks._checkpoints.formats.detect import has_known_format, read_file
from ckpt_callbacks._checkpoints.formats.distributed import is_metadata, read_distributed
from ckpt_callbacks._checkpoints.formats.rank_shards import RANK_SHARD, read_rank_shards
from ckpt_callbacks._checkpoints.formats.shards import INDEX, SHARD, read_indexed, read_unindexed
from ckpt_callbacks._checkpoints.steps import is_numbered
from ckpt_callbacks._files import RECORD_PREFIX, paths
from ckpt_callbacks._files.paths import Entry

Reader = Callable[[str, OpenFiles], Any]

_WEIGHTS_SUFFIX = re.compile(r"\.(safetensors|sft|pt|pth|ckpt|bin|pth\.tar|pt\.tar)$", re.I)
_STANDARD = re.compile(
    r"(model|consolidated|(adapter|diffusion_pytorch)_model|pytorch_lora_weights)"
    r"(\.\w+)?\.safetensors"
    r"|((adapter|pytorch|diffusion_pytorch)_model(_fsdp)?|pytorch_lora_weights)(\.\w+)?\.bin"
    r"|mp_rank_\d+_model_states\.pt"
)
_OTHER_FILE = re.compile(
    r"^events\.out\.|\.(jsonl?|ya?ml|toml|txt|md|log|[ct]sv|py|sh|ipynb|html|xml|jinja|np[yz]"
    r"|png|jpe?g|gif|webp|mp[34]|wav|flac|parquet|arrow|tfrecord|zip)$",
    re.I,
)
_TEMPORARY = re.compile(
    r"^\.?(tmp|temp)([-_.]|$)|^\.tmp|~$"
    r"|[-_.](tmp|temp|part|partial|incomplete|crdownload|lock)(\.\w+)?$"
    # rsync and the AWS client add a few random characters.
    r"|\.(safetensors|pt|pth|ckpt|bin)\.(?!step|epoch|iter)(?=\w*[a-z])\w{6,8}$",
    re.I,
)
# What a published model holds for other runtimes, and for its tokenizer.
_FOREIGN_FILE = re.compile(
    r"\.(h5|msgpack|ot|onnx(_data)?|gguf|tflite|mlmodel|pb|spm|tiktoken|pdf)$|^openvino_"
    r"|^(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model$|^(LICEN[SC]E|NOTICE)$"
)
# Beside a main model, these folders hold it again in another form.
_COPY_FOLDER = re.compile(r"onnx|openvino|coreml|tflite|sharded|.*\.(mlpackage|mlmodelc)", re.I)
_OTHER_FOLDERS = ("__pycache__", "wandb", "node_modules", "site-packages")


class Part(NamedTuple):
    """One model's worth of a folder. Without a reader, it is a subfolder."""

    key: str
    entry: Entry
    read: Reader | None


def read_single(path: str, files: OpenFiles) -> Any:
    return read_file(files.open(path))


def reader_for(name: str) -> Reader:
    """For a file that the user named."""
    if is_metadata(name):
        return read_distributed
    if name.lower().endswith(".json") and "index" in name.lower():
        return read_indexed
    return deepspeed.read_partitioned if deepspeed.is_partitioned(name) else read_single


def own_parts(entries: dict[str, Entry]) -> list[Part]:
    """The models in the folder's own files, the best default first."""
    files = {name: entry for name, entry in entries.items() if not entry.is_folder}
    for name, entry in files.items():
        if is_metadata(name) or name.endswith(".distcp"):
            return [Part("distributed", entry, read_distributed)]
    found = [part for name, entry in files.items() if (part := _file_part(name, entry))]
    # Beside other weights, a zip without a step or an epoch is a backup of them.
    zips = [name for name in files if _is_zip(name) and (not found or is_numbered(name))]
    found += [Part(name[:-4], files[name], read_single) for name in zips if _sniffed(files[name])]
    found.sort(key=lambda part: (part.read is not read_indexed, _is_torch_file(part)))
    parts: dict[str, Part] = {}
    for part in found:
        # The same model in a second format, and the shards of an index, are no new models.
        if part.key not in parts:
            parts[part.key] = part
        elif part.read is read_single and not is_standard(part):
            parts[part.entry.name] = Part(part.entry.name, part.entry, part.read)
    if "model" in parts:
        parts.pop("pytorch_model", None)
    return by_preference(list(parts.values()))


def subfolders(entries: dict[str, Entry]) -> list[Entry]:
    return [
        entry
        for name, entry in entries.items()
        if entry.is_folder
        and not (is_hidden(name) or name in _OTHER_FOLDERS or name.startswith(RECORD_PREFIX))
    ]


def all_parts(entries: dict[str, Entry], depth: int = 0) -> list[Part]:
    """The folder's own models, then the subfolders that hold some."""
    own, inner = own_parts(entries), []
    has_model = any(map(is_standard, own))
    for entry in subfolders(entries) if depth < limits.MAX_FOLDER_DEPTH else ():
        if not (_is_state(entry.name) or (has_model and _COPY_FOLDER.fullmatch(entry.name))):
            with suppress(OSError):
                if all_parts(paths.listing(entry.path), depth + 1):
                    inner.append(Part(entry.name, entry, None))
    return own + by_preference(inner)


def by_preference(parts: list[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: (naming.preference(part.key), part.key))


def is_standard(part: Part) -> bool:
    """Whether a library chose this name for the main model of a checkpoint folder."""
    if is_numbered(part.key) and part.read is not read_unindexed:
        return False
    # `model.pt` and `model.ckpt` are a loop's own names.
    return part.read is not read_single or _STANDARD.fullmatch(part.entry.name) is not None


def is_piece(part: Part) -> bool:
    """The main model, or one that Accelerate saved beside it."""
    return is_standard(part) or re.fullmatch(r"(pytorch_)?model_\d{1,2}", part.key) is not None


def is_weights_name(name: str) -> bool:
    return bool(_WEIGHTS_SUFFIX.search(name) or name.endswith(".distcp")) and not _is_state(name)


def is_part_of_a_save(name: str) -> bool:
    """Anything but the logs, which go on changing."""
    return name.endswith(".json") or not _OTHER_FILE.search(name)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name) is not None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or is_temporary(name)


def _file_part(name: str, entry: Entry) -> Part | None:
    if is_hidden(name) or _is_state(name) or _FOREIGN_FILE.search(name):
        return None
    if match := INDEX.fullmatch(name):
        return Part(match["stem"] + (match["variant"] or ""), entry, read_indexed)
    if RANK_SHARD.fullmatch(name):
        return Part("model", entry, read_rank_shards)
    if match := SHARD.fullmatch(name):
        stem = _WEIGHTS_SUFFIX.sub("", match["stem"] + match["suffix"])
        return Part(stem, entry, read_unindexed) if _WEIGHTS_SUFFIX.search(name) else None
    if deepspeed.is_partitioned(name):
        return Part(deepspeed.partitioned_key(name), entry, deepspeed.read_partitioned)
    if _WEIGHTS_SUFFIX.search(name) or (not _OTHER_FILE.search(name) and _sniffed(entry)):
        return Part(_WEIGHTS_SUFFIX.sub("", name), entry, read_single)
    return None


def _is_state(name: str) -> bool:
    """Only by its first word: `opt-125m-step5.pt` and `model_with_optimizer.pt` hold weights."""
    return bool(
        re.match(
            r"(optim|optimi[sz]er|scheduler|scaler|sampler|rng_state|random_states|training_args"
            r"|dl_state_dict|custom_checkpoint)(?![a-z])|.*_optim_states\.pt$",
            name,
            re.IGNORECASE,
        )
    )


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip") and not (is_hidden(name) or _is_state(name))


def _is_torch_file(part: Part) -> bool:
    return ".safetensors" not in part.entry.name


@lru_cache(maxsize=4096)
def _sniffed(entry: Entry) -> bool:
    return has_known_format(entry.path)
