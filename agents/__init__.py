"""Agents, context filters, change detectors and the wrappers that combine them."""
