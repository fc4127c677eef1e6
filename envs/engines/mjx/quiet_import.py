"""Imports MJX without its console output and warnings."""

import contextlib
import io
import warnings

with contextlib.redirect_stdout(io.StringIO()):  # It prints that Warp, unused here, is missing.
    from mujoco import mjx
    from mujoco.mjx._src import collision_primitive, constraint, derivative, math
    from mujoco.mjx._src.collision_types import GeomInfo

# A user cannot act on warnings about MJX's use of NumPy.
warnings.filterwarnings("ignore", category=FutureWarning, module=r"mujoco\.mjx\.")

__all__ = ["GeomInfo", "collision_primitive", "constraint", "derivative", "math", "mjx"]
