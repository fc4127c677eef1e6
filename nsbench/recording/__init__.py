"""Turns recorded steps into the rows of the result tables."""
