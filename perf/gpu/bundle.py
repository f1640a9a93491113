"""Packs gpu-check and its programs for a machine that has a GPU's driver and no network."""

import argparse
import lzma
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = "hushring-gpu-check"
LIMIT = 50 << 20
PROGRAMS = [
    "bin/hushring",
    "bin/hushring-perf",
    "lib/hushring-copy-helper",
    "lib/libhushring-guard-core.so",
    "lib/libhushring-guard.so",
    "lib/libhushring.so.0",
    "lib/libnccl-env.so",
    "lib/libnccl-net-hushring.so",
    "perf/helper-probe",
    "perf/kernel-bench",
    "perf/nccl-pair",
    "tests/bin/api_device_tests",
    "tests/bin/hazards",
    "tests/bin/helper_test",
    "tests/bin/kernel_tests",
    "tests/bin/kernel_tests_table",
]
GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so")
CXX_RUNTIME = re.compile(r"lib(stdc\+\+|gcc_s)\.so")

# A fat binary is a header and then entries, each with the code for one architecture.
FATBIN_MAGIC = 0xBA55ED50
FATBIN_HEADER = struct.Struct("<IHHQ")  # magic, version, its own size, the entries' size
ENTRY_HEADER = struct.Struct("<H2xIQ12xI")  # kind, its own size, the payload's size, architecture
PTX = 1


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prune_section(section: memoryview, wanted: Collection[str]) -> set[str]:
    """Drops the other architectures, and returns those that it kept. Nothing moves, and zeros compress away."""
    found = set()
    start = 0
    while start < len(section):
        magic, version, header_size, size = FATBIN_HEADER.unpack_from(section, start)
        if magic != FATBIN_MAGIC:
            raise ValueError("the library's device code is in an unknown format")
        entries = section[start + header_size :][:size]
        kept, at = b"", 0
        while at < size:
            kind, own_size, payload_size, number = ENTRY_HEADER.unpack_from(entries, at)
            if (name := f"{'compute' if kind == PTX else 'sm'}_{number}") in wanted:
                kept += entries[at:][: own_size + payload_size]
                found.add(name)
            at += own_size + payload_size
        if kept:  # an empty fat binary may not be a valid one
            entries[:] = kept.ljust(size, b"\0")
            FATBIN_HEADER.pack_into(section, start, magic, version, header_size, len(kept))
        start += header_size + size
    return found


def add_nccl(source: Path, folder: Path, architectures: list[str]) -> None:
    folder.mkdir()
    library = folder / "libnccl.so.2"
    output_of("strip", "--strip-debug", "-o", library, source / "lib" / library.name)
    image = memoryview(bytearray(library.read_bytes()))
    found: set[str] = set()
    for offset, size in re.findall(r"nv_(?:rel)?fatbin +\w+ +\w+ (\w+) (\w+)", output_of("readelf", "-SW", library)):
        found |= prune_section(image[int(offset, 16) :][: int(size, 16)], architectures)
    if missing := set(architectures) - found:
        sys.exit(f"bundle: this NCCL has no code for {', '.join(sorted(missing))}")
    library.write_bytes(image)
    (folder / "architectures").write_text(" ".join(architectures) + "\n")
    for licence in source.resolve().parents[1].glob("nvidia_nccl*/licenses/*"):
        shutil.copy(licence, folder)


def add_programs(build: Path, folder: Path) -> None:
    for program in PROGRAMS:
        (folder / program).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / program, folder / program)
    shutil.copytree(build / "tests/softgpu/lib", folder / "tests/softgpu/lib", symlinks=True)
    shutil.copy(build / "tests/softgpu/softgpu", folder / "tests/softgpu")
    shutil.copy(ROOT / "perf/gpu/gpu-check.sh", folder / "gpu-check")
    shutil.copy(ROOT / "perf/gpu/ddp_pair.py", folder)
    shutil.copy(ROOT / "LICENSE", folder)

    needed = output_of("ldd", *(build / program for program in [*PROGRAMS, "tests/softgpu/lib/libsoftgpu.so"]))
    for name, path in set(re.findall(r"(\S+) => (/.*) \(", needed)):
        if not GLIBC.match(name) and not name.startswith(("libnccl", "libhushring")):
            place = folder / ("spare" if CXX_RUNTIME.match(name) else "carried")
            place.mkdir(exist_ok=True)
            shutil.copy(path, place / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--nccl", type=Path, default=ROOT / ".deps/nccl", help="has lib/libnccl.so.2")
    parser.add_argument("--arch", nargs="*", default=["sm_90"], help="NCCL's code to keep; none leaves NCCL out")
    parser.add_argument("--output", type=Path, help=f"BUILD/{NAME}.tar.xz")
    options = parser.parse_args()
    output = options.output or options.build / f"{NAME}.tar.xz"

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / NAME
        add_programs(options.build, folder)
        if options.arch:
            add_nccl(options.nccl, folder / "nccl", options.arch)
        # The programs hold the same kernels, which a long window stores once.
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 32 << 20}]
        with lzma.open(output, "w", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(folder, NAME)
    size = output.stat().st_size
    if size > LIMIT:
        output.unlink()
        sys.exit(f"bundle: {size / 2**20:.1f} MiB is over the limit of {LIMIT >> 20}; keep fewer architectures")
    nccl = f"NCCL for {' '.join(options.arch)}" if options.arch else "no NCCL"
    print(f"{output}: {size / 2**20:.1f} MiB, with {nccl}. Unpack it and run {NAME}/gpu-check.")


if __name__ == "__main__":
    main()
