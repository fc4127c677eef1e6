import pickle
import subprocess
import sys

import gymnasium
import numpy as np

import nsbench


def test_adapter_unpickled_in_another_process_continues_from_the_same_state():
    gym = gymnasium.wrappers.TimeLimit(nsbench.to_gymnasium("hopper-physics"), 100)
    gym.reset(seed=0)
    gym.step(np.ones(3))
    code = (
        "import pickle, sys; gym = pickle.load(sys.stdin.buffer); "
        "pickle.dump([gym.step([1, 0, 1]), gym.reset()], sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(gym))
    np.testing.assert_equal(pickle.loads(output), [gym.step([1, 0, 1]), gym.reset()])
