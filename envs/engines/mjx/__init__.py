"""The MJX engine and its step pipeline."""
