"""The rules on imports that import-linter cannot check."""

import ast
from pathlib import Path

import nsbench

PACKAGE = Path(nsbench.__file__).parent
OUTER_PACKAGES = ("agents", "envs", "experiments")


def test_core_does_not_use_outer_packages_through_lazy_attributes():
    outer_names = {k for k, x in nsbench._MODULES.items() if x.split(".")[1] in OUTER_PACKAGES}
    paths = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")]
    uses = [
        (path.name, node.attr)
        for path in paths
        if path.parent.name not in OUTER_PACKAGES and path.name != "testing.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "nsbench"
        if node.attr in outer_names
    ]
    assert uses == []


def test_submodules_do_not_shadow_public_names():
    assert {path.stem for path in PACKAGE.iterdir()} & set(nsbench.__all__) == {"plots", "testing"}
