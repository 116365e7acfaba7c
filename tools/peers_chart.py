"""Draws the README's chart from the table of peers in docs/reference/benchmarks.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
TIMES = "\N{MULTIPLICATION SIGN}"
COLOURS = {
    "CTranslate2": "#3b6fb6",
    "llama.cpp": "#d1772b",
    "OpenVINO": "#8a5fb0",
    "transformers": "#6b9a47",
}


def table() -> list[dict[str, str]]:
    page = (DOCS / "reference" / "benchmarks.md").read_text(encoding="utf-8")
    section = page.split("## Peers")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = table()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(rows) + 0.9), layout="constrained")
    for peer, colour in COLOURS.items():
        places = [place for place, row in enumerate(rows) if row["peer"].startswith(peer)]
        if not places:
            continue
        labels = [rows[place]["ratio"] for place in places]
        ratios = [float(label.removesuffix(TIMES)) for label in labels]
        bars = axes.barh(places, ratios, color=colour, label=f"over {peer}")
        axes.bar_label(bars, labels, padding=3)
    axes.set_yticks(range(len(rows)), [f"{row['task']} ({row['precision']})" for row in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Headlong's speed over the peer's, in the same precision")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "images" / "peers.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
