"""Restores the pytree of a stored agent state, using only agents registered in this process."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nsbench.agent import AGENTS, Agent, make_agent
from nsbench.context_encoding import ContextEncoding, get_encoded_size
from nsbench.errors import UsageError
from nsbench.settings import restore_omitted_parts
from nsbench.storage.manifest import Manifest
from nsbench.utils import pytrees


def restore_agent_state(
    arrays: Mapping[str, np.ndarray], run: Manifest, trial: str, agent: Agent | None
) -> Any:
    """Returns the state as its agent's pytree, or `arrays` if no known agent matches them.

    Args:
      arrays: the leaves of one seed's state, by dotted name.
      run: the manifest of its run.
      trial: the label of its trial.
      agent: the agent of the run, or None to build it from the registry.
    """
    if agent is None:
        spec = run.build_spec()
        if run.origin:  # A deployed oracle has the inputs of its source run.
            encodings = [ContextEncoding(*fields) for fields in run.features]
            spec = dataclasses.replace(spec, context_size=get_encoded_size(encodings))
        try:
            settings = restore_omitted_parts(run.settings[trial], AGENTS[run.agent].defaults)
            agent = make_agent(run.agent, spec, **settings)
        except UsageError:
            return arrays
    shape_tree = agent.state_like()
    if not pytrees.match_shapes(arrays, shape_tree):
        return arrays
    return jax.device_put(pytrees.from_arrays(arrays, shape_tree))
