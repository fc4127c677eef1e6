"""Scores results on fixed scales, and computes their continual-learning metrics."""
