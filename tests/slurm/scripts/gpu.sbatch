#!/usr/bin/env bash
#SBATCH --job-name="train model"
#SBATCH --gres=gpu:1
#SBATCH --mem=1G
#SBATCH --time=2-00
#SBATCH --qos=normal
#SBATCH --output=gpu.%N.out

set -euo pipefail
echo "$SLURM_JOB_NAME on device $CUDA_VISIBLE_DEVICES"
