"""Non-stationary environments: tasks, physics engines, factors, schedules and scenarios."""
