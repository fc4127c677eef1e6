import pytest
from mjcf import register_robot

import nsbench

SLIDER = """<mujoco><worldbody><body><joint name="x" type="slide"/><geom size=".1"/></body>
  </worldbody><actuator><motor joint="x"/></actuator></mujoco>"""


@pytest.mark.usefixtures("scratch_registries")
def test_physics_hash_distinguishes_readings_of_the_same_shape(tmp_path):
    def hash_physics(reading):
        register_robot(tmp_path, SLIDER, readings=("sensordata", "qfrc_actuator", reading))
        return nsbench.make_env("model", "mujoco").make_probe_hooks().hash_untraced_physics()

    assert hash_physics("xpos") == hash_physics("xpos") != hash_physics("xipos")
