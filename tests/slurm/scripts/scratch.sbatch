#!/bin/bash
#SBATCH --chdir=project
#SBATCH --export=NONE
#SBATCH --ntasks-per-node=1
#SBATCH --hint=nomultithread

scratch=scratch.$SLURM_JOB_ID
mkdir "$scratch"
trap 'rm -r "$scratch"' EXIT
echo "in ${PWD##*/}, with ${GREETING:-no greeting}" > "$scratch/result"
cat "$scratch/result"
