"""Validates a scenario definition, and builds its environment."""
