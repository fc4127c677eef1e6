"""Reads stored runs, and computes scores, metrics and confidence intervals."""
