"""The values that are folded into a random key to derive independent streams from it."""

KEY_OFFSET = 2**30
"""`split(key, n)[i]` equals `fold_in(key, i)`, so values from here on never collide with a split.

Each module that owns a key numbers its streams `KEY_OFFSET`, `KEY_OFFSET + 1` and so on.
"""

# The streams of a seed's own key. Stored runs depend on these values.
AGENT_INIT_KEY, STREAM_KEY, PRETRAINING_KEY, DRAW_KEY = range(KEY_OFFSET, KEY_OFFSET + 4)
EVALUATION_KEY = KEY_OFFSET + 4
