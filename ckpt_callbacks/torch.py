"""``ParamUpdateMonitor`` for plain PyTorch loops and Lightning Fabric."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpt_callbacks._live.adapter import Optimizers, listed_optimizers
from ckpt_callbacks._live.framework import Framework, LoopTraits
from ckpt_callbacks._live.loop import LoopAdapter, Models, named_models
from ckpt_callbacks._live.options import OptionArguments

if TYPE_CHECKING:
    from typing_extensions import Never, Unpack

__all__ = ["ParamUpdateMonitor"]


class ParamUpdateMonitor(LoopAdapter):
    """Logs which parameters learn, and raises when some are frozen by mistake.

    Args:
        model: A module, or a list or dict of them, with any wrappers already applied.
        optimizer: An optimizer, a list or dict of them, or None for hand-written updates.
        **options: See docs/options.md.

    Example::

        with ParamUpdateMonitor(model, optimizer) as monitor:
            for batch in loader:
                model(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.step()
    """

    def __init__(
        self,
        model: Models | None = None,
        optimizer: Optimizers = None,
        *misplaced: Never,
        **options: Unpack[OptionArguments],
    ) -> None:
        super().__init__(**options)
        if misplaced:
            raise TypeError(
                "ParamUpdateMonitor takes the model, the optimizer and keyword options. With an "
                "Accelerator, use: from ckpt_callbacks.accelerate import ParamUpdateMonitor"
            )
        traits = LoopTraits(may_load_later=True, may_skip_unseen=True, hand_written=True)
        self._start_loop(
            Framework(named_models(model), listed_optimizers(optimizer), traits=traits)
        )
