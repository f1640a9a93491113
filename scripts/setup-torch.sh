#!/usr/bin/env bash
# setup-torch.sh [cuda|oldest|newest]: installs PyTorch for the tests into .deps/torch or .deps/torch-KIND, unless it is
# there. conda-forge has a build for the CPU alone that is a tenth of PyPI's size, and a CUDA build with PTX for softgpu.
set -euo pipefail
cd "$(dirname "$0")/.."

kind=${1-}
prefix=$(realpath -m .deps)/torch${kind:+-$kind}
case $kind in
  "") release=2.13.0 packages=(python=3.12 "pytorch=$release=cpu_generic*" pytest) ;;
  cuda) release=2.10.0 packages=(python=3.13 "pytorch=$release=cuda129*") ;;
  oldest) release=2.10.0 packages=(python=3.10 "pytorch=$release=cpu_generic*" pytest) ;;
  newest) release=2.16.0 packages=("torch==$release") ;; # conda-forge does not have it
  *) echo "usage: setup-torch.sh [cuda|oldest|newest]" >&2 && exit 2 ;;
esac
wanted="${packages[*]} $prefix" # an environment holds its own path
[[ $(cat "$prefix/installed" 2>/dev/null) != "$wanted" ]] || exit 0

rm -rf "$prefix"
if [[ $kind != newest ]] && command -v micromamba >/dev/null; then
  CONDA_OVERRIDE_CUDA=12.9 micromamba create --quiet --yes --no-pyc --prefix "$prefix" -c conda-forge "${packages[@]}"
elif [[ $kind == cuda ]]; then
  echo "setup-torch: install micromamba first. softgpu cannot run PyPI's PyTorch, which has no PTX." >&2
  exit 1
else
  echo "setup-torch: taking PyTorch $release from PyPI, which is about 5 GB" >&2
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check --no-compile "torch==$release" numpy pytest
fi
echo "$wanted" >"$prefix/installed"
