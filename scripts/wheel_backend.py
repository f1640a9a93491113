"""The wheel's build backend: scikit-build-core's, with a CUDA compiler fetched where the machine has none."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build as base

OLDEST_CUDA = 12
TOOLKIT = re.compile(r"^nvidia-(?:cuda-(?:nvcc|crt|runtime|cccl)|nvvm|nvtx)==\S+", re.MULTILINE)

build_sdist = base.build_sdist
get_requires_for_build_sdist = base.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = base.prepare_metadata_for_build_wheel


def has_compiler() -> bool:
    if os.environ.get("CUDACXX"):
        return True
    if not shutil.which("nvcc"):
        return False
    release = re.search(r"release (\d+)", subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout)
    return release is not None and int(release[1]) >= OLDEST_CUDA


def use_fetched_compiler() -> None:
    for toolkit in (Path(folder, "nvidia/cu13") for folder in sys.path):
        if (toolkit / "bin/nvcc").exists():
            # Wheels hold no links, and nvcc and CMake expect these.
            for link, target in (("lib64", "lib"), ("lib/libcudart.so", "libcudart.so.13")):
                if not (toolkit / link).exists():
                    (toolkit / link).symlink_to(target)
            os.environ["CUDACXX"] = str(toolkit / "bin/nvcc")
            return
    sys.exit(f"Hushring needs nvcc {OLDEST_CUDA} or later: set CUDACXX, or let pip fetch it by building in isolation")


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    toolkit = [] if has_compiler() else TOOLKIT.findall(Path(__file__).with_name("requirements.txt").read_text())
    return [*base.get_requires_for_build_wheel(config_settings), *toolkit]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    if not has_compiler():
        use_fetched_compiler()
    return str(base.build_wheel(wheel_directory, config_settings, metadata_directory))
