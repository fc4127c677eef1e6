"""Loading and inspection of MuJoCo models."""

import importlib.util
import operator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from nsbench.envs.task import Params
from nsbench.errors import UsageError, make_unknown_name_error

_gymnasium: Any = importlib.util.find_spec("gymnasium")
GYMNASIUM_ASSETS = Path(_gymnasium.origin).parent / "envs" / "mujoco" / "assets"


def silence_mujoco() -> None:
    """Stops MuJoCo, in this process, from printing warnings and writing MUJOCO_LOG.TXT.

    The relevant warnings report divergences, which the results count.
    """
    config = mujoco.MjLogConfig.get()
    config.logto_console = config.logto_file = False
    config.set()


def load_model(path: Path) -> tuple[mujoco.MjModel, dict[str, bytes]]:
    """Compiles the MJCF file `path`.

    Returns:
      The model, and the files that a run stores by name: for a user's model the MJCF file and the
      compiled model, which covers its includes and meshes.
    """
    silence_mujoco()
    if not path.is_file():
        raise UsageError(f"there is no MJCF file {path}.")
    try:
        model = mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None
    if path.parent == GYMNASIUM_ASSETS:
        return model, {}

    compiled = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, compiled)
    return model, {path.name: path.read_bytes(), f"{path.stem}.mjb": compiled.tobytes()}


def compute_generic_pose(model: mujoco.MjModel) -> mujoco.MjData:
    """Returns the data at rest in a fixed random pose, where no quantity is 0 by symmetry."""
    data = mujoco.MjData(model)
    data.qpos += np.random.default_rng(0).uniform(-0.3, 0.3, model.nq)
    mujoco.mj_forward(model, data)
    return data


def compute_body_jacobians(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """Returns [2, nbody, 3, nv]: the linear and angular Jacobians of the centers of mass."""
    jacobians = np.zeros((2, model.nbody, 3, model.nv))
    for body in range(model.nbody):
        mujoco.mj_jacBodyCom(model, data, jacobians[0, body], jacobians[1, body], body)
    return jacobians


def make_initial_data(model: mujoco.MjModel, keyframe: str | None) -> mujoco.MjData:
    """Returns the data of the keyframe with this name, or the model's defaults for None."""
    data, names = mujoco.MjData(model), [model.key(i).name for i in range(model.nkey)]
    if keyframe is not None:
        if keyframe not in names:
            raise make_unknown_name_error("keyframe", keyframe, names)
        mujoco.mj_resetDataKeyframe(model, data, names.index(keyframe))
    return data


def get_model_params(model: mujoco.MjModel) -> Params:
    """Returns copies of the model's fields by name, such as "body_mass" and "opt.gravity"."""
    names = MODEL_FIELDS - {"sensor_noise"}  # MuJoCo does not use it, and a factor has that name.
    return {name: np.array(operator.attrgetter(name)(model)) for name in sorted(names)}
