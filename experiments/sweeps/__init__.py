"""Runs a plan of scenarios, agents, settings and seeds, locally or on Slurm."""
