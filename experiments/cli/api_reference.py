"""Builds docs/api.md from the signatures and docstrings of the public names."""

import abc
import ast
import inspect
import re
import textwrap
from typing import Any

import nsbench
from nsbench.registry import Registry

_HEADER = """\
# API reference

`nsbench list --api` generates this page from the source. `help(nsbench.NAME)` also shows types,
return values and exceptions. [Running](running.md) and [Extending](extending.md) have examples.

## Registries

{registries} map names to classes. `@nsbench.AGENTS.register("mine")` adds an entry."""
_OMITTED_SECTIONS = re.compile(r"\n\n(Returns|Raises):(\n .*)+")


def build_page() -> str:
    entries = {name: getattr(nsbench, name) for name in nsbench.__all__}
    registries = [name for name, entry in entries.items() if isinstance(entry, Registry)]
    testing = vars(entries.pop("testing"))
    entries |= {f"testing.{name}": x for name, x in testing.items() if name.startswith("check_")}
    plots = entries.pop("plots")
    entries |= {f"plots.{name}": getattr(plots, name) for name in plots.__all__}
    sections = [_HEADER.format(registries=", ".join(f"`{name}`" for name in registries))]
    for name in sorted(entries.keys() - registries, key=lambda name: (name.lower(), name)):
        sections.append(f"## `{name}`\n\n```py\n{_format_stub(entries[name])}\n```")
    return "\n\n".join(sections)


def _format_stub(entry: Any) -> str:
    """Returns the stub of a function, or of a class with its fields and documented methods."""
    if not inspect.isclass(entry):
        return _format_function(entry)
    lines = inspect.getsource(entry).splitlines()
    definition: Any = ast.parse("\n".join(lines)).body[0]
    stub = lines[: definition.lineno]
    for node in definition.body:
        if not isinstance(node, ast.FunctionDef):
            field = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            stub.append(re.sub(r'= _\w+\(.*"(.+)"\)', r" # \1", field))  # A generated property.
        elif _is_public(entry, node):
            decorators = "".join(f"@{ast.unparse(x)}\n" for x in node.decorator_list)
            method = _format_function(getattr(entry, node.name))
            stub += ["", textwrap.indent(decorators + method, "    ")]
    return "\n".join(line for line in stub if not line.lstrip().startswith("_"))


def _is_public(cls: type, method: ast.FunctionDef) -> bool:
    """Returns whether `method` is documented, or is the constructor of a base class for users."""
    if method.name == "__init__":
        return isinstance(cls, abc.ABCMeta)
    return bool(ast.get_docstring(method)) and not method.name.startswith("_")


def _format_function(member: Any) -> str:
    """Returns the signature, without annotations, and the docstring of a function or property."""
    function = getattr(member, "fget", getattr(member, "func", member))
    signature = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    header = f"def {function.__name__}{inspect.Signature(parameters)}:"
    header = textwrap.fill(header, 96, subsequent_indent=" " * 8)
    docstring = _OMITTED_SECTIONS.sub("", inspect.cleandoc(function.__doc__ or ""))
    return header + (textwrap.indent(f'\n"""{docstring}"""', "    ") if docstring else " ...")
