"""Renders scenes for pixel observations and videos."""
