"""`headlong methods`: the registry."""

import json
from typing import Annotated

import typer


def methods(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the options.")] = False,
) -> None:
    """List every method: name, role, guarantee and paper."""
    from rich.console import Console
    from rich.table import Table

    from headlong.engine import registry

    described = [registry.describe(method) for method in registry.METHODS]
    if as_json:
        print(json.dumps(described, indent=2))
        return
    table = Table("name", "role", "guarantee", "what it does", "paper", show_lines=True)
    for column in table.columns[:3]:
        column.no_wrap = True
    for method in described:
        defaults = ", ".join(f"{k}={v['default']}" for k, v in method["options"].items())
        summary = method["summary"] + (f" Options: {defaults}." if defaults else "")
        table.add_row(method["name"], method["role"], method["guarantee"], summary, method["paper"])
    Console(markup=False).print(table)
