import dataclasses

import jax
import pytest

import nsbench
from nsbench.settings import flatten_settings, override_settings

SPEC = nsbench.Spec((3,), 2, 100)


def test_override_parses_text_by_the_type_of_the_field():
    overrides = {"width": "1_024", "gamma": "1", "filter.reward.lr": "1e-4"}
    flat = flatten_settings(nsbench.make_agent("context_avg", SPEC, **overrides).settings)
    assert [repr(flat[name]) for name in overrides] == ["1024", "1.0", "0.0001"]


def test_settings_pytree_has_floats_as_leaves_and_other_fields_as_structure():
    def flatten_tree(**overrides):
        return jax.tree.flatten(nsbench.make_agent("avg", SPEC, **overrides).settings)

    assert flatten_tree(alpha=0.5)[0] == [6.3e-3, 8.7e-3, 0.5, 0.99]
    assert flatten_tree(alpha=0.5)[1] == flatten_tree()[1] != flatten_tree(width=8)[1]


def test_override_of_a_registry_choice_selects_the_settings_of_the_entry(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class CustomSettings(nsbench.Settings):
        lr: float = 1
        gated: bool = True

    class CustomFilter(nsbench.Filter):
        defaults, size, init, update = CustomSettings(), 5, None, None

    monkeypatch.setitem(nsbench.FILTERS, "custom", CustomFilter)
    overrides = {"filter.lr": "0.5", "filter": "custom", "filter.gated": "False"}
    agent = nsbench.make_agent("context_avg", SPEC, **overrides)
    assert (agent.filter.settings, agent.learner.context_size) == (CustomSettings(0.5, False), 5)
    with pytest.raises(nsbench.UsageError, match=r"unknown setting 'agent\.filter\.hazard'"):
        nsbench.make_agent("context_avg", SPEC, **overrides, **{"filter.hazard": 0.1})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("widht", 8, "Did you mean agent.width"),
        ("width", "wide", "agent.width must be a number"),
        ("width", 1.5, "must be an integer"),
        ("width", 0, "from 1 to 8,192"),
        ("gamma", "1.5", "from 0 to 1"),
        ("actor_lr", "nan", "finite"),
        ("actor_lr", "0,01", "must be a number"),
        ("actor_lr", -1, "at least 0"),
        ("filter", "changepoint", "Did you mean change_point"),
    ],
)
def test_override_rejects_an_invalid_value_by_name(name, value, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent("context_avg", SPEC, **{name: value})


def test_override_checks_the_type_of_a_string_setting():
    @dataclasses.dataclass(frozen=True)
    class Named(nsbench.Settings):
        label: str = "a"

    assert override_settings(Named(), {"label": "b"}).label == "b"
    with pytest.raises(nsbench.UsageError, match="label must be a str, not 1"):
        override_settings(Named(), {"label": 1})
