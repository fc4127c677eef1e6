"""Exposes an environment through the Gymnasium interface."""
