"""The filter of `context_ac`, which infers an action map and a code of the reward function."""
