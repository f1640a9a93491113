# shellcheck shell=bash
# For wheel.sh and portability.sh, whose compilers have system headers of their own and must not see /usr/include.

# conda_environment FOLDER PACKAGE...: installs those from conda-forge, unless they are there.
conda_environment() {
  [[ $(cat "$1/installed" 2>/dev/null) != "$*" ]] || return 0
  command -v micromamba >/dev/null || { echo "${0##*/} needs micromamba, for conda-forge's compilers" >&2 && return 1; }
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" -c conda-forge "${@:2}" && echo "$*" >"$1/installed"
}

# borrow_from_system FOLDER: a prefix with the parts of this system that conda-forge lacks, and the older headers of the
# two libraries that are loaded at run time.
borrow_from_system() {
  mkdir -p "$1/include" "$1/lib"
  local name
  for name in /usr/include/{infiniband,rdma,ucm,ucp,ucs,uct,intel-ipsec-mb.h}; do
    [[ ! -e $name ]] || ln -sfn "$name" "$1/include/"
  done
  for name in /usr/lib{,/x86_64-linux-gnu}/libIPSec_MB.so*; do
    [[ ! -e $name ]] || ln -sfn "$name" "$1/lib/"
  done
}
