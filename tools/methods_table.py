"""Writes the tables in docs/reference/methods.md from the registry. With --check, only compares."""

import re
import sys
from pathlib import Path

from headlong.core.method import Role
from headlong.engine import registry

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "methods.md"
HEADINGS = {
    Role.DRAFTER: "Drafters, for `draft`",
    Role.VERIFIER: "Verifiers, for `verifier`",
    Role.SEARCH: "Searches, for `search`",
    Role.GUIDE: "Guides, for `guides`",
    Role.COMMIT: "Commit rules, for `unmask`",
    Role.SCORE: "Scores, for `unmask`",
    Role.CACHE: "Cache policies, for `unmask`",
    Role.STOP: "Stop rules, for `unmask`",
}


def table(role: Role) -> str:
    lines = ["| name | guarantee | what it does | options | paper |", "|---" * 5 + "|"]
    for method in (registry.describe(one) for one in registry.METHODS if one.role is role):
        options = "<br>".join(
            f"`{name}={option['default']}`: {option['description']}"
            for name, option in method["options"].items()
        )
        cells = [f"`{method['name']}`", method["guarantee"], method["summary"], options]
        lines.append(f"| {' | '.join([*cells, method['paper'] or ''])} |")
    return "\n".join(lines)


def tables() -> str:
    return "".join(f"\n### {HEADINGS[role]}\n\n{table(role)}\n" for role in Role)


def main() -> None:
    page = PAGE.read_text(encoding="utf-8")
    marked = re.compile(r"(?<=<!-- methods -->\n).*?(?=<!-- /methods -->)", re.DOTALL)
    current = marked.sub(lambda _: tables(), page)
    if "--check" not in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != page:
        sys.exit(f"{PAGE} does not match the registry. Run `make format`.")


if __name__ == "__main__":
    main()
