"""Videos of trained agents."""
