"""Plasticity baselines, as transformations of any streaming learner. Importing registers them."""

from nsbench.agents.plasticity import continual_backprop, redo, regularizers, upgd  # noqa: F401
