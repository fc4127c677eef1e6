"""Distributes shards among workers, and reports their progress."""
