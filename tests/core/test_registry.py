import pytest

import nsbench
from nsbench.registry import Registry

pytestmark = pytest.mark.usefixtures("scratch_registries")


def test_register_rejects_a_builtin_name():
    with pytest.raises(nsbench.UsageError, match="exists already"):
        nsbench.AGENTS.register("avg")(type("Custom", (), {}))


def test_register_rejects_a_builtin_name_for_a_class_from_the_same_factory():
    with pytest.raises(nsbench.UsageError, match="exists already"):
        nsbench.AGENTS.register("oracle_avg")(nsbench.oracle(nsbench.AGENTS["stream_ac"]))


def test_register_lets_a_module_replace_its_own_entry():
    registry = Registry("example")
    registry.register("custom")(lambda: 1)
    registry.register("custom")(lambda: 2)
    assert registry["custom"]() == 2


def test_lookup_suggests_the_closest_name():
    with pytest.raises(nsbench.UsageError, match=r"unknown agent 'avgg'\. Did you mean avg"):
        nsbench.AGENTS["avgg"]
