#!/bin/bash
#SBATCH --job-name=hello
#SBATCH --time=10:00
#SBATCH --output=%x-%j.out
#SBATCH --partition=short
#SBATCH --account=lab
#SBATCH --mail-type=END,FAIL
#SBATCH --mail-user=nobody@example.org

echo "job $SLURM_JOB_ID is $SLURM_JOB_NAME in $SLURM_JOB_PARTITION, and says $GREETING"
