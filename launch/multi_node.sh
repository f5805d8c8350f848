#!/usr/bin/env bash
# A whole recipe on several nodes. Run it on each, with `out` and the model on storage that they share:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 INTERFACE=eth0 launch/multi_node.sh qwen3-14b two-nodes mine.yaml
# Ranks and vLLM listen on INTERFACE with no password, so it must lead only to a network that you trust.
set -euo pipefail
: "${NODES:?}" "${NODE_RANK:?}" "${MASTER_ADDR:?set it to the address of node 0}" "${INTERFACE:?}"

export GLOO_SOCKET_IFNAME=$INTERFACE NCCL_SOCKET_IFNAME=$INTERFACE
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-900}
address=$(ip -4 -brief address show dev "$INTERFACE" | awk '{ sub("/.*", "", $3); print $3 }')
recipe=("$@" "parallel.nodes=$NODES" "policy.host=$address" plan.gpus=null)
plan=$(longtrail plan "${recipe[@]}" --json)

# launch STAGE PORT [OPTION...] runs with as many ranks on each node as the plan gives STAGE.
launch() {
  ranks=$(python3 -c 'import json, sys
print(json.load(sys.stdin)["stages"].get(sys.argv[1], {}).get("ranks_per_node", 1))' "$1" <<<"$plan")
  exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$2" \
    --nproc-per-node "$ranks" -m longtrail run "${recipe[@]}" "${@:3}"
}

port=${MASTER_PORT:-29500}
launch sft "$port" --until filter &
trap 'kill -TERM $! && wait $!; exit 143' TERM INT
wait $!
launch grpo $((port + 1))
