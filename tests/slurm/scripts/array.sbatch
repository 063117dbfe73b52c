#!/bin/bash
#SBATCH -J align
#SBATCH --array=1-6%2
#SBATCH -o logs/%x_%A_%a.out
#SBATCH -t 30

sample=$(sed -n "${SLURM_ARRAY_TASK_ID}p" samples.txt)
echo "$sample is $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT in $SLURM_ARRAY_JOB_ID"
