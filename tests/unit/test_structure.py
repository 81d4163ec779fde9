"""Imports point one way. Private torch APIs and what tests know of the inside each stay in one place."""

import ast
import graphlib
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
from torch import nn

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
    if module.count(".") == 1 or module.startswith("torchspill._torch."):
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


def test_only_one_package_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[A-Za-z]")
    found = {path.parent.name for path in ROOT.glob("torchspill/**/*.py") if private.search(path.read_text())}
    assert found == {"_torch"}


# What a file under tests/ may name beside the public API. All else goes through support/inside.py.
PARTS_UNDER_TEST = {
    "unit/memory/schedule/test_planner.py": ["memory.schedule", "memory.stateful.blocks.Mode"],
    "unit/memory/paged/test_slicing.py": ["memory.paged.slicing"],
    "unit/memory/tiers/test_extents.py": ["memory.tiers.extents"],
    "unit/hf/test_plan.py": ["_sizes", "hf.estimate"],
    "unit/hf/test_chunked_loss.py": [
        "hf.chunked_loss",
        "nn.head",
        "_narrow_the_tiles_of_trl",
        "_CHUNKED_LOGPROB_CHUNK_SIZE",
    ],
    "unit/memory/test_budget.py": ["_sizes", "_host_memory", "memory.budget", "memory.policies"],
    "unit/checkpoint/test_checkpoints.py": ["checkpoint.boxes"],
    # Kernels, their builders, and the table of formats.
    "conftest.py": ["ops.native", "ops.toolchain"],
    "emulated/__init__.py": [
        "ops.builder",
        "ops.kernels",
        "ops.native",
        "ops.toolchain",
        "_arguments",
        "_compiler",
        "_flags",
        "_open",
    ],
    "support/blocks.py": ["quant.formats"],
    "unit/ops/test_builder.py": ["ops.builder", "ops.native", "ops.toolchain", "_library", "_loaded"],
    "unit/ops/test_byte_cast.py": ["_get_arch_info"],
    "unit/ops/test_rms_norm.py": ["ops.native"],
    "unit/quant/test_codecs.py": ["quant.formats"],
    "unit/quant/test_files.py": ["quant.scaled"],
    "unit/quant/test_qtensor.py": ["quant.formats", "quant.scaled"],
    "gpu/compile_kernels.py": ["ops.cuda_builder"],
    "gpu/test_kernels.py": [
        "ops.cublas",
        "ops.native",
        "quant.blocks",
        "quant.formats",
        "_ELEMENTS_OF_A_TILE",
    ],
    # The stand-in builds the CUDA kernels for the CPU.
    "gpu/stand_in/kernels.py": [
        "ops.build_cache",
        "ops.builder",
        "ops.cuda_builder",
        "ops.kernels",
        "ops.toolchain",
    ],
}


def private_attributes():
    """Those that the package defines, but for torch's own and the one that the manual offers."""
    source = "\n".join(path.read_text() for path in ROOT.glob("torchspill/**/*.py"))
    defined = re.findall(r"(?:\bself\.|\bdef |\bclass |^ {0,4})(_[A-Za-z]\w*)", source, re.MULTILINE)
    return set(defined) - {*dir(nn.Module()), "_quantizable_buffers"}


PRIVATE_ATTRIBUTES = private_attributes()


def is_internal(dotted):
    """Whether the name leads through something that its module does not export."""
    owner = importlib.import_module("torchspill")
    for name in dotted.split("."):
        if not inspect.ismodule(owner) or name.startswith("__") or dotted in ("cli", "cli.main"):
            break
        if name not in getattr(owner, "__all__", ()):
            # What does not exist is only text, such as an op's name.
            is_package = hasattr(owner, "__path__")
            return hasattr(owner, name) or bool(
                is_package and importlib.util.find_spec(f"{owner.__name__}.{name}")
            )
        owner = getattr(owner, name)
    return False


def insides_named_in(source):
    """By text, since tests also hold programs and patch targets in strings."""
    imports = re.compile(r"from (torchspill[\w.]*) import (\([^)]*\)|[\w, ]+)")
    source = imports.sub(
        lambda found: " ".join(f"{found[1]}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", found[2])),
        source,
    )
    modules = re.compile(r"(?<![\w.])torchspill\.(\w[\w.]*)")
    named = set(filter(is_internal, modules.findall(source)))
    source = re.sub(r"\b(?:self|super\(\))\.\w+|\btorch(?:\.\w+)+", "", source)  # Theirs, not ours.
    named |= (
        set(re.findall(r"""(?:\.|attr\([\w.]+, ["'])(_\w+)""", modules.sub("", source))) & PRIVATE_ATTRIBUTES
    )
    # That the spill file is moved by these calls is a detail too.
    return named | set(re.findall(r"\b(?:preadv|pwritev)\b", source))


def test_tests_reach_the_inside_through_one_module():
    found = []
    for path in sorted(ROOT.glob("tests/**/*.py")):
        name = path.relative_to(ROOT / "tests").as_posix()
        if name not in ("support/inside.py", "unit/test_structure.py"):
            allowed = tuple(f"{part}." for part in PARTS_UNDER_TEST.get(name, ()))
            found += [
                (name, each)
                for each in insides_named_in(path.read_text())
                if not f"{each}.".startswith(allowed)
            ]
    assert not found, "Use the public API, or add a function to tests/support/inside.py."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from torchspill.memory import Ledger, budget as b", {"memory.budget"}),
        ("from torchspill import (\n    Manager,\n    _sizes,\n)", {"_sizes"}),
        ("import torchspill.checkpoint.save", {"checkpoint.save"}),
        ('patch.setattr("torchspill.memory.budget.parse_budget", f)', {"memory.budget.parse_budget"}),
        ("self.manager.PRIVATE.close()", {"PRIVATE"}),
        ('getattr(manager, "PRIVATE")', {"PRIVATE"}),
        ('patch.setattr(os, "pwritev", f)', {"pwritev"}),
        ("torchspill.nn.Linear(1, 1)._buffers, self.PRIVATE, torchspill.Manager.close", set()),
    ],
)
def test_each_way_to_the_inside_is_seen(source, expected):
    private = min(PRIVATE_ATTRIBUTES)
    assert insides_named_in(source.replace("PRIVATE", private)) == {
        name.replace("PRIVATE", private) for name in expected
    }
