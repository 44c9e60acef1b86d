"""The rules that docs/internals.md states about the source."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_laplace_vi

ROOT = Path(pyro_laplace_vi.__file__).parent
MODULES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}
# Python documents these, of named tuples and of `os`.
PUBLIC_IN_EFFECT = {"_replace", "_asdict", "_exit"}


def imports_of(name):
    """The part of the package, or the other library, that each import of a module names."""
    folders = name.split("/")[:-1]
    for node in ast.walk(MODULES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folders[: len(folders) + 1 - node.level] if node.level else []
            yield ".".join([*base, node.module or node.names[0].name])


def test_imports_point_down_the_table_in_the_docs():
    page = (Path(__file__).parents[1] / "docs" / "internals.md").read_text()
    table = page.split("## The source")[1].split("\n## ")[0]
    parts = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", table, re.MULTILINE)
    assert set(parts) == {re.split(r"[/.]", name)[0] for name in MODULES}
    for name in MODULES:
        above = parts[: parts.index(re.split(r"[/.]", name)[0])]
        assert not [other for other in imports_of(name) if other.split(".")[0] in above], name


@pytest.mark.parametrize("part", ["gaussian", "roms", "approx", "infer", "blackbox"])
def test_the_core_does_not_import_pyro(part):
    imported = {other for name in MODULES if name.startswith(part) for other in imports_of(name)}
    assert "torch" in imported
    assert not [other for other in imported if other.split(".")[0] == "pyro"]


def test_private_names_of_other_libraries_stand_in_one_file():
    nodes = {name: list(ast.walk(tree)) for name, tree in MODULES.items()}
    others = [node for name in MODULES if name != "private_api.py" for node in nodes[name]]
    attributes = [node for node in others if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in others if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.target.id
        for node in others
        if isinstance(getattr(node, "simple", None), int) and node.simple
    }
    ours |= {
        t.id
        for node in others
        if isinstance(node, ast.Assign)
        for t in node.targets
        if isinstance(t, ast.Name)
    }
    private = {node.attr for node in attributes if re.match(r"_[a-zA-Z]", node.attr)}
    assert private - ours - PUBLIC_IN_EFFECT == set()
    imported = {other for name in MODULES if name != "private_api.py" for other in imports_of(name)}
    assert not [other for other in imported if "._" in other]


def test_slow_libraries_are_not_loaded_on_import():
    code = "import sys, pyro_laplace_vi; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded and not {"pandas", "scipy.sparse", "scipy.linalg"} & set(loaded)
