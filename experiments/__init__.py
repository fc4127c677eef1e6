"""The commands behind `nsbench`, and the code that only they use."""
