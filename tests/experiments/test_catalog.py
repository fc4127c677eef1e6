import re

import pytest

import nsbench
from nsbench.experiments.cli import api_reference, catalog
from nsbench.settings import flatten_settings

pytestmark = pytest.mark.xdist_group("catalog")


@pytest.fixture(scope="module")
def sections():
    return {x.title: x.entries for x in catalog.list_sections(load_brax=False)}


def expand_settings(sections, title, name):
    """Returns an entry's listed settings, following its references to other entries."""
    settings = {}
    for item in "".join(sections[title][name]).partition("settings: ")[2].split(", "):
        if reference := re.fullmatch(r"see `(\w+)`", item):
            settings |= expand_settings(sections, title, reference[1])
        elif item:
            key, value = item.split("=")
            settings[key] = value
            if key in ("network", "update_rule", "conditioning", "filter", "detector"):
                nested = expand_settings(sections, f"{key.replace('_', ' ').capitalize()}s", value)
                settings = {k: x for k, x in settings.items() if not k.startswith(f"{key}.")}
                settings |= {f"{key}.{name}": x for name, x in nested.items()}
    return settings


def test_catalog_determines_every_default_of_every_agent(sections):
    for name, agent_class in nsbench.AGENTS.items():
        expected = {key: str(x) for key, x in flatten_settings(agent_class.defaults).items()}
        assert expand_settings(sections, "Agents", name) == expected, name


def test_catalog_does_not_repeat_the_settings_of_a_wrapped_agent(sections):
    assert (
        sections["Agents"]["context_avg"][-1]
        == "settings: see `avg`, conditioning=sign, filter=change_point"
    )


def test_api_page_has_every_public_name_and_no_private_method():
    page = api_reference.build_page()
    assert all(f"`{name}" in page for name in nsbench.__all__)
    assert "bin_steps=1000" in page and not re.search(r"\b_[a-z]\w*\(", page)
