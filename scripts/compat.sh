#!/usr/bin/env bash
# compat.sh [RELEASE...]: runs the escort's scenarios on other releases of NCCL, by default one of each minor release
# that HUSHRING_ENGINE=auto trusts. It installs their wheels into .deps/, and needs a finished build.
set -euo pipefail
cd "$(dirname "$0")/.."

releases=("$@")
((${#releases[@]})) || releases=(2.28.9 2.29.7 2.30.7 2.31.2 2.32.7)

failed=()
for release in "${releases[@]}"; do
  wheel=$PWD/.deps/nccl-$release
  [[ -d $wheel/nvidia/nccl/lib ]] ||
    .deps/venv/bin/pip install --quiet --disable-pip-version-check --no-deps --target "$wheel" "nvidia-nccl-cu13==$release"
  echo "NCCL $release"
  LD_LIBRARY_PATH=$wheel/nvidia/nccl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} EXPECTED_NCCL=$release \
    ctest --preset default --progress -R '^escort\.(hazard\.|two_variables)' || failed+=("$release")
done
if ((${#failed[@]})); then
  echo "compat: failed on NCCL ${failed[*]}" >&2
  exit 1
fi
echo "compat: passed on NCCL ${releases[*]}"
