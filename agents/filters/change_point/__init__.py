"""The default filter: Bayesian inference of the context and its change points."""
