#!/bin/bash
#SBATCH --time=2:00
#SBATCH --signal=B:USR1@115
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=checkpoint.out

trap 'echo saved; exit 0' USR1
sleep 600 &
wait
