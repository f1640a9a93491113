#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8
#
# sbatch docker/slurm.sh COMMAND...: runs the command on every GPU, under a key that is made for the job and kept only in
# its nodes' memory. Then it reports whether the job was sealed.
set -euo pipefail

each_node=(srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)
folder=$(mktemp --dry-run "/dev/shm/hushring-$SLURM_JOB_ID-XXXXXXXXXX")
trap '"${each_node[@]}" rm -rf "$folder"' EXIT

# sbcast, standard input and the environment all cross the network in clear. So the key travels in a MUNGE credential,
# which is encrypted with the cluster's own key, and which only this user can open, once on each node.
credential=$(hushring keygen | munge --cipher=aes256 --restrict-uid="$(id -u)")
# shellcheck disable=SC2016 # for the inner shell
"${each_node[@]}" bash -euo pipefail -c \
  'mkdir -m 700 "$1" && unmunge --metadata=/dev/null <<<"$2" | hushring keygen --stdin "$1/job.key"' - "$folder" "$credential"

stats=$PWD/hushring-$SLURM_JOB_ID
mkdir -p "$stats"
HUSHRING_KEY_FILE=$folder/job.key HUSHRING_STATS_FILE=${stats//%/%%}/%h-%p.json srun hushring run -- "$@"
hushring report "$stats"
