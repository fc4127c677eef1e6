"""PPO, which pretrains on copies of the scenario and is frozen in the online phase."""
