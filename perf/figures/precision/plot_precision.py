"""float_errors | plot_precision.py FILE: draws how many bits each float scheme gets right, one panel for each type."""

import csv
import math
import sys

from matplotlib.figure import Figure

SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
MARKERS = "^so"  # by gamma


def label_of(row: dict[str, str]) -> str:
    return f"{'Sum' if row['op'] == 'sum' else 'Product'}, {row['scheme']}"


def main(path: str) -> None:
    rows = sorted(csv.DictReader(sys.stdin), key=lambda row: row["op"] != "sum")
    labels = list(dict.fromkeys(map(label_of, rows)))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(f"Bits right against MPFR, {rows[0]['ranks']} contributors; the line is the significand's width")
    for column, (name, width) in enumerate(SIGNIFICAND_BITS.items(), 1):
        axes = figure.add_subplot(1, len(SIGNIFICAND_BITS), column)
        for gamma in (None, *range(len(MARKERS))):
            chosen = [
                row
                for row in rows
                if row["type"] == name and gamma == (int(row["gamma"]) if "HFP" in row["scheme"] else None)
            ]
            bits = [-math.log2(float(row["error"])) for row in chosen]
            places = [labels.index(label_of(row)) for row in chosen]
            style, legend = ("kD", None) if gamma is None else (MARKERS[gamma], f"gamma {gamma}")
            axes.plot(bits, places, style, label=legend)
        axes.axvline(width, color="gray", linestyle="--")
        axes.set(title=name, xlabel="-log2 of the relative RMS error", xlim=(width - 4.5, width + 2))
        axes.set_yticks(range(len(labels)), labels if column == 1 else [""] * len(labels))
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8, loc="upper left", handletextpad=0)
    figure.savefig(path)


if __name__ == "__main__":
    main(sys.argv[1])
