#!/usr/bin/env bash
# portability.sh [TARGET...]: builds the product and runs the host tests with other compilers and systems. By default:
#   gcc11, gcc, clang   conda-forge's GCC 11 on glibc 2.28, and its newest GCC and Clang
#   debian13            that system's own compiler and libraries, in a chroot
#   aarch64             a cross build of everything, with the host tests under qemu-user
# The last two need Debian and root. The toolchains go into .deps/, and the builds into build-portability/.
# shellcheck disable=SC2317 # the functions are called by the targets' names
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/dependencies.sh
deps=$(realpath .deps)
libraries=(libgcrypt20-dev libcli11-dev nlohmann-json3-dev libibverbs-dev libucx-dev libgtest-dev libgmock-dev libssl-dev
  libzstd-dev liblz4-dev libmpfr-dev)

# build_and_test NAME TARGET CMAKE-OPTION...: TARGET is built beside the host tests.
build_and_test() {
  local build=build-portability/$1
  cmake --preset default -B "$build" --log-level=WARNING -DCMAKE_CUDA_ARCHITECTURES=80-virtual "${@:3}" &&
    cmake --build "$build" --parallel "$(nproc)" --target "$2" host_tests verbs_tests heap_test &&
    ctest --test-dir "$build" -L '^unit/host$' --output-on-failure --progress --no-tests=error -j "$(nproc)" --timeout 600
}

# with_conda NAME C-COMPILER C++-COMPILER PACKAGE...
with_conda() {
  local conda=$deps/portability/$1 oldest=$deps/portability/gcc11
  local shared=(sysroot_linux-64=2.28 libgcrypt-devel libgpg-error cli11 nlohmann_json gtest gmock openssl zstd lz4-c mpfr
    rdma-core)
  conda_environment "$oldest" gxx_linux-64=11 "${shared[@]}" && conda_environment "$conda" "${@:4}" "${shared[@]}" || return
  borrow_from_system "$deps/borrowed"
  # nvcc refuses compilers that are newer than itself, so it gets GCC 11, whose system libraries CMake then links.
  # The precompiled headers look for GoogleTest among the system's.
  CPLUS_INCLUDE_PATH=$conda/include CC=$conda/bin/$2 CXX=$conda/bin/$3 \
    CUDAHOSTCXX=$oldest/bin/x86_64-conda-linux-gnu-g++ \
    LDFLAGS="--sysroot=$oldest/x86_64-conda-linux-gnu/sysroot -L$conda/lib -Wl,-rpath,$conda/lib" \
    build_and_test "$1" wheel_contents -DCMAKE_PREFIX_PATH="$conda;$deps/borrowed" -DCMAKE_IGNORE_PREFIX_PATH="/usr;/" \
    -DCUDAToolkit_rt_LIBRARY=rt -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON
}

gcc11() { with_conda gcc11 x86_64-conda-linux-gnu-{gcc,g++} gxx_linux-64=11; }
gcc() { with_conda gcc x86_64-conda-linux-gnu-{gcc,g++} gxx_linux-64; }
clang() { with_conda clang clang clang++ clangxx; }

# debian_system FOLDER MMDEBSTRAP-ARGUMENT...
debian_system() {
  [[ $(cat "$1/installed" 2>/dev/null) != "$*" ]] || return 0
  scripts/setup.sh mmdebstrap && rm -rf "$1" && mkdir -p "$1" && mmdebstrap --quiet "${@:2}" "$1" && echo "$*" >"$1/installed"
}

debian13() {
  local root=$deps/portability/debian13
  debian_system "$root" --variant=apt trixie \
    --include="g++ cmake ninja-build pkg-config python3 python3-cryptography-vectors libipsec-mb-dev ${libraries[*]}" || return
  # shellcheck disable=SC2016 # for the inner shell
  unshare --mount bash -c 'mkdir -p "$0$PWD" && for folder in "$PWD" /proc /sys /dev; do mount --rbind "$folder" "$0$folder"; done &&
    exec chroot "$0" env -i PATH=/usr/bin "$PWD/scripts/portability.sh" inside-debian13' "$root"
}
inside-debian13() { build_and_test debian13 wheel_contents -DPython3_EXECUTABLE=/usr/bin/python3; }

aarch64() {
  local root=$deps/portability/aarch64 toolkit=$deps/portability/cuda-aarch64
  scripts/setup.sh g++-aarch64-linux-gnu qemu-user || return
  debian_system "$root" --variant=extract --architectures=arm64 bookworm --include="libstdc++-12-dev ${libraries[*]}" || return
  # The links in those packages are absolute.
  find "$root/usr/lib" -lname '/*' -printf '%p\0%l\0' | while IFS= read -rd '' link && IFS= read -rd '' target; do
    ln -sfnr "$root$target" "$link"
  done
  if [[ ! -e $toolkit/lib/libcudart.so ]]; then
    # This machine's compiler, with Arm's runtime and NCCL.
    rm -rf "$toolkit" && cp -al "$(realpath .deps/cuda)" "$toolkit" && rm -r "${toolkit:?}/lib" || return
    grep -E '^nvidia-(cuda-runtime|nccl)' scripts/requirements.txt | xargs .deps/venv/bin/pip install --quiet --no-deps \
      --disable-pip-version-check --platform manylinux_2_27_aarch64 --platform manylinux_2_18_aarch64 \
      --platform manylinux2014_aarch64 --target "$toolkit/arm" || return
    ln -s arm/nvidia/cu13/lib "$toolkit/lib" && ln -s libcudart.so.13 "$toolkit/lib/libcudart.so" || return
  fi
  # CMake gives CUDA's compiling and linking no sysroot. That system's math.h would then come before libstdc++'s.
  CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ CUDAHOSTCXX=aarch64-linux-gnu-g++ \
    CUDAFLAGS=-Xcompiler=--sysroot=$root QEMU_LD_PREFIX=$root \
    build_and_test aarch64 all -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" \
    -DCMAKE_EXE_LINKER_FLAGS="--sysroot=$root" -DCMAKE_FIND_ROOT_PATH="$toolkit" \
    -DCMAKE_FIND_ROOT_PATH_MODE_{PACKAGE,INCLUDE,LIBRARY}=ONLY \
    -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=NEVER -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 \
    -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" -DNCCL_ROOT="$toolkit/arm/nvidia/nccl"
}

(($#)) || set -- gcc11 gcc clang debian13 aarch64
results=() status=0
for target in "$@"; do
  case $target in
    gcc11 | gcc | clang | debian13 | inside-debian13 | aarch64) echo "portability: $target" ;;
    *) echo "portability: there is no target $target" >&2 && exit 2 ;;
  esac
  started=$SECONDS verdict=passed
  ("$target") || verdict=FAILED status=1
  results+=("$(printf '%-10s %s in %d s' "$target" $verdict $((SECONDS - started)))")
done
printf 'portability: %s\n' "${results[@]}"
exit $status
