"""Rules on whether a checkpoint just saved holds what the run has learned."""

from dataclasses import dataclass

from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.rule import Claims, Rule, claim

CHECKPOINT_INCOMPLETE = Rule(
    name="checkpoint-incomplete",
    summary="A checkpoint just saved lacks tensors that have learned.",
    level="error when it holds no values at all, else warning",
    meaning=(
        "What the run learned is not in the file. peft writes a valid 40-byte adapter when the "
        "names it is given have a wrapper's prefix, and an ungathered ZeRO-3 model saves tensors "
        "with no elements. Leaving out frozen tensors is fine, and so is renaming."
    ),
    example="peft_model.save_pretrained(path, state_dict=compiled_model.state_dict())",
    fix="Save from the unwrapped model, with a gathered state dict under its own names.",
    off_when="When the missing tensors are saved somewhere else, or merged into the base.",
    shows="other",
)

CHECKPOINT_STALE = Rule(
    name="checkpoint-stale",
    summary="A checkpoint just saved holds old values of tensors that have since learned.",
    level="warning",
    meaning=(
        "The file holds the values from the start of the run, or from the previous save. Usually "
        "a copy of the model is being saved instead of the one that trains."
    ),
    example="initial = copy.deepcopy(model)\n...\ntorch.save(initial.state_dict(), path)",
    fix="Take the state dict from the model that trains, at the time of the save.",
    off_when="When you save a best-so-far copy, or an average that has not started yet.",
    shows="wrong change",
)


@dataclass(frozen=True, kw_only=True)
class SaveEvidence:
    """A checkpoint just saved, held against the live model."""

    path: str
    step: int
    learned: list[str]
    missing: list[str]
    stale: list[str]
    empty: bool  # it holds no values at all
    kept_elsewhere: bool  # an engine saves the weights in files of its own


@CHECKPOINT_INCOMPLETE.judges(SaveEvidence)
def checkpoint_incomplete(save: SaveEvidence) -> Claims:
    path = printable(save.path)
    if save.empty:
        yield claim(
            "warning" if save.kept_elsewhere else "error",
            save.learned,
            f"The checkpoint just saved holds no values at all:\n  {path}",
            "save from the unwrapped model. peft drops names that carry a wrapper's prefix, and "
            "a sharded model must be gathered first: accelerator.get_state_dict(model).",
        )
    elif save.missing:
        yield claim(
            "warning",
            save.missing,
            f"The checkpoint just saved lacks {counted(len(save.missing), 'trained tensor')}:\n"
            f"{listed(save.missing)}\nIt is at:\n  {path}",
            "save everything that trains. With peft, name these modules in modules_to_save.",
        )


@CHECKPOINT_STALE.judges(SaveEvidence)
def checkpoint_stale(save: SaveEvidence) -> Claims:
    if save.stale:
        yield claim(
            "warning",
            save.stale,
            "The checkpoint just saved holds old values of "
            f"{counted(len(save.stale), 'trained tensor')}:\n"
            f"{listed(save.stale)}\nIt is at:\n  {printable(save.path)}",
            "take the state dict from the model that trains, not from an earlier copy of it.",
        )
