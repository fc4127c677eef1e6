"""The returns of the agents `random` and `zero`, which are the baselines of all scores."""
