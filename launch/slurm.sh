#!/bin/bash
# The batch script: slurm.sh FOLDER RETRIES COMMAND...
folder=$1 retries=$2 restarts=${SLURM_RESTART_COUNT:-0}
shift 2
export PYTHONUNBUFFERED=1

if ((SLURM_JOB_NUM_NODES > 1)); then
  # One process a node, with all its GPUs. JAX's own detection would give it only the first.
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  export FIDICL_COORDINATOR=$first:$((20000 + SLURM_JOB_ID % 10000))
  export FIDICL_PROCESSES=$SLURM_JOB_NUM_NODES
fi
# No task is killed when another exits, as it may still be saving. srun does not inherit the CPUs.
srun --kill-on-bad-exit=0 --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c 'FIDICL_PROCESS_ID=$SLURM_PROCID exec "$@"' task "$@"
status=$?

# 143 follows the SIGTERM that announces preemption or the time limit. It also follows scancel,
# but by then the job no longer counts as running.
if ((status == 143)) && [ ! -e "$folder/stop" ] &&
  [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  if ((restarts < retries)); then
    echo "Requeueing: retry $((restarts + 1)) of $retries."
    scontrol requeue "$SLURM_JOB_ID" && exit
  fi
  echo "Not requeued, after $restarts of $retries retries. The same command resumes."
fi
echo "$status" >"$folder/exit"
exit "$status"
