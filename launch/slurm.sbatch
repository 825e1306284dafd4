#!/usr/bin/env bash
# sbatch launch/slurm.sbatch /shared/runs/mine -m ntp train layout.replicas=4 layout.tp=8
# sbatch --nodes=8 launch/slurm.sbatch /shared/runs/mine script.py layout.replicas=2 layout.stages=4 layout.tp=8
#
# The first argument is run.dir, on storage that every node mounts. The rest is the program, which
# must pass sys.argv[1:] on to ntp.run. A requeued job resumes from its checkpoint.
# With layout.tp=8 each node is one stage of one replica, so --nodes is replicas x stages.
#
#SBATCH --job-name=ntp
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --open-mode=append
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
set -euo pipefail
run_dir=${1:?give run.dir, and then the program}
shift
python=${PYTHON:-python3}
workers=${WORKERS:-${SLURM_GPUS_PER_NODE##*:}}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # the workers share the cores
grace_s=${GRACE_S:-240} # less than the notice above, and than the partition's GraceTime

# The store lives beside this script. It ignores the SIGTERM of a preemption, since the job needs it
# to save.
coproc STORE {
    trap '' TERM
    exec "$python" -m ntp store --host "${STORE_HOST:-$(hostname)}" --port 0
}
store_pid=$!
trap 'kill -KILL "$store_pid"' EXIT
read -r store <&"${STORE[0]}"

facts() { SLURM_TIME_FORMAT=standard scontrol --oneliner show job "$SLURM_JOB_ID"; }
requeue() { # but not a job that is cancelled, or requeued already
    [[ $(facts) != *" JobState=RUNNING "* ]] || scontrol requeue "$SLURM_JOB_ID"
}

# If this script's node dies, --no-kill can leave the job idle until its time limit. So a node that
# has lost the store requeues the job. One that never reached it would do so for ever, and does not.
# shellcheck disable=SC2016,SC2317 # other shells run it
node() {
    local store=$1 host=${1%:*} reached code
    shift
    answers() { timeout 10 bash -c ': <"$0"' "/dev/tcp/${host//[][]/}/${store##*:}" 2>/dev/null; }
    trap : TERM USR1 # Slurm sends them to the program as well
    answers && reached=1
    "$@" "cluster.store=$store" "cluster.node=$SLURM_NODEID"
    code=$?
    if [[ $reached && $code != 0 ]] && ! answers; then
        requeue
    fi
    return "$code"
}

logged() { stat --format=%s -- "$run_dir/events.jsonl" 2>/dev/null || echo 0; }
logged_before=$(logged)

# The notice before the time limit comes to this script alone.
noticed=
trap 'noticed=1; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
trap : TERM

# One process runs each node's workers. torchrun 2.11 would kill it 30 s into a save.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f facts requeue node); node \"\$@\"" - "$store" \
    "$python" "$@" "cluster.workers=$workers" "run.dir=$run_dir" "preemption.grace_s=$grace_s" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done

# A lost node's exit code is not the job's. A launch that logged nothing has failed, however the one
# before it ended.
code=1
if (($(logged) != logged_before)); then
    code=$("$python" -m ntp status "$run_dir" --json |
        "$python" -c 'import json, sys; print(json.load(sys.stdin).get("exit_code", 1))')
fi

# Slurm may not requeue a preempted job that ends by itself within the partition's GraceTime.
if [[ ($noticed && $code == 75) || ($code != 0 && $(facts) == *" PreemptTime="[0-9]*) ]]; then
    requeue
fi
exit "$code"
