#!/usr/bin/env bash
#SBATCH --job-name=rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains on two nodes of eight GPUs, and goes on by itself after a lost node, a preemption or the time limit.
# Usage, from the checkout: sbatch launch/slurm_two_nodes.sh [CONFIG] [key.path=value ...] [--resume]
# It has not been run under Slurm, nor on a GPU. See docs/machines.md.
set -u
checkout=${RLHF_CHECKOUT:-${SLURM_SUBMIT_DIR:?Start this script with sbatch.}} # Slurm runs a copy of this file
if [[ ! -f $checkout/launch/common.sh ]]; then
    echo "$checkout is not the checkout. Submit from there, or set RLHF_CHECKOUT." >&2
    exit 2
fi
source "$checkout/launch/common.sh"

take_positional 1 "$@"
shift "${#positional[@]}"
config=${positional[0]:-$checkout/configs/grpo-7b-8gpu.yaml}
require_deepspeed

# Slurm signals the ranks 15 minutes before the time limit, and they save their step. A requeued job keeps its
# id, by which the run knows its own folder and resumes. --wait ends a frozen rank once the others have gone.
srun --wait=120 rlhf train "$config" "output_dir=runs/slurm-$SLURM_JOB_ID" "$@"
status=$?

case $status in
0 | 2 | 3) exit "$status" ;; # done, bad input, or stopped by a guard: another attempt would end alike
esac
if ((${SLURM_RESTART_COUNT:-0} >= ${RLHF_MAX_REQUEUES:-10})); then
    echo "The run ended with status $status, after ${SLURM_RESTART_COUNT:-0} requeues. Raise RLHF_MAX_REQUEUES for more." >&2
else
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
