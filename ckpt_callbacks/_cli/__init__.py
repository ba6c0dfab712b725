"""The ``ckpt-callbacks`` command. Commands import torch only when they run."""

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def main() -> None:
    app(prog_name="ckpt-callbacks")
