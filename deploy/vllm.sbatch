#!/bin/bash
# A Slurm job that starts vLLM, joins an llm-server, and leaves before its time limit. Keep the join token in a file
# that only you can read, and submit it as often as you have GPUs to spare:
#
#   sbatch vllm.sbatch https://llm.example.org Qwen/Qwen3-Coder-30B-A3B-Instruct qwen-coder --max-model-len 65536
#
# The arguments are the proxy, the weights, the model's name on the proxy, and any options for `vllm serve`.
#SBATCH --job-name=llm-worker
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=08:00:00
# SIGTERM comes 3 to 4 minutes before the limit, and to this script alone, so that vLLM can finish its replies.
#SBATCH --signal=B:TERM@180
set -euo pipefail

proxy=${1:?name the proxy} weights=${2:?name the weights} model=${3:?name the model}
shift 3

LLM_SERVER_JOIN_TOKEN=${LLM_SERVER_JOIN_TOKEN:-$(cat ~/.llm-server-join-token)}
# Other jobs share this node's ports, and their owners can reach its loopback address.
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
VLLM_API_KEY=$(python3 -c 'import secrets; print(secrets.token_hex(16))')
export LLM_SERVER_JOIN_TOKEN VLLM_API_KEY LLM_SERVER_BACKEND_KEY=$VLLM_API_KEY

exec llm-server join "$proxy" --backend "http://127.0.0.1:$port" --name "job-$SLURM_JOB_ID" --drain 120 -- \
    vllm serve "$weights" --served-model-name "$model" --host 127.0.0.1 --port "$port" "$@"
