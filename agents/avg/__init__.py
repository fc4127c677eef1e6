"""Action Value Gradient (AVG)."""
