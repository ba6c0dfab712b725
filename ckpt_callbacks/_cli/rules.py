"""``ckpt-callbacks rules``: what a finding means and how to fix it."""

from __future__ import annotations

from typing import Annotated

import typer

from ckpt_callbacks._cli.console import refusing_bad_input
from ckpt_callbacks._cli.manual import rule_list, rule_text
from ckpt_callbacks._rules.catalog import RULES, require_rule


def rules(
    name: Annotated[str | None, typer.Argument(help="A rule's name, as in a finding.")] = None,
) -> None:
    """List the rules, or explain one."""
    if name is not None:
        with refusing_bad_input():
            require_rule(name)
    typer.echo(rule_list() if name is None else rule_text(RULES[name]))
