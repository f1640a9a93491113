#!/usr/bin/env bash
# compat.sh [TARGET...]: tests a finished build on other releases of NCCL, and a build by another CUDA toolkit.
#   2.29.7, 2.21.5-cu12   a release's wheel for CUDA 13, or for CUDA 12
#   cuda-12.0             the products, built by that toolkit from conda-forge
# By default: the newest wheel of each minor release from 2.18, for both, and the oldest toolkit. All go into
# .deps/. SOAK=1 runs every scenario of the escort, and not only the chief ones.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly oldest_minor=18 first_escorted_minor=28
deps=$(realpath .deps)
pip=("$deps/venv/bin/pip" --disable-pip-version-check)
scenarios='(pageable_copy|free|graph|broadcast_late_root|send_late_receiver|nonblocking_comm|abort|undisturbed|free_before_and_after_launch)\.'
[[ ${SOAK-} != 1 ]] || scenarios=

# newest_wheels cu12|cu13: the last release of each minor release.
newest_wheels() {
  "${pip[@]}" index versions "nvidia-nccl-$1" 2>/dev/null | sed -n 's/^Available versions: //p' | tr -s ', ' '\n' |
    sort -rV | awk -F. -v oldest=$oldest_minor '($1 > 2 || $2 >= oldest) && !seen[$1, $2]++' | tac | sed "s/$/-$1/" |
    grep . || { echo "compat: pip found no release of nvidia-nccl-$1" >&2 && return 1; }
}

# test_release VERSION: runs the checks that every release must pass, on the NCCL that the loader finds.
test_release() {
  EXPECTED_NCCL=$1 "$deps/venv/bin/python" -B -m pytest -q -p no:cacheprovider tests/fronts/nccl/test_release.py
}

test_wheel() (
  version=${1%-cu*} cuda=13
  [[ $1 != *-cu* ]] || cuda=${1##*-cu}
  wheel=$deps/nccl-$version-cu$cuda
  [[ -d $wheel/nvidia/nccl/lib ]] ||
    "${pip[@]}" install --quiet --no-deps --no-cache-dir --target "$wheel" "nvidia-nccl-cu$cuda==$version" || exit
  export LD_LIBRARY_PATH=$wheel/nvidia/nccl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export EXPECTED_NCCL=${version%.post*} EXPECTED_NCCL_CUDA=$cuda
  test_release "$EXPECTED_NCCL" || exit
  IFS=. read -r _ minor _ <<<"$version"
  ((minor < first_escorted_minor)) || ctest --preset default --progress -R "^escort\.hazard\.$scenarios"
)

# The device engine starts only once its kernels have passed their known-answer test.
test_toolkit() (
  toolkit=$deps/$1 build=build-$1
  command -v micromamba >/dev/null || { echo "compat: $1 needs micromamba" >&2 && exit 1; }
  [[ -x $toolkit/bin/nvcc ]] || micromamba create --yes --prefix "$toolkit" -c conda-forge \
    "cuda-version=${1#cuda-}" cuda-nvcc-impl cuda-cudart-static >/dev/null || exit
  # NVTX is only headers, and not every toolkit's are packaged. None of the others beside ours may be seen.
  mkdir -p "$toolkit/nvtx" && ln -sfn "$deps/cuda/include/nvtx3" "$toolkit/nvtx/nvtx3"
  cmake -G Ninja -B "$build" --log-level=WARNING -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" \
    -DNVTX_INCLUDE_DIR="$toolkit/nvtx" \
    -DCMAKE_CUDA_ARCHITECTURES=80 -DCMAKE_CXX_FLAGS_RELEASE=-O2 -DHUSHRING_PRECOMPILE=ON || exit
  cmake --build "$build" --parallel "$(nproc)" || exit
  PRODUCT_DIR=$PWD/$build test_release "$(sed -n 's/^nvidia-nccl-cu13==//p' scripts/requirements.txt)"
)

targets=("$@")
if ((!$#)); then
  wheels=$(newest_wheels cu13 && newest_wheels cu12)
  mapfile -t targets <<<"$wheels"
  targets+=(cuda-12.0)
fi

results=() status=0
for target in "${targets[@]}"; do
  echo "compat: $target"
  started=$SECONDS verdict=passed
  if [[ $target == cuda-* ]]; then test_toolkit "$target"; else test_wheel "$target"; fi || verdict=FAILED status=1
  results+=("$(printf '%-20s %s in %d s' "$target" $verdict $((SECONDS - started)))")
done
printf 'compat: %s\n' "${results[@]}"
exit $status
