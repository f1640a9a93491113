"""The results as Markdown that also reads well in a terminal."""

from collections import Counter
from statistics import median

from bench.results import Results, Row

HEADINGS = ["What", "Beside", "Hushring", "Peer", "Ratio (range)", "Target", "Verdict"]


def amount(samples: list[float], unit: str) -> str:
    if not samples:
        return ""
    value = median(samples)
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"


def cells(row: Row) -> list[str]:
    ratio = target = ""
    if row.theirs:
        figures = row.figures()
        ratio = f"{median(figures):.3f}" + (f" ({min(figures):.2f} to {max(figures):.2f})" if len(figures) > 1 else "")
    if row.target:
        target = f"{row.target.relation} {row.target.bound:g}{'x' if row.beside else ''}"
    return [
        row.what,
        row.beside,
        amount(row.ours, row.unit),
        amount(row.theirs, row.unit),
        ratio,
        target,
        row.verdict(),
    ]


def markdown(results: Results) -> str:
    lines = [HEADINGS, *map(cells, results.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]

    verdicts = Counter(row.verdict().lower() for row in results.rows)
    text += [
        "",
        "Targets: " + ", ".join(f"{verdicts[name]} {name}" for name in ("met", "missed", "skipped", "failed")) + ".",
        "",
    ]
    text += [f"- {row.what}: {row.verdict()}: {why}" for row in results.rows if (why := row.failed or row.skipped)]
    text += [f"- {name.replace('_', ' ')}: {value}" for name, value in results.facts.items()]
    return "\n".join(text) + "\n"
