"""The wheel's build backend: scikit-build-core's, with a CUDA compiler whose code the installed driver can run."""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import toolkit
from scikit_build_core import build as base

CUDA_13_WHEELS = re.compile(r"^nvidia-(?:cuda-(?:nvcc|crt|runtime|cccl)|nvvm|nvtx)==\S+", re.MULTILINE)

build_sdist = base.build_sdist
get_requires_for_build_sdist = base.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = base.prepare_metadata_for_build_wheel


def own_compiler() -> str | Path | None:
    return os.environ.get("CUDACXX") or toolkit.own_compiler(toolkit.major_version())


def compiler_from_wheels() -> Path:
    for root in (Path(folder, "nvidia/cu13") for folder in sys.path):
        if (root / "bin/nvcc").exists():
            # Wheels hold no links, and nvcc and CMake expect these.
            for link, target in (("lib64", "lib"), ("lib/libcudart.so", "libcudart.so.13")):
                if not (root / link).exists():
                    (root / link).symlink_to(target)
            return root / "bin/nvcc"
    sys.exit("Hushring needs nvcc 12 or later: set CUDACXX, or let pip fetch it by building in isolation")


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    needed = not own_compiler() and toolkit.major_version() == 13
    wheels = CUDA_13_WHEELS.findall(Path(__file__).with_name("requirements.txt").read_text()) if needed else []
    return [*base.get_requires_for_build_wheel(config_settings), *wheels]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        nvcc = own_compiler()
        if not nvcc:
            nvcc = (
                compiler_from_wheels() if toolkit.major_version() == 13 else toolkit.fetch_cuda_12(Path(scratch, "12"))
            )
        os.environ["CUDACXX"] = str(nvcc)
        return str(base.build_wheel(wheel_directory, config_settings, metadata_directory))
