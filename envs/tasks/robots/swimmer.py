"""Swimmer-v5."""

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS
from nsbench.envs.tasks.robots.locomotion import LocomotionTask, PlanarLocomotionOptions


@TASKS.register("swimmer")
class Swimmer(LocomotionTask):
    """Gymnasium's Swimmer-v5: three links in a fluid."""

    defaults = PlanarLocomotionOptions(control_cost=1e-4)
    file = GYMNASIUM_ASSETS / "swimmer.xml"
    view = View((0, 0, 0), 5.6, elevation=-70)
    substeps = 4
    reset_noise = 0.1
    plane = 2
