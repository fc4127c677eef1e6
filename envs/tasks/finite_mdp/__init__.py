"""Tasks with finite state and action spaces."""
