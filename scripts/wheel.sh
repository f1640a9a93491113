#!/usr/bin/env bash
# wheel.sh [12] [13]: builds a manylinux_2_28 wheel into dist/ for the drivers of each CUDA release, by default both.
# CUDAARCHS chooses the GPUs, as in CUDAARCHS="90-real;80-virtual".
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/dependencies.sh
deps=$(realpath .deps) machine=$(uname -m)
platform=linux-${machine/x86_64/64} conda=$deps/manylinux

conda_environment "$conda" "gxx_$platform=11" "sysroot_$platform=2.28" libgcrypt-devel libgpg-error cli11 nlohmann_json
borrow_from_system "$deps/borrowed"
python3 -m venv "$deps/wheel-tools"
PATH=$deps/wheel-tools/bin:$PATH
export PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet auditwheel==6.8.2 patchelf==0.19.3.0 scikit-build-core==1.2.1 wheel==0.45.1

export CC=$conda/bin/$machine-conda-linux-gnu-gcc CXX=$conda/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX CMAKE_PREFIX_PATH=$conda:$deps/borrowed
# RHEL 8's libstdc++ is GCC 8's. The version scripts keep our copy private.
export LDFLAGS="-static-libstdc++ -Wl,--as-needed,-rpath-link,$conda/lib"

(($#)) || set -- 12 13
for major in "$@"; do
  case $major in
    12) CUDACXX=$(PYTHONPATH=scripts python -Bc 'from toolkit import *; print(fetch_cuda_12(Path(".deps/cuda12")))') ;;
    13) CUDACXX=$(realpath "$deps/cuda13")/bin/nvcc ;;
    *) echo "wheel.sh: $major is neither 12 nor 13" >&2 && exit 2 ;;
  esac
  work=$PWD/build-wheel/cu$major
  rm -rf "$work/plain" "$work/repaired"
  CUDACXX=$CUDACXX pip wheel --no-build-isolation --config-settings build-dir="$work" --wheel-dir "$work/plain" \
    --config-settings cmake.define.CMAKE_IGNORE_PREFIX_PATH="/usr;/" --config-settings cmake.define.HUSHRING_MPI=OFF .
  LD_LIBRARY_PATH=$conda/lib auditwheel repair --plat "manylinux_2_28_$machine" --only-plat \
    --wheel-dir "$work/repaired" "$work"/plain/*.whl
  python -B scripts/wheel_sbom.py "$work"/repaired/*.whl "$conda" "$CUDACXX" dist
done
