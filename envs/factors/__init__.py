"""The built-in factors. Importing this package registers them."""

# Factors are applied in the order of these imports.
# ruff: noqa: F401, I001
from nsbench.envs.factors import actions, visual, physics, rewards, sensors, finite_mdp
