#!/usr/bin/env bash
# From the checkout, with its environment active:
#   INTERFACE=eth0 sbatch --nodes 2 launch/slurm.sh qwen3-14b two-nodes mine.yaml
# SIGTERM comes 15 minutes before the time limit, and the run saves. Submit it again to go on.
#SBATCH --job-name=longtrail
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@900
#SBATCH --open-mode=append
set -euo pipefail
: "${INTERFACE:?set it to the network interface between the nodes}"

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR NODES=$SLURM_JOB_NUM_NODES
# shellcheck disable=SC2016  # Each node expands its own number.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit \
  bash -c 'NODE_RANK=$SLURM_NODEID exec launch/multi_node.sh "$@"' longtrail "$@"
