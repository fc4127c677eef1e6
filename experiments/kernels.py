"""Counts the kernel launches in a step of the runner's chunk, as compiled for an H100.

  python experiments/kernels.py --env=cheetah-dir --agent=avg --seeds=1024

It needs JAX's CUDA plugin but no GPU: see docs/gpu.md. The chunk also runs on the CPU, which
measures how often each loop and each branch is executed.
"""

import collections

import jax
import numpy as np
from absl import flags

import nsbench
from nsbench.environment import MAX_STEPS
from nsbench.experiments.cli import binary
from nsbench.experiments.timing import hlo
from nsbench.experiments.timing.control_flow import label_control_flow
from nsbench.runtime import hardware
from nsbench.runtime.job import MAX_SEEDS, Job, make_job
from nsbench.runtime.program import Program

_ENV = flags.DEFINE_list("env", "cheetah-dir", "Scenarios, tasks or scenario files.")
_AGENT = flags.DEFINE_string("agent", "avg", "The name of the agent.")
_SEEDS = flags.DEFINE_string("seeds", "1024", "The number of seeds in the batch.")
_STEPS = flags.DEFINE_string("steps", "30", "The number of steps to average over.")
_SET = flags.DEFINE_multi_string("set", [], binary.SET_HELP)


def main() -> None:
    seed_count = binary.read_integer_flag(_SEEDS, 1, MAX_SEEDS)
    step_count = binary.read_integer_flag(_STEPS, 1, 1000)
    settings, changes = binary.parse_assignments(_SET.value)
    for name in _ENV.value:
        env = nsbench.make_env(name, "mjx", **changes)
        agent = nsbench.make_agent(_AGENT.value, env, **settings)
        computations = count_launches(make_job(env, agent, seed_count, MAX_STEPS), step_count)
        total = sum(x.launch_count * x.execution_count for x in computations) / step_count
        print(f"{agent.name} on {env.name}, {seed_count:,} seeds: {total:,.0f} launches per step")
        print("  launches  executions per step")
        for description, depth, launch_count, execution_count in computations:
            if launch_count and execution_count:
                frequency, indent = execution_count / step_count, "  " * depth
                print(f"  {launch_count:8} {frequency:11.2f}  {indent}{description}", flush=True)


def count_launches(job: Job, step_count: int) -> list[hlo.Computation]:
    """Returns the computations of a chunk that holds the first `step_count` steps of `job`."""
    cpu_program, device = Program(job, len(job.seed_keys), "cpu"), hardware.get_cpu()
    inputs = cpu_program.get_inputs(job.seed_keys)
    state = cpu_program.stages[0].init(device, inputs[0], cpu_program.init_agents(device, *inputs))
    arguments = *jax.tree.leaves(state), np.int32(0), np.int32(step_count)
    stage = Program(job, len(job.seed_keys), "gpu").stages[0]
    with hardware.use_standard_numerics("gpu"):
        hlo_text = hlo.compile_for_h100(label_control_flow(stage.chunk.jaxpr), arguments)
        counts = collections.Counter(dict.fromkeys(hlo.list_labels(hlo_text), 0))
        jax.block_until_ready(jax.jit(label_control_flow(stage.chunk.jaxpr, counts))(*arguments))
        jax.effects_barrier()
    return hlo.list_computations(hlo_text, counts)


if __name__ == "__main__":
    binary.run_command(main)
