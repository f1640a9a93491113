#!/usr/bin/env bash
# under-seeds.sh ON_GPU SEEDS PROGRAM...: runs a CUDA program on softgpu under so many schedules. They count up from
# FIRST_SEED.
set -euo pipefail

on_gpu=$1 seeds=$2 first=${FIRST_SEED-100}
shift 2
for ((seed = first; seed < first + seeds; ++seed)); do
  if ! log=$(ON_GPU=softgpu "$on_gpu" --fatal-stall --seed "$seed" -- "$@" 2>&1); then
    printf '%s\nfailed under seed %d\n' "$log" "$seed"
    exit 1
  fi
  grep -E '^\[  PASSED  \] [1-9]' <<<"$log" | sed "s/^/seed $seed: /"
done
echo "passed under $seeds seeds in $SECONDS s"
