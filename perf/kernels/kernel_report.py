"""The worker kernel's cost per 16 bytes, held against its budgets. Nothing here is measured on a GPU.

softgpu runs a workload and counts memory traffic and how often each line of PTX is issued. Line information ties each
machine instruction to a line of PTX, which gives every basic block of the SASS its weight.
docs/internals/kernels.md has the model.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from statistics import median_high

ROOT = Path(__file__).resolve().parents[2]
FORMS = ("clmad", "table")
ARCHITECTURES = (80, 90, 100, 120)
AES_128, AES_256, CHACHA = "aes128-gcm", "aes256-gcm", "chacha20-poly1305"
CIPHER_JOBS = tuple((job, cipher) for cipher in (AES_128, AES_256, CHACHA) for job in ("seal", "open"))
HEAR_JOBS = tuple(
    (job, AES_128) for job in ("mask int32", "unmask int32", "exponents float32", "mask float32", "unmask float32")
)
# Boost clocks of the A100, H100 and B200. sm_120 has no rate, since its clmad is far slower than the model's.
GIGAHERTZ = {80: 1.41, 90: 1.98, 100: 1.965}

# Instructions and wavefronts per 16 bytes, for a kernel whose round keys are constants, and what a table adds to them.
BUDGETS = {
    ("seal", AES_128): (465, 150),
    ("open", AES_128): (500, 150),
    ("seal", AES_256): (650, 215),
    ("open", AES_256): (690, 215),
}
TABLE_EXTRA = (135, 72)
INSTRUCTION_SLACK, WAVEFRONT_SLACK, MAX_BUS_RATIO = 1.1, 1.2, 1.02
# The same for each of HEAR's keystreams. Conversion and hash have no budget, so only unverified integers have limits.
KEYSTREAM_BUDGET, KEYSTREAM_SLACK = (420, 145), 1.1
KEYSTREAMS = {"mask int32": 2, "unmask int32": 1}
# ChaCha20-Poly1305 is bound by the ALU, so its limit is a rate: so many times that of AES-128-GCM in the same build.
MIN_CHACHA_SPEEDUP = 1.35
MAX_REGISTERS, MAX_SHARED_BYTES = 128, 99 * 1024

ALU_OPCODES = {"LOP3", "PRMT", "SHF", "SEL", "ISETP", "IADD3", "IADD", "VIADD", "LEA", "MOV", "CS2R", "PLOP3", "VIMNMX"}
BLOCK_ENDS = {"BRA", "BRX", "EXIT", "CALL", "RET"}


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers
    ptx_line: int

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Row:
    """Counts are a thread's for each 16 bytes. The bus figures are ratios to the payload."""

    ghash: str
    architecture: int
    operation: str
    cipher: str
    instructions: float
    alu_instructions: float
    wavefronts: float
    bank_conflicts: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    bus_with_payload: float
    bus_against_payload: float
    modelled_clocks: float  # of a multiprocessor, for 32 blocks
    modelled_gb_s_per_sm: float | None

    def budgets(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """For instructions and wavefronts: the budgets, and by what factors they may be passed."""
        if (self.operation, self.cipher) not in BUDGETS:
            streams = KEYSTREAMS.get(self.operation, math.inf)
            return (KEYSTREAM_BUDGET[0] * streams, KEYSTREAM_BUDGET[1] * streams), (KEYSTREAM_SLACK, KEYSTREAM_SLACK)
        instructions, wavefronts = BUDGETS[self.operation, self.cipher]
        extra = TABLE_EXTRA if self.ghash == "table" else (0, 0)
        return (instructions + extra[0], wavefronts + extra[1]), (INSTRUCTION_SLACK, WAVEFRONT_SLACK)

    def limits(self) -> tuple[float, float]:
        budgets, slacks = self.budgets()
        return budgets[0] * slacks[0], budgets[1] * slacks[1]

    def bus_limit(self) -> float:
        """A float32 travels with an exponent of one byte."""
        return MAX_BUS_RATIO + (0.25 if self.operation.endswith("mask float32") else 0)

    def under_aes_128(self, rows: list["Row"]) -> "Row":
        """The same job of the same build."""
        wanted = (self.ghash, self.architecture, self.operation, AES_128)
        return next(row for row in rows if (row.ghash, row.architecture, row.operation, row.cipher) == wanted)

    def misses(self, rows: list["Row"]) -> Iterator[str]:
        job = f"{self.ghash} sm_{self.architecture} {self.operation} {self.cipher}"
        speedup = self.under_aes_128(rows).modelled_clocks / self.modelled_clocks
        if self.cipher == CHACHA and self.modelled_gb_s_per_sm and speedup < MIN_CHACHA_SPEEDUP:
            yield f"{job}: {speedup:.3f} times the rate of {AES_128}, under the limit of {MIN_CHACHA_SPEEDUP}"
        instructions, wavefronts = self.limits()
        for name, value, limit in (
            ("instructions", self.instructions, instructions),
            ("wavefronts", self.wavefronts, wavefronts),
            ("bank conflicts", self.bank_conflicts, 0),
            ("registers", self.registers, MAX_REGISTERS),
            ("spilled bytes", self.spill_bytes, 0),
            ("shared bytes", self.shared_bytes, MAX_SHARED_BYTES),
            ("bus bytes per byte", self.bus_with_payload + self.bus_against_payload, self.bus_limit()),
        ):
            if value > limit:
                yield f"{job}: {value:g} {name}, over the limit of {limit:g}"


def run(*command: str | Path, cwd: str | None = None) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    if result.returncode != 0:
        sys.exit(f"kernel_report: {' '.join(map(str, command))} failed:\n{result.stderr}")
    return result


def basic_blocks(listing: str) -> list[list[Instruction]]:
    """Parses a listing from nvdisasm or cuobjdump."""
    blocks: list[list[Instruction]] = [[]]
    ptx_line = 0
    for line in listing.splitlines():
        if match := re.search(r'//## File "\.nv_debug_ptx_txt.*", line (\d+)', line):
            ptx_line = int(match[1])
        elif match := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", line):
            blocks[-1].append(Instruction(match[1], ptx_line))
            if blocks[-1][-1].name in BLOCK_ENDS:
                blocks.append([])
        elif line.startswith("$__internal"):  # the assembler's own slow paths, which no line of PTX accounts for
            ptx_line = 0
        elif line.startswith(".L_"):
            blocks.append([])
    return [block for block in blocks if block]


def opcodes_of(blocks: list[list[Instruction]]) -> list[str]:
    return [instruction.opcode for block in blocks for instruction in block]


class Worker:
    """One build of the kernel, inside its workload program."""

    def __init__(self, build: Path, tools: Path, form: str, architecture: int) -> None:
        self.form, self.architecture = form, architecture
        self.program = build / "perf" / f"workload_{form}_{architecture}"
        self.softgpu = build / "tests/softgpu/softgpu"
        with tempfile.TemporaryDirectory() as folder:
            run(tools / "cuobjdump", "-xelf", "all", self.program, cwd=folder)
            (cubin,) = (path for path in Path(folder).iterdir() if b"WorkerExit" in path.read_bytes())
            self.blocks = basic_blocks(run(tools / "nvdisasm", "-c", "-gp", cubin).stdout)
            usage = run(tools / "cuobjdump", "-res-usage", cubin).stdout
        self.resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}

        # Line information must not have changed the code. The library may lack this form or architecture.
        library = build / "src/kernels/libhushring_kernels.a"
        listing = run(tools / "cuobjdump", "-sass", "-arch", f"sm_{architecture}", library).stdout
        kernels = (text for text in listing.split("Function : ") if "WorkerExit" in text.partition("\n")[0])
        shipped = opcodes_of(basic_blocks(next(kernels, "").partition("......")[0]))
        if shipped and form == "clmad" and shipped != opcodes_of(self.blocks):
            sys.exit(f"kernel_report: {self.program.name} is not the kernel in {library}")

    def observe(self, *switches: str) -> tuple[dict[str, int], Counter[str], Counter[int]]:
        """What the workload says, softgpu's counters, and its issues for each line of PTX."""
        result = run(self.softgpu, "--profile", "--cache", "", self.program, *switches)
        said = json.loads(result.stdout)
        if said["ghash"] != self.form:
            sys.exit(f"kernel_report: this toolkit cannot build the {self.form} form")
        counters = Counter({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", result.stderr)})
        lines = Counter({int(line): int(issues) for line, issues in re.findall(r" (\d+):(\d+)", result.stderr)})
        return said, counters, lines

    def issued(self, lines: Counter[int]) -> Counter[str]:
        """Warp instructions by opcode."""
        opcodes: Counter[str] = Counter()
        for block in self.blocks:
            # The median, since the assembler moves a few instructions between blocks.
            weight = median_high(lines[instruction.ptx_line] for instruction in block)
            for instruction in block:
                opcodes[instruction.opcode] += weight
        return opcodes

    def measure(self, operation: str, cipher: str, ways: int) -> Row:
        job, _, element = operation.partition(" ")
        switches = ["--job", job, "--ways", str(ways), "--cipher", cipher] + ["--floats"] * (element == "float32")
        inward = job in ("open", "unmask")
        # A run with no chunks has all that is not the chunks' own: the launches, and expanding the key.
        _, idle_counters, idle_lines = self.observe(*switches, "--chunks", "0")
        said, counters, lines = self.observe(*switches, "--chunks", "1")
        conflicts = counters["shared_conflicts"]
        counters -= idle_counters
        opcodes = self.issued(lines - idle_lines)
        warp_blocks = said["bytes"] / 16 / 32

        def count(*prefixes: str) -> float:
            return sum(n for opcode, n in opcodes.items() if opcode.startswith(prefixes)) / warp_blocks

        # softgpu does not count an access that no lane makes, which matters where there are few.
        if not math.isclose(count("LDS", "STS"), counters["shared_accesses"] / warp_blocks, rel_tol=0.03, abs_tol=0.5):
            sys.exit(f"kernel_report: the SASS of {self.program.name} does not match the profile of its PTX")
        instructions = count("")
        wavefronts = (counters["shared_wavefronts"] + counters["global_sectors"] / 4) / warp_blocks
        wide = count("IMAD.WIDE")
        multiplier = (count("IMAD", "IDP") - wide) / 2 + 1.4 * wide
        clocks = max(wavefronts, count(*ALU_OPCODES) / 2, multiplier, 2 * count("CLMAD"), instructions / 4)
        bus = [counters["host_bytes_written"] / said["bytes"], counters["host_bytes_read"] / said["bytes"]]
        gigahertz = GIGAHERTZ.get(self.architecture)
        return Row(
            ghash=self.form,
            architecture=self.architecture,
            operation=operation,
            cipher=cipher,
            instructions=instructions,
            alu_instructions=count(*ALU_OPCODES),
            wavefronts=wavefronts,
            bank_conflicts=conflicts,
            registers=self.resources["REG"],
            spill_bytes=self.resources["STACK"] + self.resources["LOCAL"],
            shared_bytes=said["shared_bytes"],
            bus_with_payload=bus[inward],
            bus_against_payload=bus[not inward],
            modelled_clocks=clocks,
            modelled_gb_s_per_sm=512 / clocks * gigahertz if gigahertz else None,
        )


def table(rows: list[Row]) -> Iterator[str]:
    yield (
        "| GHASH | Arch | Job | Instructions (limit) | On the ALU | Wavefronts (limit) | Conflicts "
        "| Registers | Spilled | Shared | Bus, with / against the payload | Modelled GB/s per SM |"
    )
    yield "|---" * 12 + "|"
    for row in rows:
        instructions, wavefronts = (f" ({limit:.0f})" if limit < math.inf else "" for limit in row.limits())
        rate = f"{row.modelled_gb_s_per_sm:.1f}" if row.modelled_gb_s_per_sm else "-"
        yield (
            f"| {row.ghash} | sm_{row.architecture} | {row.operation} {row.cipher} "
            f"| {row.instructions:.0f}{instructions} | {row.alu_instructions:.0f} | {row.wavefronts:.0f}{wavefronts} "
            f"| {row.bank_conflicts} | {row.registers} | {row.spill_bytes} | {row.shared_bytes} "
            f"| {row.bus_with_payload:.4f} / {row.bus_against_payload:.4f} | {rate} |"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="where the target kernel_profiles was built")
    parser.add_argument("--tools", type=Path, default=ROOT / ".deps/cuda/bin", help="has cuobjdump and nvdisasm")
    parser.add_argument("--ghash", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--arch", nargs="+", type=int, choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--ways", type=int, default=8, help="blocks for each 512 KiB; 8, the default, costs the most")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()

    def measure(build: tuple[str, int]) -> list[Row]:
        worker = Worker(options.build.resolve(), options.tools.absolute(), *build)
        return [worker.measure(operation, cipher, options.ways) for operation, cipher in CIPHER_JOBS + HEAR_JOBS]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = [row for rows in pool.map(measure, product(options.ghash, options.arch)) for row in rows]
    print(
        f"The worker kernel, per 16 bytes of a 512 KiB chunk in {options.ways} ways. Modelled, not measured on a GPU.\n"
    )
    print(*table(rows), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows], indent=2) + "\n")
    misses = [miss for row in rows for miss in row.misses(rows)]
    print("", *(misses or ["Every budget holds."]), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
