#!/bin/sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#
# Runs a program as one rank on each node: sbatch train.sbatch PROGRAM [ARGUMENTS]
# With GPUs, ask for as many tasks on a node as it has, and add --gpus-per-node.
#
# Slurm tells each rank its place and where rank 0 is. The secret is ~/.burn-ccl/secret; where the
# nodes share no home folder, export BURN_CCL_SECRET before sbatch.

exec srun --kill-on-bad-exit=1 "$@"
