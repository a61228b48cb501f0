#!/bin/bash
# Submit with: sbatch slurm.sbatch --dataset=/shared/photos --output_dir=/shared/run1
# In a job array, %a in an argument stands for the task's number: --seed=%a --output_dir=/shared/run%a
#SBATCH --job-name=tfpar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Not --gpus-per-task, which hides a node's GPUs from each other.
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# SIGTERM a minute before the limit makes the workers save. The job is then queued again, and resumes.
#SBATCH --signal=TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    python -m tfpar.recipes.image_classification "${@//%a/${SLURM_ARRAY_TASK_ID:-%a}}"
code=$?
# scancel and pre-emption signal this script too, so it gets here only if the job is meant to go on.
if [ "$code" = 143 ]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$code"
