#!/usr/bin/env bash
# One node under a launcher. `longtrail run` needs none; this is for clusters that expect one.
#   RANKS=8 launch/one_node.sh sft qwen3-14b mine.yaml
#   RANKS=4 LAUNCHER=accelerate launch/one_node.sh grpo qwen3-14b mine.yaml
set -euo pipefail
: "${RANKS:?set it to the number of learner ranks}"

# Time for the checkpoint that SIGTERM asks for.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-900}
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
port=${MASTER_PORT:-29500}

case ${LAUNCHER:-torchrun} in
  torchrun) exec torchrun --nproc-per-node "$RANKS" --master-port "$port" -m longtrail "$@" ;;
  deepspeed)
    count=(--num_gpus "$RANKS")
    if [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
      # Given a count, deepspeed would ignore the variable and start from GPU 0.
      CUDA_VISIBLE_DEVICES=$(cut -d, -f"1-$RANKS" <<<"$CUDA_VISIBLE_DEVICES") count=()
    fi
    deepspeed "${count[@]}" --master_port "$port" --module longtrail "$@" &
    # Straight to the ranks: deepspeed passes no signal on, and its inner launcher allows only 30 seconds.
    trap 'pkill -TERM -P "$(pgrep -d, -P $!)"; wait $!; exit' TERM INT
    wait $!
    ;;
  accelerate)
    exec accelerate launch --multi_gpu --num_machines 1 --num_processes "$RANKS" --main_process_port "$port" \
      --mixed_precision no --dynamo_backend no -m longtrail "$@"
    ;;
  *) echo "LAUNCHER must be torchrun, deepspeed or accelerate" >&2 && exit 2 ;;
esac
