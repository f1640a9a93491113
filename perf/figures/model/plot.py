"""predict | plot.py FILE: draws the cost model's predictions, one panel for each size."""

import json
import sys

from matplotlib.figure import Figure

ALGORITHMS = ("rd", "ring", "sl-rd", "sl-rs", "ml-rd", "ml-rs", "ml-ring", "auto")


def size_label(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def main(path: str) -> None:
    report = json.load(sys.stdin)
    points = report["modelled"]
    sizes = sorted({point["bytes"] for point in points})
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(
        f"Modelled, not measured: allreduce on nodes of {report['gpus_per_node']} GPUs, assuming "
        f"{report['link_gb_per_s']:g} GB/s a node and {report['sealed_gb_per_s']:g} GB/s sealed a GPU"
    )
    for column, size in enumerate(sizes, 1):
        axes = figure.add_subplot(1, len(sizes), column)
        for algorithm in ALGORITHMS:
            curve = [point for point in points if (point["bytes"], point["algorithm"]) == (size, algorithm)]
            nodes, times = [point["nodes"] for point in curve], [point["us"] for point in curve]
            axes.loglog(nodes, times, "k--" if algorithm == "auto" else "-", label=algorithm)
        axes.set(title=size_label(size), xlabel="nodes", ylabel="modelled time, µs")
        axes.set_xticks([2, 8, 32, 128, 1024], ["2", "8", "32", "128", "1,024"])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8, ncols=2)
    figure.savefig(path)


if __name__ == "__main__":
    main(sys.argv[1])
