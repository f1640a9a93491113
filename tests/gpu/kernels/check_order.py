"""check_order.py CUOBJDUMP BINARY...: the worker's machine code has the accesses and fences that
docs/internals/kernels.md argues from, on every architecture in the binaries. softgpu would run it just as well without
them."""

import re
import subprocess
import sys
from collections import defaultdict

LINE = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)
LOADS, STORES, ATOMICS = {"LDG", "LD", "LDGSTS"}, {"STG", "ST"}, {"ATOMG", "ATOM", "RED", "REDG"}
GPU, SYSTEM, SEQUENTIAL = "MEMBAR.ALL.GPU", "MEMBAR.ALL.SYS", "MEMBAR.SC.SYS"

# What each fence is for: what comes last before it, the fence, and what comes first after it.
FENCES = {
    "passing on the host's count": ("acquire", GPU, "max64"),
    "passing on a permit": ("add32", GPU, "add64"),
    "starting a job, against a cancel": ("store64", SEQUENTIAL, "barrier"),
    "a line before its LL128 flag": ("store64", SYSTEM, "store64"),
    "finishing a job": ("barrier", SYSTEM, "store64"),
    "counting a group as gone": ("add32", GPU, "add32"),
    "clearing the sweeper's word": ("store32", SYSTEM, "store32"),
}


class Kernel:
    def __init__(self, listing):
        lines = LINE.findall(listing)
        self.opcodes = [opcode for _, _, opcode, _ in lines]
        index = {int(address, 16): i for i, (address, *_) in enumerate(lines)}
        self.later, self.earlier = defaultdict(list), defaultdict(list)
        for i, (_, guard, opcode, operands) in enumerate(lines):
            name = opcode.partition(".")[0]
            # A call is stepped over: no function that is called has a fence.
            ends = name in ("BRA", "EXIT", "RET") and not guard and "," not in operands
            targets = [] if ends or i + 1 == len(lines) else [i + 1]
            if name == "BRA":
                targets.append(index[int(operands.split()[-1], 16)])
            for target in targets:
                self.later[i].append(target)
                self.earlier[target].append(i)

    def event(self, i):
        """What the instruction is to the memory model, if anything."""
        name, *modifiers = self.opcodes[i].split(".")
        bits = next((size for size in ("U8", "U16", "64", "128") if size in modifiers), "32").removeprefix("U")
        if name in LOADS:
            rest = (opcode for opcode in self.opcodes[i + 1 : i + 9] if opcode.startswith(("CCTL", "LDG", "MEMBAR")))
            return "acquire" if next(rest, "") == "CCTL.IVALL" else "load"
        if name in STORES:
            return "store" + bits
        if name in ATOMICS:
            return modifiers[1].lower() + bits
        return {"BAR": "barrier", "MEMBAR": self.opcodes[i]}.get(name)

    def nearest(self, start, edges):
        """The first event on each path from an instruction."""
        events, seen, pending = set(), set(), list(edges[start])
        while pending:
            if (i := pending.pop()) in seen:
                continue
            seen.add(i)
            if event := self.event(i):
                events.add(event)
            else:
                pending += edges[i]
        return events

    def faults(self):
        first_barrier = next(i for i in range(len(self.opcodes)) if self.event(i) == "barrier")
        for i, opcode in enumerate(self.opcodes):
            reads_aes_table = opcode == "LDG.E.CONSTANT" and i < first_barrier
            if opcode.partition(".")[0] in LOADS | STORES and "STRONG.SYS" not in opcode and not reads_aes_table:
                yield f"{opcode} is not a strong access at system scope"

        fences = [
            (self.nearest(i, self.earlier), opcode, self.nearest(i, self.later))
            for i, opcode in enumerate(self.opcodes)
            if opcode.startswith("MEMBAR")
        ]
        for purpose, (before, fence, after) in FENCES.items():
            if not any(before in earlier and fence == opcode and after in later for earlier, opcode, later in fences):
                yield f"no {fence} between {before} and {after}, for {purpose}"
        # The host and NCCL's kernel, in its own domain, are outside the GPU's scope. Only workers use atomics.
        for _, opcode, later in fences:
            if not opcode.endswith(".SYS") and any(event.startswith(("store", "barrier")) for event in later):
                yield f"{opcode} is too narrow for what follows it: {sorted(later)}"


def workers(cuobjdump, binary):
    listing = subprocess.run([cuobjdump, "-sass", binary], capture_output=True, text=True, check=True).stdout
    for architecture, code in re.findall(r"code for (sm_\d+)(.*?)(?=code for sm_|\Z)", listing, re.DOTALL):
        for function in code.split("Function : "):
            if "WorkerExit" in function.partition("\n")[0]:
                yield architecture, Kernel(function)


def main(cuobjdump, *binaries):
    faults = []
    for binary in binaries:
        found = list(workers(cuobjdump, binary))
        assert found, f"{binary} has no machine code of the worker"
        for architecture, kernel in found:
            accesses = sum("STRONG.SYS" in opcode for opcode in kernel.opcodes)
            fences = sum(opcode.startswith("MEMBAR") for opcode in kernel.opcodes)
            print(f"{binary}, {architecture}: {accesses} strong accesses and {fences} fences")
            faults += (f"{binary}, {architecture}: {fault}" for fault in kernel.faults())
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
