"""Probes: fixed rollouts that show whether two environments behave alike."""
