"""Optimistic learners for finite MDPs."""
