#!/usr/bin/env bash
# setup.sh [PACKAGE...]: installs what the build, the tests and the linters need and this machine lacks: Debian packages,
# with any that are named, and pinned wheels into .deps/. Does nothing when all is there. .deps/cuda is the toolkit that
# toolkit.py chooses, and .deps/cuda13 the one that softgpu needs.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(
  g++ cmake ninja-build git python3 python3-venv shellcheck make patchelf pkg-config
  libgcrypt20-dev libcli11-dev nlohmann-json3-dev libibverbs-dev libucx-dev
  libgtest-dev libgmock-dev python3-cryptography-vectors libzstd-dev liblz4-dev
  libssl-dev iproute2 nftables openmpi-bin libopenmpi-dev libmpfr-dev ucx-utils munge "$@"
)
[[ $(uname -m) != x86_64 ]] || packages+=(libipsec-mb-dev)

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "setup: not Debian or Ubuntu, so assuming the equivalents of: ${packages[*]}" >&2
    return
  fi
  local missing=() as_root=() package
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null || ! sudo true; then
      echo "setup: packages are missing. Run this as root, then try again:" >&2
      echo "  apt-get update && apt-get install -y ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

requirements() { sed "s/^nvidia-nccl-cu13/nvidia-nccl-cu$cuda_major/" scripts/requirements.txt; }

install_wheels() {
  # A virtual environment holds its own path, so one that was moved is made again.
  local wanted
  wanted=$(requirements && realpath -m .deps)
  [[ $(cat .deps/installed 2>/dev/null) != "$wanted" || ! -e .deps/cuda13 ]] || return 0
  python3 -m venv --clear .deps/venv
  .deps/venv/bin/pip install --quiet --disable-pip-version-check -r <(requirements)

  # Lay the wheels out as the toolkit that nvcc and CMake expect.
  local nvidia
  nvidia=$(cd .deps && echo venv/lib/python3*/site-packages/nvidia)
  ln -sfn "$nvidia/nccl" .deps/nccl
  ln -sfn "$nvidia/cu13" .deps/cuda13
  ln -sfn lib .deps/cuda13/lib64
  ln -sf libcudart.so.13 .deps/cuda13/lib/libcudart.so

  local toolkit=$nvidia/cu13
  if ((cuda_major == 12)); then
    toolkit=$(python3 -B scripts/toolkit.py .deps/cuda12)
    toolkit=${toolkit%/bin/nvcc}
  fi
  # CMake cannot tell that the same path now leads to another compiler.
  [[ $(readlink .deps/cuda) == "$toolkit" ]] || rm -rf build{,-dev,-asan,-tsan}/{CMakeCache.txt,CMakeFiles}
  ln -sfn "$toolkit" .deps/cuda
  echo "$wanted" >.deps/installed
}

install_packages
cuda_major=$(python3 -B scripts/toolkit.py)
install_wheels
