"""Traces, compiles and steps a job."""
