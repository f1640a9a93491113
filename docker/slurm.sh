#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8
#
# sbatch docker/slurm.sh COMMAND...: runs the command on every GPU, under a key that lasts as long as the job.
set -euo pipefail

# Not HUSHRING_KEY: srun would send the environment to the other nodes in clear. Every node must see this folder, and
# the key is only as secret as that file system and its traffic.
folder=$(mktemp -d "$HOME/.hushring-$SLURM_JOB_ID-XXXXXX")
trap 'rm -r "$folder"' EXIT
export HUSHRING_KEY_FILE=$folder/job.key
hushring keygen "$HUSHRING_KEY_FILE"

srun hushring run -- "$@"
