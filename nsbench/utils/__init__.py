"""Utilities that do not depend on agents, environments or runs."""
