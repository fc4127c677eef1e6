"""Streaming actor-critics with eligibility traces."""
