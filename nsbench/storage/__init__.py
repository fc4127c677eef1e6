"""Reads and writes the files of runs and sweeps: manifests, tables, checkpoints and probes."""
