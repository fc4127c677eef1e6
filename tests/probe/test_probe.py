"""Probes detect edits of an environment, and ignore refactorings and rounding."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.envs.factors.base import FACTORS
from nsbench.envs.schedules import drift, piecewise
from nsbench.envs.tasks.point_mass import PointMass
from nsbench.envs.tasks.robots.walkers import Hopper
from nsbench.experiments import reference_probes
from nsbench.experiments.reports import figures
from nsbench.probe import writer
from nsbench.probe.rollouts import record_probe
from nsbench.runtime.fingerprint import compute_fingerprint
from nsbench.storage.compatibility import find_resume_conflict, find_trial_difference
from nsbench.storage.manifest import read_manifest, write_manifest
from nsbench.storage.probe import PROBE_NAME, read_probe
from nsbench.storage.probe_comparison import find_probe_difference

pytestmark = pytest.mark.xdist_group("probe")

STEPS = 200_000
# The second regime lasts 3 steps, between two points of the probe's grid.
LATE_REGIME = {
    "order": "once",
    "regimes": [{"duration": 150_000}, {"duration": 3, "action_scale": 0.5}, {}],
    "context": {"goal": {"sine": [0, 1], "period": 700}},
}


class LatePenalty(nsbench.Wrapper):
    """Subtracts `penalty` from the reward after 100,000 steps."""

    penalty = 0.0

    def init(self, key):
        state, obs = self.env.init(key)
        return (state, jnp.int32(0)), obs

    def step(self, state, action):
        inner, step = self.env.step(state[0], action)
        reward = step.reward - self.penalty * (state[1] > 100_000)
        return (inner, state[1] + 1), step._replace(reward=reward)

    def regime(self, state):
        return self.env.regime(state[0])


def probe_point_mass():
    return record_probe(LatePenalty(nsbench.make_env("point_mass", **LATE_REGIME)), STEPS)


@pytest.fixture(scope="module")
def original_probe():
    return probe_point_mass()


def edit_result(monkeypatch, owner, name, edit):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: edit(function(*arguments)))


def edit_outcome(monkeypatch, field, edit):
    def edit_step(result):
        return result[0], result[1]._replace(**{field: edit(result[1])})

    edit_result(monkeypatch, PointMass, "step", edit_step)


def edit_late_factor(monkeypatch):
    factor = FACTORS["action_scale"]
    edited = dataclasses.replace(factor, apply=lambda params, x: factor.apply(params, x**2))
    monkeypatch.setitem(FACTORS, "action_scale", edited)


def delay_changes(monkeypatch):
    edit_result(monkeypatch, piecewise.Piecewise, "_sample_duration", lambda x: x + (x == 3))


EDITS = {
    "reward": lambda m: edit_outcome(m, "reward", lambda x: 1.001 * x.reward),
    "observation": lambda m: edit_outcome(m, "obs", lambda x: x.obs * np.float32([1, 1.01])),
    "termination": lambda m: edit_outcome(m, "terminated", lambda x: x.obs[0] > 1.4),
    "reset": lambda m: edit_result(m, PointMass, "reset", lambda x: (0.99 * x[0], 0.99 * x[1])),
    "horizon": lambda m: m.setattr(PointMass, "spec", nsbench.Spec((2,), 2, 101)),
    "drift": lambda m: edit_result(m, drift.SineDrift, "get_weight", lambda x: 0.99 * x),
    "late duration": delay_changes,
    "late factor": edit_late_factor,
    "late wrapper": lambda m: m.setattr(LatePenalty, "penalty", 0.01),
}


@pytest.mark.parametrize("name", EDITS)
def test_probe_detects_an_edit(original_probe, monkeypatch, name):
    EDITS[name](monkeypatch)
    assert find_probe_difference(original_probe, probe_point_mass())


def test_probe_ignores_rounding(original_probe, monkeypatch):
    edit_outcome(monkeypatch, "reward", lambda x: jnp.nextafter(x.reward, 0))
    probe = probe_point_mass()
    assert probe.digest != original_probe.digest
    assert find_probe_difference(original_probe, probe) is None


@pytest.mark.parametrize(
    ("engine", "min_height", "expected"), [("mjx", 0.7, None), ("mujoco", 0.8, "terminations")]
)
def test_probe_detects_a_rarely_reached_threshold(monkeypatch, engine, min_height, expected):
    terminated = Hopper.terminated
    monkeypatch.setattr(
        Hopper, "terminated", lambda self, x: terminated(self, x) | (x.qpos[1] <= min_height)
    )
    probe = record_probe(nsbench.make_env("hopper-physics", engine), 1)
    assert find_probe_difference(reference_probes.load_probe("hopper-physics"), probe) == expected


def run_agent(directory, agent="zero", seed=0, env=None, **options):
    env = env or nsbench.make_env("point-goal")
    options |= {"seeds": [seed], "steps": 300, "workers": 0, "progress": False}
    return nsbench.run(env, nsbench.make_agent(agent, env), out=directory, **options)


def edit_manifest(directory, **changes):
    write_manifest(directory, dataclasses.replace(read_manifest(directory), **changes))


@pytest.fixture
def no_figures(monkeypatch):
    for name in ("plot_scenario", "plot_comparison_group"):
        monkeypatch.setattr(figures, name, lambda *_: ())


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    run_agent(directory)
    return directory


@pytest.fixture(scope="module")
def edited_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edited")
    with pytest.MonkeyPatch.context() as patch:
        edit_outcome(patch, "reward", lambda x: x.reward / 2)
        run_agent(directory, "random")
    edit_manifest(directory, versions=read_manifest(directory).versions | {"jax": "9.9"})
    return directory


@pytest.fixture
def root(original_run, tmp_path):
    """A directory with a copy of the original run."""
    shutil.copytree(original_run, tmp_path / "original")
    return tmp_path


def test_report_and_load_join_a_refactored_run(root, monkeypatch, no_figures):
    edit_outcome(monkeypatch, "reward", lambda x: jnp.log(jnp.exp(x.reward)))
    run_agent(root / "refactored", "random")
    assert nsbench.report(root).tables["leaderboard"].scenario.nunique() == 1
    assert nsbench.load(root).lives.agent.nunique() == 2


def test_report_and_load_separate_an_edited_run(root, edited_run, no_figures):
    shutil.copytree(edited_run, root / "edited")
    report = nsbench.report(root)
    assert report.tables["leaderboard"].scenario.nunique() == 2
    assert "because their rewards differ" in report.text
    with pytest.raises(nsbench.UsageError, match="their rewards differ"):
        nsbench.load(root)


def test_report_separates_an_edited_run_without_a_probe(root, edited_run, no_figures):
    shutil.copytree(edited_run, root / "edited", ignore=shutil.ignore_patterns(PROBE_NAME))
    assert nsbench.report(root).tables["leaderboard"].scenario.nunique() == 2


def test_run_takes_its_probe_from_the_cache(original_run, tmp_path, monkeypatch):
    monkeypatch.delattr(writer, "record_probe")
    run_agent(tmp_path, "random")
    assert read_probe(tmp_path / PROBE_NAME).digest == read_probe(original_run / PROBE_NAME).digest


def test_damaged_probe_is_an_error_until_the_run_replaces_it(root):
    path = root / "original" / PROBE_NAME
    data = path.read_bytes()
    path.write_bytes(data[:1000] + bytes([data[1000] ^ 1]) + data[1001:])
    run_agent(root / "second", "random")
    with pytest.raises(nsbench.RunError, match=r"probe\.npz is damaged"):
        nsbench.report(root)
    run_agent(root / "original")
    assert read_probe(path)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_runs")
    for seed in (0, 1):
        run_agent(directory / str(seed), seed=seed)
    return directory


@pytest.mark.parametrize(
    ("engine", "library"),
    [("mujoco", "mujoco"), ("mujoco", "gymnasium"), ("mjx", "mujoco-mjx"), ("mjx", "brax")],
)
def test_runs_of_different_library_versions_are_separate(
    two_runs, tmp_path, no_figures, engine, library
):
    shutil.copytree(two_runs, tmp_path, dirs_exist_ok=True)
    for seed in (0, 1):
        edit_manifest(tmp_path / str(seed), engine=engine)
    current = read_manifest(tmp_path / "1")
    edit_manifest(tmp_path / "1", versions=current.versions | {library: "0.0.7"})
    old, name = read_manifest(tmp_path / "1"), f"{library} 0.0.7"

    report = nsbench.report(tmp_path)
    assert f"zero ({name})" in list(report.tables["leaderboard"].agent)
    assert f"{name} and {current.versions[library]}" in "\n".join(report.notes)
    with pytest.raises(nsbench.UsageError, match=name):
        nsbench.load(tmp_path)
    assert name in find_trial_difference(old, current)
    assert name in find_resume_conflict(old, current, 1)
    edit_manifest(tmp_path / "1", agent="other")
    with pytest.warns(UserWarning, match=name):
        nsbench.load(tmp_path)


def test_resume_rejects_an_edit_outside_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(writer.ProbeWriter, "submit", lambda *_: None)
    env = nsbench.make_env("reacher")
    run_agent(tmp_path, env=env)
    monkeypatch.setattr(type(env.task), "substeps", 3)
    with pytest.raises(nsbench.UsageError, match="environment has changed"):
        run_agent(tmp_path, env=nsbench.make_env("reacher"))


def test_fingerprint_covers_the_python_behind_a_callback():
    def hash_source(source, file_name="user.py"):
        namespace = {"np": np}
        exec(compile(source, file_name, "exec"), namespace)
        callback = namespace["Scaler"]().scale
        return compute_fingerprint(jax.make_jaxpr(lambda x: jax.pure_callback(callback, x, x))(1.0))

    source = """
OFFSET = 1
def shift(x):
    return np.tanh(x) + OFFSET
class Scaler:
    def __init__(self):
        self.gain = np.float32([2])
    def scale(self, x):
        return self.gain * shift(x) * 3
"""
    expected = hash_source(source)
    assert hash_source(f"# A comment.\n{source}", "moved.py") == expected
    for old, new in [("= 1", "= 2"), ("[2]", "[4]"), ("* 3", "* 5"), ("tanh", "sin")]:
        assert hash_source(source.replace(old, new)) != expected
