#!/usr/bin/env bash
# Runs the GPU checks and benchmarks of docs/gpu.md, and writes each stage's log as it goes.
#
#   benchmarks/gpu.sh LOG_DIRECTORY [train|speed|robots|agents|tests ...]
#
# With no stage it runs them all. A stage that fails does not stop the others.
set -uo pipefail
logs=$(realpath -m "${1:?usage: benchmarks/gpu.sh LOG_DIRECTORY [STAGE ...]}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$logs"
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
export PYTHONUNBUFFERED=1

nsbench() {
  echo "\$ nsbench $*"
  time python -m nsbench "$@" || status=1
}

run_train() {
  for agent in avg context_avg; do
    nsbench train --env=cheetah-dir --agent=$agent --engine=mjx --seeds=1024 \
      --steps="${STEPS:-100_000}" --out="$runs/$agent"
  done
}

run_speed() {
  nsbench speed --env=cheetah-dir --agent=avg --engine=mjx --workers=1 --seeds=32,1024,4096
  nsbench speed --env=cheetah-dir --agent=avg --engine=mujoco --workers="$(nproc)" --seeds=1024
}

run_robots() {
  nsbench speed --env=hopper,ant,humanoid,brax/halfcheetah --agent=avg --engine=mjx --workers=1 \
    --seeds=32,1024
}

run_agents() {
  nsbench speed --env=cheetah-dir --agent=context_avg,restart_avg,secbad --engine=mjx --workers=1 \
    --seeds=32,1024
}

run_tests() {
  python -m pytest --verbose --maxprocesses=16 || status=1
}

status=0
{
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
  python -c 'import jax; print("jax", jax.__version__, jax.devices("gpu"))'
} 2>&1 | tee "$logs/hardware.log" || exit
for stage in ${@:-train speed robots agents tests}; do
  "run_$stage" > >(tee "$logs/$stage.log") 2>&1 || status=1
done
exit $status
