#!/usr/bin/env bash
# The eight-GPU config on two nodes. Submit it from a folder that both share: sbatch examples/scaling/two_nodes.sbatch
# The same job again resumes. It has not been run under Slurm: see docs/scaling.md.
#SBATCH --job-name=etude
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
set -euo pipefail

run=runs/gsm8k-7b
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
trap 'touch "$run/STOP"' USR1  # a quarter of an hour before the time is up: finish the step, and save

srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$first:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m etude train examples/scaling/eight_gpus.yaml run.dir="$run" &
wait $! || wait $!  # the signal ends the first wait
