"""Environment wrappers with their own state and scheduled factors."""
