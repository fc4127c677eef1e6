"""The built-in tasks. Importing this package registers them."""

# ruff: noqa: F401
from nsbench.envs.task import TASKS, Task
from nsbench.envs.tasks import point_mass
from nsbench.envs.tasks.finite_mdp import chains, grid_world, linear_mdp
from nsbench.envs.tasks.robots import (
    ant,
    arms,
    half_cheetah,
    humanoids,
    pendulums,
    swimmer,
    walkers,
)
from nsbench.envs.tasks.robots.brax_task import BRAX, make_brax_task_class


def get_task_class(name: str) -> type[Task]:
    """Returns the task `name`. "brax/NAME" may also be an environment in Brax's registry."""
    if name.startswith(BRAX) and name not in TASKS:
        return make_brax_task_class(name)
    return TASKS[name]
