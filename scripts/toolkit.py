"""Chooses a CUDA toolkit whose code the installed driver can run. CUDA 13's needs driver 580.

toolkit.py          prints its major version: CUDA_MAJOR, else 12 beside an older driver, else 13
toolkit.py FOLDER   prints the path of an nvcc 12: the machine's own, else one that it fetches into the folder
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# PyPI has no nvcc before 13.
CUDA_12_PACKAGES = ["cuda-version=12.9", "cuda-nvcc-impl", "cuda-cudart-static", "cuda-nvtx-dev", "cuda-cuobjdump"]


def major_version() -> int:
    if chosen := os.environ.get("CUDA_MAJOR", "").strip():
        if chosen not in ("12", "13"):
            sys.exit(f"CUDA_MAJOR is {chosen!r}, and must be 12 or 13")
        return int(chosen)
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 13
    return 12 if 0 < version.value < 13000 else 13


def own_compiler(newest: int) -> Path | None:
    """The machine's first nvcc from 12 to `newest`."""
    on_path = [Path(found) for folder in os.get_exec_path() if (found := shutil.which("nvcc", path=folder))]
    for nvcc in [*on_path, *sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))]:
        release = re.search(
            r"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        )
        if release and 12 <= int(release[1]) <= newest:
            return nvcc.resolve()
    return None


def fetch_cuda_12(folder: Path) -> Path:
    nvcc = folder.resolve() / "bin/nvcc"
    if nvcc.exists():
        return nvcc
    if not shutil.which("micromamba"):
        sys.exit(
            "Hushring needs CUDA 12's nvcc here, since CUDA 13's code needs driver 580. Put one on the path, or "
            "install micromamba, which then fetches one. CUDA_MAJOR=13 builds for other machines."
        )
    create = ["micromamba", "create", "--quiet", "--yes", "-c", "conda-forge", "--prefix", str(nvcc.parents[1])]
    subprocess.run([*create, *CUDA_12_PACKAGES], check=True, stdout=sys.stderr)
    return nvcc


if __name__ == "__main__":
    print((own_compiler(12) or fetch_cuda_12(Path(sys.argv[1]))) if sys.argv[1:] else major_version())
