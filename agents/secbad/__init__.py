"""SeCBAD (Chen et al. 2022, arXiv 2212.12735), with PPO as its policy learner."""
