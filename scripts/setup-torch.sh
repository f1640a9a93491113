#!/usr/bin/env bash
# setup-torch.sh [cuda]: installs PyTorch for the tests into .deps/torch, or .deps/torch-cuda, unless it is there.
# conda-forge has a build for the CPU alone that is a tenth of PyPI's size, and a CUDA build with PTX for softgpu.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ${1-} == cuda ]]; then
  prefix=$(realpath -m .deps)/torch-cuda packages=(python=3.13 'pytorch=2.10.0=cuda129*')
else
  prefix=$(realpath -m .deps)/torch packages=(python=3.12 'pytorch=2.13.0=cpu_generic*' pytest)
fi
wanted="${packages[*]} $prefix" # an environment holds its own path
[[ $(cat "$prefix/installed" 2>/dev/null) != "$wanted" ]] || exit 0

rm -rf "$prefix"
if command -v micromamba >/dev/null; then
  CONDA_OVERRIDE_CUDA=12.9 micromamba create --quiet --yes --no-pyc --prefix "$prefix" -c conda-forge "${packages[@]}"
elif [[ ${1-} == cuda ]]; then
  echo "setup-torch: install micromamba first. softgpu cannot run PyPI's PyTorch, which has no PTX." >&2
  exit 1
else
  echo "setup-torch: there is no micromamba, so taking PyTorch from PyPI, which is about 5 GB" >&2
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check --no-compile torch==2.13.0 numpy pytest
fi
echo "$wanted" >"$prefix/installed"
