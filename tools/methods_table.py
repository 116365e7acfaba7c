"""Writes the table in docs/methods.md from the registry. With --check, only compares."""

import re
import sys
from pathlib import Path

from headlong.parts import registry

PAGE = Path(__file__).parent.parent / "docs" / "methods.md"


def table() -> str:
    lines = ["| name | role | guarantee | what it does | options | paper |", "|---" * 6 + "|"]
    for method in map(registry.describe, registry.METHODS):
        options = " ".join(
            f"`{name}={option['default']}`: {option['description']}"
            for name, option in method["options"].items()
        )
        cells = [f"`{method['name']}`", method["role"], method["guarantee"], method["summary"]]
        lines.append(f"| {' | '.join([*cells, options, method['paper'] or ''])} |")
    return "\n".join(lines)


def main() -> None:
    page = PAGE.read_text(encoding="utf-8")
    marked = re.compile(r"(?<=<!-- methods -->\n).*?(?=<!-- /methods -->)", re.DOTALL)
    current = marked.sub(lambda _: f"{table()}\n", page)
    if "--check" not in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != page:
        sys.exit(f"{PAGE} does not match the registry. Run `make format`.")


if __name__ == "__main__":
    main()
