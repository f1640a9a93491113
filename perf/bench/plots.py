"""The results as pictures: one of the ratios beside their targets, and one for each curve."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench.results import Curve, Results

LABELS = {"hushring": "Hushring", "tcp": "plain TCP", "tls": "TLS 1.3"}


def size_label(size: int) -> str:
    return next(f"{size >> shift}{unit}" for shift, unit in ((20, "M"), (10, "K"), (0, "")) if size >> shift)


def draw_curve(curve: Curve, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    sizes = sorted(map(int, curve.samples))
    for contender in curve.samples[str(sizes[0])]:
        rounds = [curve.samples[str(size)][contender] for size in sizes]
        axes.plot(sizes, list(map(median, rounds)), marker="o", label=LABELS.get(contender, contender))
        axes.fill_between(sizes, list(map(min, rounds)), list(map(max, rounds)), alpha=0.15)
    axes.set(title=curve.title, xlabel="bytes in a message", ylabel=curve.unit, xscale="log")
    axes.set_yscale("log" if curve.unit == "us" else "linear")
    axes.set_xticks(sizes, list(map(size_label, sizes)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def draw_curves(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for curve in results.curves:
        draw_curve(curve, folder / f"{curve.name}.png")


def draw_targets(results: Results, folder: Path) -> None:
    rows = [row for row in results.rows if row.theirs]
    figure = Figure(figsize=(9, 1 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        axes.barh(place, median(row.figures()), color="tab:red" if row.verdict() == "MISSED" else "tab:blue")
        if row.target:
            axes.plot(row.target.bound, place, ">" if row.target.relation == "at least" else "<", color="black")
    axes.set_yticks(range(len(rows)), [f"{row.what} / {row.beside}" for row in rows], fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("ratio; the target lies where the arrow points")
    figure.savefig(folder / "targets.png")
