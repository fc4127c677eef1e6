"""Flag parsing and text output of the commands."""
