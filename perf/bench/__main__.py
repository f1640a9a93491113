import argparse
import importlib
import os
import pkgutil
import platform
import re
import subprocess
import sys
from pathlib import Path

from bench import comparisons, plots, table
from bench.harness import Bench
from bench.results import Results, Row

ROOT = Path(__file__).parents[2]
FIGURES = re.compile(r"(<!-- figures -->\n).*(<!-- end of figures -->)", re.DOTALL)


def describe_machine() -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = {
        "machine": f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "kernel": platform.release(),
        "load_before_the_run": f"{os.getloadavg()[0]:.2f}",
    }
    # The results may be published, so leave out HUSHRING_KEY and HUSHRING_KEY_FILE.
    settings = [f"{name}={value}" for name, value in os.environ.items() if re.match("HUSHRING_(?!KEY)", name)]
    return facts | ({"settings": " ".join(settings)} if settings else {})


def publish(results: Results, page: Path) -> None:
    """Rewrites the page's figures, and the plots in the folder of its name."""
    if any(row.failed for row in results.rows):
        sys.exit("bench: a run with failures is not for publishing")
    pictures = "".join(f"\n![{curve.title}]({page.stem}/{curve.name}.png)" for curve in results.curves)
    figures = table.markdown(results) + pictures + "\n"
    text, count = FIGURES.subn(lambda match: match[1] + figures + match[2], page.read_text())
    if count != 1:
        sys.exit(f"bench: {page} has no marks around its figures")
    plots.draw_curves(results, page.with_suffix(""))
    page.write_text(text)


def main() -> int:
    found = [module.name for module in pkgutil.iter_modules(comparisons.__path__)]
    modules = {name: importlib.import_module(f"{comparisons.__name__}.{name}") for name in found}
    names = sorted(modules, key=lambda name: modules[name].ORDER)

    parser = argparse.ArgumentParser(prog="bench", description="Measures Hushring beside its peers and its targets.")
    parser.add_argument("only", nargs="*", metavar="COMPARISON", help=f"{', '.join(names)}; by default all")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--output", type=Path, help="folder for the JSON, the table and the plots (BUILD/bench)")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender in each round")
    parser.add_argument("--no-curves", action="store_true", help="leave out the sweeps over message sizes")
    parser.add_argument("--check", action="store_true", help="end with status 1 if a target is missed")
    parser.add_argument("--publish", type=Path, metavar="PAGE", help="only write the last results into this page")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(names):
        parser.error(f"there is no comparison {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    output = arguments.output or arguments.build / "bench"
    if arguments.publish:
        if not (output / "results.json").exists():
            parser.error(f"{output} has no results: run `make bench` first")
        publish(Results.load(output / "results.json"), arguments.publish)
        return 0

    results = Results(describe_machine())
    bench = Bench(arguments.build.resolve(), arguments.rounds, arguments.seconds, not arguments.no_curves, results)
    for name in arguments.only or names:
        print(f"bench: {name}", file=sys.stderr)
        try:
            for row in modules[name].run(bench):
                results.rows.append(row)
        except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
            results.rows.append(Row(name, failed=str(error)))

    output.mkdir(parents=True, exist_ok=True)
    results.save(output / "results.json")
    (output / "results.md").write_text(table.markdown(results))
    plots.draw_curves(results, output)
    plots.draw_targets(results, output)
    print(table.markdown(results), f"The JSON and the plots are in {output}", sep="\n")
    verdicts = {row.verdict() for row in results.rows}
    return int("FAILED" in verdicts or (arguments.check and "MISSED" in verdicts))


if __name__ == "__main__":
    sys.exit(main())
