"""The worker kernel against its budgets, for one architecture. `make kernel-report` has the others."""

import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Bench
from bench.results import Row, Target
from kernels import kernel_report

ORDER = 60
ARCHITECTURE = 90
NOTHING = Target("at most", 0)


def run(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "report.json"
        options = ["--build", bench.build, "--ghash", "clmad", "--arch", ARCHITECTURE, "--json", file]
        try:
            bench.execute(sys.executable, kernel_report.__file__, *options)
        except RuntimeError:
            if not file.exists():  # else only a budget was missed, which the rows show
                raise
        jobs = [kernel_report.Row(**row) for row in json.loads(file.read_text())]

    bench.results.facts["worker_kernel"] = f"counted from the SASS for sm_{ARCHITECTURE} and on softgpu; not timed"
    for job in jobs:
        if job.cipher == kernel_report.CHACHA:
            ours, theirs = ([row.modelled_gb_s_per_sm or math.nan] for row in (job, job.under_aes_128(jobs)))
            what = f"ChaCha20-Poly1305 kernel, {job.operation}: modelled, for each multiprocessor"
            yield Row(what, "AES-128-GCM", Target("at least", kernel_report.MIN_CHACHA_SPEEDUP), "GB/s", ours, theirs)
        if job.cipher != kernel_report.AES_128 or job.limits()[0] == math.inf:
            continue
        budgets, slacks = job.budgets()
        counts = {"instructions": job.instructions, "wavefronts": job.wavefronts}
        for (name, count), budget, slack in zip(counts.items(), budgets, slacks, strict=True):
            what = f"Worker kernel, {job.operation}: {name} per 16 B"
            yield Row(what, "budget", Target("at most", slack), "", [count], [budget])
        bus = job.bus_with_payload + job.bus_against_payload
        what = f"Bytes over the bus, {job.operation}, 512 KiB"
        yield Row(what, "payload", Target("at most", kernel_report.MAX_BUS_RATIO), "KiB", [512 * bus], [512])
    registers = Target("at most", kernel_report.MAX_REGISTERS)
    yield Row("Worker kernel: registers", target=registers, ours=[max(job.registers for job in jobs)])
    yield Row("Worker kernel: spilled bytes", target=NOTHING, ours=[max(job.spill_bytes for job in jobs)])
    yield Row("Worker kernel: bank conflicts", target=NOTHING, ours=[max(job.bank_conflicts for job in jobs)])
