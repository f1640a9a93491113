"""Where the sources and the build are. ctest names the build in BUILD_DIR."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()

# With PRODUCT_DIR the command is that of another build, and `hushring run` then takes that build's plugin.
HUSHRING = Path(os.environ.get("PRODUCT_DIR", BUILD)) / "bin/hushring"
PERF = BUILD / "bin/hushring-perf"
PLUGIN = BUILD / "lib/libnccl-net-hushring.so"
ENV_PLUGIN, GUARD = BUILD / "lib/libnccl-env.so", BUILD / "lib/libhushring-guard.so"
LIBRARY = BUILD / "lib/libhushring.so"

TEST_BIN, TEST_LIB = BUILD / "tests/bin", BUILD / "tests/lib"
ON_GPU = TEST_BIN / "on-gpu"  # see on-gpu.sh
LOGGER = TEST_LIB / "libplugin_logger.so"
