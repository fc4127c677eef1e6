"""Streaming filters that infer the context. Importing this package registers the built-in ones."""

import nsbench.agents.filters.change_point.filter
import nsbench.agents.filters.structured.filter  # noqa: F401
from nsbench.agents.filters import gru, moving_averages  # noqa: F401
