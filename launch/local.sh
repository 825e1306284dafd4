#!/usr/bin/env bash
# The recommended launch, on one machine: `ntp store`, and a torchrun for each of NODES nodes of
# WORKERS workers. To lose a node, inject a `lost_node` fault; its printed command brings it back.
#
#   NODES=2 WORKERS=4 launch/local.sh -m ntp train layout.replicas=2 layout.tp=4 run.dir=runs/local
#   launch/local.sh script.py    # which must pass sys.argv[1:] on to ntp.run
#   NODES=4 STAGES=2 launch/local.sh    # `ntp train`, on two replicas with a stage on each node
set -euo pipefail
python=${PYTHON:-python3}
nodes=${NODES:-2}
workers=${WORKERS:-2}
stages=${STAGES:-1}
if ! [[ $stages =~ ^[1-9][0-9]*$ ]] || ((!$# && nodes % stages)); then
    echo "STAGES=$stages must be a whole number that divides NODES=$nodes." >&2
    exit 2
fi
if ((!$#)); then
    set -- -m ntp train "layout.replicas=$((nodes / stages))" "layout.tp=$workers"
    ((stages == 1)) || set -- "$@" "model.layers=$stages" train.micro_batch=1
fi
((stages == 1)) || set -- "$@" "layout.stages=$stages"

coproc STORE { exec setsid "$python" -m ntp store --port 0; }
store_pid=$!
trap 'kill "$store_pid"' EXIT
read -r store <&"${STORE[0]}"

pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null' INT TERM
for ((node = 0; node < nodes; node++)); do
    gpus=$(seq -s, $((node * workers)) $(((node + 1) * workers - 1)))
    if [[ -v CUDA_VISIBLE_DEVICES ]]; then
        gpus=$(cut -d, -f$((node * workers + 1))-$(((node + 1) * workers)) <<<"$CUDA_VISIBLE_DEVICES,")
    fi
    command=(
        env "CUDA_VISIBLE_DEVICES=$gpus" "$python" -m torch.distributed.run
        --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
        "--nproc-per-node=$workers" "$@" "cluster.store=$store" "cluster.node=$node"
    )
    "${command[@]}" &
    pids+=($!)
    echo "node $node: ${command[*]@Q}" >&2
done

# A job that finished on any node has finished.
status=1
for pid in "${pids[@]}"; do
    while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done
    wait "$pid" && status=0
done
exit "$status"
