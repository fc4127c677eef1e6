"""Change detectors that trigger restarts. Importing this package registers the built-in ones."""

import nsbench.agents.detectors.calibrated.detector  # noqa: F401
from nsbench.agents.detectors import controls, darling, probes, residuals  # noqa: F401
