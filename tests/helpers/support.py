"""Helpers that several tests share. Worker processes can import this file."""

import contextlib
import dataclasses
import io
import os
import signal
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from absl import flags
from absl.testing import flagsaver

import nsbench
import nsbench.experiments.cli.binary  # Defines the flag that all commands share.
from nsbench.envs.factors.base import FACTORS
from nsbench.envs.parsing import scenario
from nsbench.experiments import main
from nsbench.runtime import hardware
from nsbench.utils import pytrees, user_modules

TABLES = (
    "curves",
    "episodes",
    "segments",
    "stays",
    "by_age",
    "alarms",
    "trace",
    "beliefs",
    "pretraining",
    "lives",
)
FAKE_AGENTS_PATH = Path(__file__).with_name("fake_agents.py")
NSBENCH = (sys.executable, "-P", "-m", "nsbench")


def parse_env(text, engine="mujoco"):
    return scenario.build_env(tomllib.loads(text), "test", engine, {})


def run_steps(env, key, actions, state=None):
    """Returns the final state and the stacked steps of one seed."""

    def scan_steps(key, actions, state):
        return jax.lax.scan(env.step, env.init(key)[0] if state is None else state, actions)

    return jax.jit(scan_steps)(key, actions, state)


def assert_same_results(a, b, states=True):
    for table in TABLES:
        pd.testing.assert_frame_equal(getattr(a, table), getattr(b, table), check_exact=True)
    for seed in a.lives.seed if states else ():
        assert_same_trees(a.agent_state(seed), b.agent_state(seed))


def assert_same_trees(a, b):
    np.testing.assert_equal(pytrees.to_arrays(a), pytrees.to_arrays(b))


def run_cli(*arguments, cwd=None):
    """Runs a command in this process, and returns a CompletedProcess.

    It starts no worker process unless `--workers` asks for one. Afterwards it restores the flags,
    the registries and the imported files, so each call behaves like a new process.
    """
    argv, stdout, stderr = ["nsbench", *map(str, arguments)], io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(restore_registries())
        stack.enter_context(_restore_flags())
        stack.enter_context(contextlib.chdir(cwd or Path.cwd()))
        stack.enter_context(contextlib.redirect_stdout(stdout))
        stack.enter_context(contextlib.redirect_stderr(stderr))
        stack.enter_context(mock.patch.multiple(sys, argv=list(argv), path=list(sys.path)))
        stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        if not any(argument.startswith("--workers") for argument in argv):
            stack.enter_context(mock.patch.object(hardware, "count_cores", lambda: 0))
        caught_warnings = stack.enter_context(warnings.catch_warnings(record=True))
        try:
            status = main.main()
        except SystemExit as error:
            status = error.code
    stderr.writelines(f"{x.category.__name__}: {x.message}\n" for x in caught_warnings)
    return subprocess.CompletedProcess(argv, status or 0, stdout.getvalue(), stderr.getvalue())


def run_cli_process(*arguments, cwd=None, env=None, max_file_kb=None):
    """Runs a command in a new process. `max_file_kb` simulates a full disk."""
    command = [*NSBENCH, *map(str, arguments)]
    if max_file_kb:
        command = ["bash", "-c", f'ulimit -f {max_file_kb}; exec "$@"', "-", *command]
        env = {"PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
    env = os.environ | (env or {})
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@contextlib.contextmanager
def restore_registries():
    """Removes what is registered, and the user's files that are imported, inside the block."""
    constants = [getattr(nsbench, name) for name in nsbench.__all__ if name.isupper()]
    registries = [FACTORS, user_modules.IMPORTED, *(x for x in constants if x is not nsbench.AVG)]
    with contextlib.ExitStack() as stack:
        for registry in registries:
            stack.enter_context(mock.patch.dict(registry))
        yield


@contextlib.contextmanager
def _restore_flags():
    """Commands define flags of the same names, so each needs the previous one's removed."""
    saved_values = flagsaver.save_flag_values()
    try:
        yield
    finally:
        flagsaver.restore_flag_values(saved_values)
        flags.FLAGS.flags_by_module_dict().clear()
        flags.FLAGS.key_flags_by_module_dict().clear()


@dataclasses.dataclass(frozen=True)
class CounterSettings(nsbench.Settings):
    gain: float = 1.0
    nan_at: int = -1  # The step at which a seed fails, if its first action is positive.


class CounterState(NamedTuple):
    settings: CounterSettings
    updates: jax.Array
    total: jax.Array
    will_fail: jax.Array
    key: jax.Array


class Counter(nsbench.Agent):
    """Acts at random, sums its rewards, and raises an alarm on every 700th update."""

    defaults = CounterSettings()

    def init(self, key, settings):
        return CounterState(settings, 0, 0.0, False, key)  # Weakly typed on purpose.

    def act(self, state, obs, key):
        action = jax.random.uniform(key, (self.spec.action_size,), minval=-1, maxval=1)
        will_fail = jnp.where(state.updates == 0, action[0] > 0, state.will_fail)
        return state._replace(will_fail=will_fail), state.settings.gain * action

    def update(self, state, transition, key):
        fails_now = state.will_fail & (state.updates == state.settings.nan_at)
        total = state.total + jnp.where(fails_now, jnp.nan, transition.reward)
        diagnostics = {
            "alarm": state.updates % 700 == 699,
            "twice": 2 * transition.reward,
            "belief": jnp.stack([total, -total]),
        }
        return state._replace(updates=state.updates + 1, total=total), diagnostics
