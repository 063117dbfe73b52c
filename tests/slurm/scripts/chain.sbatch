#!/bin/bash
#SBATCH --job-name=chain
#SBATCH --output=chain.out

first=$(sbatch --parsable -o /dev/null --wrap "sleep 0.3; echo first >> order.txt")
second=$(sbatch --parsable -o /dev/null --dependency=afterok:"$first" --wrap "echo second >> order.txt; exit 1")
sbatch --parsable -o /dev/null --dependency=afterany:"$second" --wrap "echo third >> order.txt"
