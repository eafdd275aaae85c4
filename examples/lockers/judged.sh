#!/usr/bin/env bash
# Run judged.toml against llama.cpp, serving the model in the GGUF file $1. Needs llama-server and headway on PATH.
set -euo pipefail
llama-server --model "$1" --host 127.0.0.1 --port 8012 --ctx-size 8192 --parallel 2 --poll 0 --log-disable &
trap "kill $!" EXIT
curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors --max-time 5 --output /dev/null http://127.0.0.1:8012/health
headway train "$(dirname "$0")/judged.toml" "${@:2}"
