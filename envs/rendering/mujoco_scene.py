"""Builds the scene of a MuJoCo model."""

import mujoco
import numpy as np

from nsbench.envs.rendering.ray_casting import SHAPES
from nsbench.envs.scene import Floor, Scene, View
from nsbench.errors import UsageError

_FIRST_HIDDEN_GROUP = 3  # MuJoCo's viewer shows the geom groups 0 to 2.


def list_visible_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Returns the indices of the geoms that are rendered, excluding planes."""
    is_visible = (_get_geom_rgba(model)[:, 3] > 0) & (model.geom_group < _FIRST_HIDDEN_GROUP)
    return np.flatnonzero(is_visible & (model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE))


def build_scene(model: mujoco.MjModel, plane: int, view: View | None) -> Scene:
    """Returns the scene of `model`.

    Args:
      model: a model whose visible geoms have the shapes in `SHAPES`.
      plane: the number of leading slide joints along which the camera follows the robot. If it is
        not 0, the floor is infinite.
      view: the camera. None selects one that contains the model at qpos0 and the ranges of its
        other slide joints, with ±1 m for an unlimited joint.
    """
    data, geoms = mujoco.MjData(model), list_visible_geoms(model)
    mujoco.mj_kinematics(model, data)
    type_names = [mujoco.mjtGeom(geom_type).name for geom_type in model.geom_type[geoms]]
    shapes = [name.removeprefix("mjGEOM_").lower() for name in type_names]
    if not shapes or not set(shapes) <= SHAPES.keys():
        raise UsageError(f"rendering requires geoms among {[*SHAPES]}, got {sorted(set(shapes))}.")
    if view is None:
        positions, radii = data.geom_xpos[geoms], model.geom_rbound[geoms, None]
        slides = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE)[plane:]
        limits = np.where(model.jnt_limited[slides, None], model.jnt_range[slides], [-1, 1])
        offsets = data.xaxis[slides, None] * limits[..., None]
        low = (positions - radii).min(axis=0) + offsets.min(axis=(0, 1), initial=0)
        high = (positions + radii).max(axis=0) + offsets.max(axis=(0, 1), initial=0)
        view = View(tuple((low + high) / 2), 1.6 * float(max(high - low)))

    floor = None
    for geom in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        if floor or not np.allclose(data.geom_xmat[geom], np.eye(3).ravel()):
            raise UsageError("rendering supports only one plane, which must not be rotated.")
        (x, y, z), size = data.geom_xpos[geom].tolist(), model.geom_size[geom].tolist()
        half_extents = (np.inf, np.inf) if plane else (size[0] or np.inf, size[1] or np.inf)
        floor = Floor(z, view.distance / 6, (x, y), half_extents)
    colors = _get_geom_rgba(model)[geoms, :3].astype(np.float32)
    return Scene(shapes, model.geom_size[geoms].astype(np.float32), colors, floor, view)


def _get_geom_rgba(model: mujoco.MjModel) -> np.ndarray:
    """Returns [geoms, 4] colors. A geom with the default color takes that of its material."""
    rgba: np.ndarray = model.geom_rgba.copy()
    uses_material = (model.geom_matid >= 0) & (rgba == [0.5, 0.5, 0.5, 1]).all(axis=1)
    rgba[uses_material] = model.mat_rgba[model.geom_matid[uses_material]]
    return rgba
