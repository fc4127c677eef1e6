#!/usr/bin/env bash
# Runs the ablations of docs/context-ac.md, each of which replaces one part of context_ac.
#
#   benchmarks/ablations.sh OUTPUT_DIRECTORY [FLAG ...]
#
# The flags are passed to each sweep.
set -euo pipefail
output_directory=${1:?usage: benchmarks/ablations.sh OUTPUT_DIRECTORY [FLAG ...]}
shift
flags=(--suite=lifelong --scenarios=cheetah-recurring --agents=context_ac --steps=200_000
  --eval_every=0 --shard_width=5 --out="$output_directory" "$@")

run_ablation() {
  python -m nsbench sweep "${flags[@]}" "${@/#/--set=agent.}"
}

run_ablation
run_ablation update_rule=intentional actor_eta=0.05 critic_eta=0.5
run_ablation update_rule.whitened_layers=0
run_ablation conditioning=input
run_ablation filter.actions.enabled=false
run_ablation filter.reward.size=1 filter.reward.scale_std=0
run_ablation filter=change_point
python -m nsbench report "$output_directory"
