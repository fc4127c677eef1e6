"""Schedules, which determine when the context changes and which values it takes."""
