"""Answer a framework that has been handed another framework's monitor with the right import."""

from __future__ import annotations

from typing import Any, NoReturn


def _wrong_import(module: str, place: str) -> NoReturn:
    raise TypeError(
        f"This ParamUpdateMonitor is not the one for {place}. Use:\n"
        f"    from ckpt_callbacks.{module} import ParamUpdateMonitor"
    )


class NotForLightning:
    # Lightning reads this before its first hook, and calls on_exception() after that has raised.
    state_key = "ParamUpdateMonitor"

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        pass

    def setup(self, *args: Any, **kwargs: Any) -> NoReturn:
        _wrong_import("lightning", "Lightning's Trainer")

    def __iter__(self) -> NoReturn:  # passed without a list around it
        _wrong_import("lightning", "Lightning's Trainer")


class NotForTransformers:
    def on_init_end(self, *args: Any, **kwargs: Any) -> NoReturn:
        _wrong_import("transformers", "the transformers Trainer")

    on_train_begin = on_init_end  # the first event after add_callback()


class NotForFabric:
    def on_after_setup(self, *args: Any, **kwargs: Any) -> NoReturn:
        _wrong_import("torch", "Fabric's callbacks: create one after setup(), and call its step()")
