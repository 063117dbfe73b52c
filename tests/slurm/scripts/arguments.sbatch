#!/bin/bash

# Directives may follow comments and blank lines.
#SBATCH --output arguments.out
##SBATCH --nodes=8

cd "$SLURM_SUBMIT_DIR" || exit
#SBATCH --nodes=4
printf '<%s>' "$@"
