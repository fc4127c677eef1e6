"""Soft actor-critic (SAC), from states and from pixels."""
