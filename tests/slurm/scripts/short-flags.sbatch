#!/bin/sh
#SBATCH -Jshort -N1 -n 1 -c1
#SBATCH -p short,long
#SBATCH -A lab
#SBATCH -t 0-1:00:00
#SBATCH -o %u.%N.out

# With no `set -e`, a command that fails does not end the script.
false
echo "$SLURM_NNODES node, $SLURM_NTASKS task, on $SLURM_JOB_NODELIST"
