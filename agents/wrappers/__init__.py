"""Agents that wrap another agent."""
