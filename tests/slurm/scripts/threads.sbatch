#!/bin/bash -l
#SBATCH --cpus-per-task=2   # one for each thread
#SBATCH --mem=512
#SBATCH --time=1-02:30:00
#SBATCH --output=threads.out
#SBATCH --error=threads.err

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
echo "$OMP_NUM_THREADS threads in $SLURM_MEM_PER_NODE MiB"
echo "a warning" >&2
