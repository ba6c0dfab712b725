"""``ckpt-callbacks rules``: what a finding means and how to fix it."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_callbacks._outputs.rules import rule_list, rule_text
from ckpt_callbacks._rules.catalog import find_rule


def rules(
    name: Annotated[str | None, typer.Argument(help="A rule's name, as in a finding.")] = None,
) -> None:
    """List the rules, or explain one."""
    if name is None:
        typer.echo(rule_list())
        return
    try:
        rule = find_rule(name)
    except ValueError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(rule_text(rule))
