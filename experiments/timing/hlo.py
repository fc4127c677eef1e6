"""Compiles a program for an H100 on a machine without a GPU, and reads the optimized HLO."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.topologies import get_topology_desc

from nsbench.errors import RunError, UsageError
from nsbench.runtime import hardware

_H100_CONFIG_PATH = Path(__file__).with_name("h100.txtpb")
_OPCODES_WITHOUT_LAUNCH = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    "|while|conditional|call"
)


class Computation(NamedTuple):
    """A function, a loop body, a loop condition or a branch.

    Attributes:
      depth: the number of computations that enclose it.
      launch_count: the kernel launches and copies in one execution, without nested computations.
      execution_count: its executions in one call of the program.
    """

    description: str
    depth: int
    launch_count: int
    execution_count: float


def compile_for_h100(function: Callable[..., Any], argument_shapes: Any) -> str:
    """Returns the optimized HLO of `function`, with the options of the runner's loop."""
    jax.devices()  # Discovers the CUDA plugin.
    config = _H100_CONFIG_PATH.read_text()
    try:
        topology = get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    except (RuntimeError, NotImplementedError) as error:
        raise UsageError(f"JAX's CUDA plugin is missing: see docs/gpu.md. ({error})") from None
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices[:1], "gpu"), jax.P())
    argument_shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), argument_shapes
    )
    # Autotuning would run the candidate kernels.
    options: Any = hardware.get_compiler_options("gpu", True)
    options |= hardware.select_supported_options({"xla_gpu_autotune_level": 0})
    with hardware.use_standard_numerics("gpu"):
        return str(jax.jit(function).lower(*argument_shapes).compile(options).as_text())


def list_computations(hlo_text: str, execution_counts: Mapping[str, int]) -> list[Computation]:
    """Lists the computations that a program launches kernels from, each before those inside it.

    Args:
      hlo_text: an optimized HLO module.
      execution_counts: as `label_control_flow` counts them, for each of `list_labels(hlo_text)`.
    """
    instructions = collections.defaultdict(list)
    for line in hlo_text.splitlines():
        if header := re.match(r"(ENTRY )?(%\S+) \(.*\{$", line):
            name = "ENTRY" if header[1] else header[2]
        elif match := re.match(r"\s+(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\((.*)", line):
            instructions[name].append(match.groups())

    # Unrolling an outer loop duplicates the loops inside it. The duplicates share a label.
    duplicate_counts = collections.Counter(
        _find_label(text)
        for opcode, text in itertools.chain.from_iterable(instructions.values())
        if opcode in ("while", "conditional")
    )

    def get_execution_count(text: str, index: int) -> float:
        if not (label := _find_label(text)):
            raise RunError(f"cannot count the executions of this HLO operation: {text[:200]}")
        return execution_counts[f"{label}.{index}"] / duplicate_counts[label]

    def list_callees(opcode: str, text: str, count: float) -> Iterator[tuple[str, str, float]]:
        """Yields the name, description and execution count of what one instruction calls."""
        callees = dict(re.findall(r"(to_apply|body|condition)=(%[\w.-]+)", text))
        if opcode == "call":
            yield callees["to_apply"], "call", count
        elif opcode == "conditional":
            branches = re.findall(r"branch_computations=\{(.*?)\}", text)[-1]
            for index, branch in enumerate(re.findall(r"%[\w.-]+", branches)):
                yield branch, f"branch {index}", get_execution_count(text, index)
        elif opcode == "while" and (trips := re.search(r'known_trip_count":\{"n":"(\d+)"', text)):
            yield callees["body"], f"loop of {trips[1]}", count * int(trips[1])
        elif opcode == "while":
            iteration_count = get_execution_count(text, 0)
            yield callees["condition"], "loop condition", count + iteration_count
            yield callees["body"], "loop body", iteration_count

    def visit_computation(name: str, title: str, count: float, depth: int) -> Iterator[Computation]:
        opcodes = [opcode for opcode, _ in instructions[name]]
        launch_count = sum(not _OPCODES_WITHOUT_LAUNCH.fullmatch(opcode) for opcode in opcodes)
        yield Computation(title, depth, launch_count, count)
        for opcode, text in instructions[name]:
            for callee, callee_title, callee_count in list_callees(opcode, text, count):
                yield from visit_computation(callee, callee_title, callee_count, depth + 1)

    return list(visit_computation("ENTRY", "chunk", count=1, depth=0))


def list_labels(hlo_text: str) -> list[str]:
    """Returns the labels of the loop bodies and branches whose counts the compiler lacks."""
    counts: dict[str, int] = collections.defaultdict(int)
    list_computations(hlo_text, counts)
    return list(counts)


def _find_label(text: str) -> str:
    """Returns the scope of a `while` or a `conditional`, or "" if XLA has generated it."""
    return "".join(re.findall(r'op_name="[^"]*(control_flow_\d+)\)*/(?:while|cond)"', text))
