"""Imports point one way, and private torch APIs stay in one module."""

import ast
import graphlib
import re
from pathlib import Path

from support import ROOT


def layers():
    """The rows of the architecture page's table, each as the names of its modules or packages."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE):
        first, *siblings = map(Path, re.findall(r"`(.*?)`", row))
        paths = [first, *(first.parent / name for name in siblings)]
        yield tuple(".".join(("torchspill", *path.with_suffix("").parts, "")) for path in paths)


LAYERS = list(layers())


def imports():
    """For each module, those of the package that it imports as it loads."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("torchspill/**/*.py")}
    found = {}
    for name, path in paths.items():
        statements = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        named = [(f"{node.module}.{alias.name}", node.module) for node in statements for alias in node.names]
        found[name] = {
            next(each for each in (whole, f"{whole}.__init__", module, f"{module}.__init__") if each in paths)
            for whole, module in named
            if module.startswith("torchspill")
        }
    return found


def layer_of(module):
    """A package's ``__init__`` is at its top. What is in no package is below the table."""
    if module.startswith("torchspill.__"):
        return -1
    if module.count(".") == 1:
        return len(LAYERS)
    module = module.replace("memory.__init__", "memory.manager")
    (layer,) = (index for index, names in enumerate(LAYERS) if f"{module}.".startswith(names))
    return layer


def test_no_layer_imports_one_above_it_and_there_is_no_cycle():
    graph = imports()
    assert not [
        (module, other) for module in graph for other in graph[module] if layer_of(other) < layer_of(module)
    ]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_only_one_module_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[A-Za-z]")
    found = [path.name for path in ROOT.glob("torchspill/**/*.py") if private.search(path.read_text())]
    assert found == ["_torch_private.py"]
