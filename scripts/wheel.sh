#!/usr/bin/env bash
# Builds dist/hushring-*.whl with the pinned toolkit, bundles the libraries that a plain Linux lacks, and tries it in an
# empty environment. CUDAARCHS chooses the GPUs, as in CUDAARCHS="90-real;80-virtual".
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build-wheel

python3 -m venv "$work/tools"
PATH=$work/tools/bin:$PATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 CUDACXX=${CUDACXX:-$PWD/.deps/cuda/bin/nvcc}
pip install --quiet auditwheel==6.8.2 patchelf==0.19.3.0 scikit-build-core==1.2.1
rm -rf "$work/plain" "$work/repaired" "$work/trial"
pip wheel --no-build-isolation --config-settings build-dir="$work" --wheel-dir "$work/plain" .
auditwheel repair --wheel-dir "$work/repaired" "$work"/plain/*.whl

python3 -m venv "$work/trial"
(
  cd "$work/trial"
  bin/pip install --quiet --no-index "$work"/repaired/*.whl
  bin/hushring keygen job.key
  export HUSHRING_KEY_FILE=job.key NCCL_SOCKET_IFNAME='=lo'
  bin/hushring run -- bin/python -c 'import hushring; hushring.enable(); print("hushring", hushring.version())'
  bin/python -c 'import ctypes, hushring; hushring.enable(); ctypes.CDLL("libhushring-guard.so").hushring_guard_covers'
  { bin/hushring doctor || true; } | grep 'copy helper is' # which it says only of a file that may be run
  bin/hushring-perf allreduce -b 1M -e 1M
)
mkdir -p dist
cp -v "$work"/repaired/*.whl dist
