"""arena.py [--only PATTERN] SCENE...: tampers with the scenes whose names begin so, and prints what came of it.

It takes a seeded sample of the manipulations, or with SOAK=1 all of them. libdetour.so must be preloaded. Trials
mostly wait for a time-out, so many run at once, each batch in a process of its own.
"""

import argparse
import gc
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import traceback
from collections import Counter, defaultdict, deque
from contextlib import contextmanager, nullcontext
from itertools import chain, islice, zip_longest
from pathlib import Path
from types import SimpleNamespace

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("plugin", "api")]
from buffers import Violation
from driver import poll
from manipulations import Ending
from node import BUILD, environment
from relay import AGGREGATOR, LOOPBACK
from scenes import SCENES
from trial import Doubt, Trial, record

SOAK = os.environ.get("SOAK") == "1"
SEED = os.environ.get("SEED", "1")
ROUNDS = 4  # each repeats the trials that the one before left in doubt, with twice the time-out
AT_ONCE = 48
BATCH = 12 if SOAK else 1
COMMAND = BUILD / "bin/hushring"


def chosen(scene, only):
    dice = random.Random(scene.name + SEED)
    manipulations = list(scene.catalogue(scene, dice))
    if only or SOAK:
        return [each for each in manipulations if re.search(only, str(each))]
    if scene.sample == 0:
        return []
    kinds = defaultdict(list)
    for each in manipulations:
        chunk = each.chunks[0] if each.kind in ("flip", "trickle a body") else None
        kinds[each.kind, chunk and (chunk.kind, chunk.wire.back)].append(each)
    honest = kinds.pop(("nothing", None), [])
    for alike in kinds.values():
        dice.shuffle(alike)
    in_turn = filter(None, chain(*zip_longest(*dice.sample([*kinds.values()], len(kinds)))))
    return [*honest, *islice(in_turn, scene.sample or len(kinds))]


def make_setting(folder):
    """The keys, and what else all trials of a round share."""

    def hushring(*arguments):
        return subprocess.run([COMMAND, *arguments], check=True, capture_output=True).stdout

    files = [bytes(folder / f"{name}.key") for name in ("party0", "party1", "party2", "aggregator")]
    for file in files:
        hushring("keygen", file)
    public = [hushring("pubkey", file) for file in files[:3]]
    return SimpleNamespace(
        key_files=files, public_keys=public, admission=files[3].decode(), aggregator=None, timeout=None
    )


@contextmanager
def aggregator(setting, folder):
    """One serves every trial of a round, and must outlive them all."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        setting.aggregator = probe.getsockname()[1]
    variables = environment(
        HUSHRING_KEY=None, HUSHRING_TIMEOUT=setting.timeout, HUSHRING_AGGREGATOR_KEY_FILE=setting.admission
    )
    command = [COMMAND, "aggregate", "--listen", f"{LOOPBACK}:{setting.aggregator}"]
    with open(log := folder / "aggregator.log", "w") as output:
        # Linux shares the cores out by session. Among the trials, the server would get too little to answer.
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
    try:
        poll(lambda: "aggregating on" in log.read_text() or server.poll())
        assert server.poll() is None, log.read_text()
        yield
    finally:
        server.terminate()
        assert server.wait(60) == 0, log.read_text()


def work(scene, manipulations, setting, stem):
    """In a child, which has yet to read its settings. Writes a line for each trial that it finishes."""
    ours = {
        "HUSHRING_TIMEOUT": setting.timeout,
        "HUSHRING_THREADS": 1,
        "HUSHRING_ALGO": "rd",
        "HUSHRING_TRANSPORT": "tcp",
    }
    ours |= {"HUSHRING_STATS_FILE": f"{stem}.json", "TRIAL_LOG": f"{stem}.log"} | scene.variables
    if "HUSHRING_AGGREGATOR" in ours:
        ours |= {
            "HUSHRING_AGGREGATOR": f"{LOOPBACK}:{setting.aggregator}",
            "HUSHRING_AGGREGATOR_KEY_FILE": setting.admission,
        }
    variables = environment(**ours)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(ours["TRIAL_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    front, recording = scene.front(scene, setting), None
    with open(f"{stem}.results", "w", buffering=1) as results:
        for manipulation in manipulations:
            trial = None
            try:
                if manipulation.needs_recording and not recording:
                    recording = record(front)
                ending, delay = (trial := Trial(front, manipulation, recording)).run()
                print(json.dumps([ending.value, delay]), file=results)
            except Doubt as doubt:
                print(json.dumps(["doubt", f"{doubt}\n{trial and trial.errors}"]), file=results)
            except Violation as violation:
                print(json.dumps(["violation", f"{violation}\n{trial and trial.errors}"]), file=results)
                return  # its ends may still be running


def run_all(trials, setting, folder):
    """Yields each (scene, manipulation) with its result."""
    batches, running = deque(), {}
    for scene in SCENES:
        ours = [manipulation for of, manipulation in trials if of is scene]
        count = -(-len(ours) // (1 if scene.duration else BATCH * (3 if scene.on_device else 1)))
        batches += [(scene, ours[first::count]) for first in range(count)]
    while batches or running:
        while batches and len(running) < AT_ONCE:
            batch = batches.popleft()
            if (child := os.fork()) == 0:
                try:
                    work(*batch, setting, folder / str(os.getpid()))
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            running[child] = batch
        child, status = os.wait()
        scene, manipulations = running.pop(child)  # a KeyError here is the aggregator's death
        file = folder / f"{child}.results"
        results = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
        if status:
            log = file.with_suffix(".log").read_text(errors="replace")
            results.append(["violation", f"the process ended with status {status}\n{log[-3000:]}"])
        for leftover in folder.glob(f"{child}.*"):
            leftover.unlink()
        yield from (((scene, each), result) for each, result in zip(manipulations, results, strict=False))
        if rest := manipulations[len(results) :]:
            batches.append((scene, rest))


def report(tallies, slowest):
    columns = [*(ending.value for ending in Ending), "failed", "repeats"]
    print(f"{'scene':28}", *(f"{column:>8}" for column in columns), " last error, in time-outs")
    rows = [(name, tallies[name], slowest[name]) for name in sorted(tallies)]
    for name, tally, delay in [*rows, ("all", sum(tallies.values(), Counter()), max(slowest.values(), default=0))]:
        print(f"{name:28}", *(f"{tally[column]:8}" for column in columns), f" {delay:.2f}")


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("scenes", nargs="+")
    parser.add_argument("--only", default="", help="a pattern: all the manipulations whose descriptions match")
    parser.add_argument("--timeout", type=float, default=2, help="HUSHRING_TIMEOUT in the first round")
    options = parser.parse_args()
    scenes = [scene for scene in SCENES if scene.name.startswith(tuple(options.scenes))]
    trials = [(scene, manipulation) for scene in scenes for manipulation in chosen(scene, options.only)]
    assert trials
    setting, tallies, slowest = make_setting(folder), defaultdict(Counter), Counter()
    gc.freeze()  # so that a child does not copy its parent's pages
    for number in range(ROUNDS):
        setting.timeout, doubted = options.timeout * 2**number, []
        with aggregator(setting, folder) if any(scene.lane == AGGREGATOR for scene, _ in trials) else nullcontext():
            for (scene, manipulation), (outcome, detail) in run_all(trials, setting, folder):
                if outcome == "doubt" and number < ROUNDS - 1:
                    print(f"repeating {scene.name}: {manipulation}: {detail.splitlines()[0]}", flush=True)
                    doubted.append((scene, manipulation))
                    outcome = "repeats"
                elif outcome in ("doubt", "violation"):
                    print(f"FAILED {scene.name}: {manipulation}: {detail}\n", flush=True)
                    outcome = "failed"
                else:
                    slowest[scene.name] = max(slowest[scene.name], detail)
                tallies[scene.name][outcome] += 1
        trials = doubted
    report(tallies, slowest)
    return any(tally["failed"] for tally in tallies.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
