#!/bin/bash
# sbatch deploy/slurm.sbatch MODEL [VLLM-OPTIONS...]: one vLLM over all nodes of the job.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# Time to drain before the job's limit.
#SBATCH --signal=TERM@120
set -u

SUPERVISE_CLUSTER_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
LEADER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export SUPERVISE_CLUSTER_SECRET LEADER

srun --kill-on-bad-exit=0 bash -c '
    [ "$SLURM_NODEID" = 0 ] || set -- "$@" --headless
    # Nodes share the home folder, and each supervisor needs a state folder of its own.
    exec supervise run --state-dir "$HOME/.local/state/supervise/$SLURM_JOB_ID-$SLURM_NODEID" -- \
        vllm serve "$@" --tensor-parallel-size $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
        --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --master-addr "$LEADER"
' node "$@"
status=$?

# 75 is a transient cause. A permanent or a hardware cause stays down.
if [ $status = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
