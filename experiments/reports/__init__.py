"""Builds the tables, the figures and the HTML page of a report from stored runs."""
