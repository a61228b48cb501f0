#!/bin/bash
# One task for each GPU. Submit with: sbatch slurm.sbatch --dataset=/shared/photos --output_dir=/shared/run1
#SBATCH --job-name=tfpar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# SIGTERM a minute before the limit makes the workers save. A pre-empted job is queued again, and resumes.
#SBATCH --signal=TERM@60
#SBATCH --requeue

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    python -m tfpar.recipes.image_classification "$@"
