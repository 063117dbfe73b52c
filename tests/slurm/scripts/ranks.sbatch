#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=100M
#SBATCH --output=ranks.out

srun printenv SLURM_PROCID | sort
srun --exclusive -n 1 echo "one step on $SLURM_CPUS_ON_NODE CPUs" &
wait
