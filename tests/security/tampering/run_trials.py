"""run_trials.py [--only PATTERN] SCENARIO...: tampers with the scenarios whose names begin so, and prints a tally.

It takes a seeded sample of the manipulations, or with SOAK=1 all of them. libdetour.so must be preloaded. Trials
mostly wait for a time-out, so many run at once, each batch in a process of its own.
"""

import argparse
import gc
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter, defaultdict, deque
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from manipulations import Ending
from relay import AGGREGATOR, LOOPBACK
from scenarios import SCENARIOS
from trial import Trial, record
from verdict import ExplainedByLoad, Violation

from harness.environment import SOAK, environment
from harness.keys import keygen, pubkey
from harness.paths import HUSHRING
from harness.processes import free_port
from harness.waiting import until

SEED = os.environ.get("SEED", "1")
ROUNDS = 4  # each repeats, with twice the time-out, the trials that load spoilt in the one before (see verdict.py)
AT_ONCE = 48
BATCH = 12 if SOAK else 1


def one_of_each_class(manipulations, rng):
    """A class is a kind of manipulation, on a kind of chunk in one direction, with the same expectations."""

    def class_of(each):
        chunks = [(chunk.kind, chunk.wire.back) for chunk in each.chunks[:1]]
        return each.kind, *chunks, each.endings, each.cause

    return list({class_of(each): each for each in rng.sample(manipulations, len(manipulations))}.values())


def chosen(scenario, options):
    rng = random.Random(scenario.name + SEED)
    manipulations = list(scenario.catalogue(scenario, rng))
    if options.only or options.classes or SOAK:
        matching = [each for each in manipulations if re.search(options.only, str(each))]
        return one_of_each_class(matching, rng) if options.classes else matching
    if scenario.sample == 0:
        return []
    kinds = defaultdict(list)
    for each in manipulations:
        chunk = each.chunks[0] if each.kind in ("flip", "trickle a body") else None
        kinds[each.kind, chunk and (chunk.kind, chunk.wire.back)].append(each)
    controls = kinds.pop(("nothing", None), [])
    for alike in kinds.values():
        rng.shuffle(alike)
    in_turn = filter(None, chain(*zip_longest(*rng.sample([*kinds.values()], len(kinds)))))
    return [*controls, *islice(in_turn, scenario.sample or len(kinds))]


@dataclass
class Shared:
    """What all trials of a round have in common."""

    key_files: list[Path]  # of the parties
    public_keys: list[str]
    aggregator_key_file: Path
    timeout: float | None = None
    aggregator_port: int | None = None
    aggregator_pid: int | None = None


def make_keys(folder):
    key_files = [keygen(folder / f"party{rank}.key") for rank in range(3)]
    return Shared(key_files, [pubkey(file) for file in key_files], keygen(folder / "aggregator.key"))


@contextmanager
def aggregator(shared, folder):
    """Runs the one aggregator that serves every trial of a round, and must outlive them all."""
    shared.aggregator_port = free_port()
    variables = environment(
        HUSHRING_KEY=None, HUSHRING_TIMEOUT=shared.timeout, HUSHRING_AGGREGATOR_KEY_FILE=shared.aggregator_key_file
    )
    command = [HUSHRING, "aggregate", "--listen", f"{LOOPBACK}:{shared.aggregator_port}"]
    with open(log := folder / "aggregator.log", "w") as output:
        # Linux shares the cores out by session. Among the trials, the server would get too little to answer.
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    shared.aggregator_pid = server.pid
    try:
        until(lambda: "aggregating on" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        yield
    finally:
        server.terminate()
        assert server.wait(60) == 0, log.read_text()


def run_batch(scenario, manipulations, shared, stem):
    """Runs a batch in a forked child, which has yet to load the product. Writes a line for each finished trial."""
    ours = {
        "HUSHRING_TIMEOUT": shared.timeout,
        "HUSHRING_THREADS": 1,
        "HUSHRING_ALGO": "rd",
        "HUSHRING_TRANSPORT": "tcp",
    }
    ours |= {"HUSHRING_STATS_FILE": f"{stem}.json", "TRIAL_LOG": f"{stem}.log"} | scenario.variables
    if "HUSHRING_AGGREGATOR" in ours:
        ours |= {
            "HUSHRING_AGGREGATOR": f"{LOOPBACK}:{shared.aggregator_port}",
            "HUSHRING_AGGREGATOR_KEY_FILE": shared.aggregator_key_file,
        }
    variables = environment(**ours)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(ours["TRIAL_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    front, recording = scenario.front(scenario, shared), None
    with open(f"{stem}.results", "w", buffering=1) as results:
        for manipulation in manipulations:
            trial = None
            try:
                if manipulation.needs_recording and not recording:
                    recording = record(front)
                ending, delay = (trial := Trial(front, manipulation, recording)).run()
                print(json.dumps([ending.value, delay]), file=results)
            except ExplainedByLoad as excuse:
                print(json.dumps(["load", f"{excuse}\n{trial and trial.errors}"]), file=results)
            except Violation as violation:
                print(json.dumps(["violation", f"{violation}\n{trial and trial.errors}"]), file=results)
                return  # its ends may still be running


def run_all(trials, shared, folder):
    """Yields each (scenario, manipulation) with its result."""
    batches, running = deque(), {}
    for scenario in SCENARIOS:
        ours = [manipulation for of, manipulation in trials if of is scenario]
        count = -(-len(ours) // (1 if scenario.duration else BATCH * (3 if scenario.on_device else 1)))
        batches += [(scenario, ours[first::count]) for first in range(count)]
    while batches or running:
        while batches and len(running) < AT_ONCE:
            batch = batches.popleft()
            if (child := os.fork()) == 0:
                try:
                    run_batch(*batch, shared, folder / str(os.getpid()))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            running[child] = batch
        child, status = os.wait()
        scenario, manipulations = running.pop(child)  # a KeyError here is the aggregator's death
        file = folder / f"{child}.results"
        results = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
        if status:
            log = file.with_suffix(".log").read_text(errors="replace")
            results.append(["violation", f"the process ended with status {status}\n{log[-3000:]}"])
        for leftover in folder.glob(f"{child}.*"):
            leftover.unlink()
        yield from (((scenario, each), result) for each, result in zip(manipulations, results, strict=False))
        if rest := manipulations[len(results) :]:
            batches.append((scenario, rest))


def report(tallies, slowest):
    columns = [*(ending.value for ending in Ending), "failed", "repeated"]
    print(f"{'scenario':28}", *(f"{column:>8}" for column in columns), " last error, in time-outs")
    rows = [(name, tallies[name], slowest[name]) for name in sorted(tallies)]
    for name, tally, delay in [*rows, ("all", sum(tallies.values(), Counter()), max(slowest.values(), default=0))]:
        print(f"{name:28}", *(f"{tally[column]:8}" for column in columns), f" {delay:.2f}")
    print(f"{tally['repeated']} repeats, each for a time-out that the measured scheduling delay explains")


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("scenarios", nargs="+")
    parser.add_argument("--only", default="", help="a pattern: all the manipulations whose descriptions match")
    parser.add_argument("--classes", action="store_true", help="one of each class: a tenth of the long form")
    parser.add_argument("--verbose", action="store_true", help="print the trials that pass too")
    parser.add_argument("--timeout", type=float, default=2, help="HUSHRING_TIMEOUT in the first round")
    options = parser.parse_args()
    scenarios = [scenario for scenario in SCENARIOS if scenario.name.startswith(tuple(options.scenarios))]
    trials = [(scenario, manipulation) for scenario in scenarios for manipulation in chosen(scenario, options)]
    assert trials
    shared, tallies, slowest = make_keys(folder), defaultdict(Counter), Counter()
    gc.freeze()  # so that a child does not copy its parent's pages
    for number in range(ROUNDS):
        shared.timeout, to_repeat = options.timeout * 2**number, []
        with (
            aggregator(shared, folder) if any(scenario.lane == AGGREGATOR for scenario, _ in trials) else nullcontext()
        ):
            for (scenario, manipulation), (outcome, detail) in run_all(trials, shared, folder):
                if outcome == "load" and number < ROUNDS - 1:
                    print(f"repeating {scenario.name}: {manipulation}: {detail.splitlines()[0]}", flush=True)
                    to_repeat.append((scenario, manipulation))
                    outcome = "repeated"
                elif outcome in ("load", "violation"):
                    print(f"FAILED {scenario.name}: {manipulation}: {detail}\n", flush=True)
                    outcome = "failed"
                else:
                    if options.verbose:
                        print(f"{scenario.name}: {manipulation}: {outcome} after {detail:.2f} time-outs", flush=True)
                    slowest[scenario.name] = max(slowest[scenario.name], detail)
                tallies[scenario.name][outcome] += 1
        trials = to_repeat
    report(tallies, slowest)
    return any(tally["failed"] for tally in tallies.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
