#!/usr/bin/env bash
# on-gpu [SOFTGPU SWITCHES] -- PROGRAM...: runs a CUDA program on the real GPUs if there are as many as --gpus asks for,
# else on softgpu --strict, and says which. ON_GPU=softgpu chooses the latter; ON_GPU=real refuses it, with status 77,
# as does a machine that is not x86-64.
set -euo pipefail

switches=() wanted=1
while [[ $1 != -- ]]; do
  [[ $1 != --gpus ]] || wanted=$2
  switches+=("$1")
  shift
done
shift

gpus=()
if [[ ${ON_GPU-} != softgpu ]] && names=$(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null); then
  mapfile -t gpus <<<"$names"
fi
if ((${#gpus[@]} >= wanted)); then
  echo "running on a real GPU: ${gpus[0]}" >&2
  exec "$@"
fi
if [[ ${ON_GPU-} == real || $(uname -m) != x86_64 ]]; then
  echo "skipped: needs $wanted real GPUs, and there are ${#gpus[@]}" >&2
  exit 77
fi
echo "running on softgpu --strict, which emulates a GPU on the CPU" >&2
softgpu=$(dirname "$0")/../softgpu
exec "$softgpu/softgpu" --strict --cache "$softgpu/cache" "${switches[@]}" "$@"
