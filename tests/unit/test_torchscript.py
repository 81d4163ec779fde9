"""TorchScript's savers read raw memory, which paged and quantized tensors do not have."""

import io
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.package import PackageExporter

import torchspill
from torchspill import TorchspillError

from support import assert_same_bits, evict_all, is_paged

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|Lite Interpreter).*:DeprecationWarning")

X = torch.linspace(-1, 1, 256).view(2, 128)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).requires_grad_(False).eval()


class InAList(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.weights = [layer.weight for layer in model]

    def forward(self, x):
        return x @ self.weights[1]


class Box:
    def __init__(self, weight: torch.Tensor):
        self.weight = weight


class InAnObject(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.box = Box(model[0].weight)

    def forward(self, x):
        return x @ self.box.weight


def as_a_default(model):
    class Model(nn.Module):
        def forward(self, x, weight: torch.Tensor = model[0].weight):
            return x @ weight

    return torch.jit.script(Model())


def to_package(script, path):
    gate = mock.patch("torch.package.package_exporter._gate_torchscript_serialization", False)
    with gate, PackageExporter(io.BytesIO()) as exporter:
        exporter.save_pickle("model", "model.pkl", script)


SCRIPTS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X),
    "function": lambda model: torch.jit.trace(lambda x: model(x), X),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "list": lambda model: torch.jit.script(InAList(model)),
    "object": lambda model: torch.jit.script(InAnObject(model)),
    "default": as_a_default,
    "fork": lambda model: torch.jit.trace(lambda x: torch.jit.wait(torch.jit.fork(model, x)), X),
}
SAVERS = {
    "file": torch.jit.save,
    "buffer": lambda script, path: torch.jit.save(script, io.BytesIO()),
    "mobile": lambda script, path: script._save_for_lite_interpreter(str(path)),
    "flatbuffer": torch.jit.save_jit_module_to_flatbuffer,
    "package": to_package,
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_paged_script_runs_and_is_not_saved_until_the_manager_closes(kind, manager, tmp_path):
    model, path = build(), str(tmp_path / "model.pt")
    expected = SCRIPTS[kind](build())(X)
    manager.manage(model)
    evict_all(manager)
    assert is_paged(model[0].weight)
    script = SCRIPTS[kind](model)
    assert_same_bits(script(X), expected)
    with pytest.raises(TorchspillError, match=r"paged\. Call manager\.close"):
        torch.jit.save(script, path)
    manager.close()
    with pytest.raises(TorchspillError, match="before you script"):
        torch.jit.save(script, path)
    torch.jit.save(SCRIPTS[kind](model), path)
    assert_same_bits(torch.jit.load(path)(X), expected)


@pytest.mark.parametrize("saver", SAVERS)
def test_each_saver_names_the_tensor_and_leaves_the_file_alone(saver, manager, tmp_path):
    model, path = build(), tmp_path / "model.pt"
    SAVERS[saver](torch.jit.script(build()), path)
    path.write_bytes(b"earlier")
    manager.manage(model)
    with pytest.raises(TorchspillError, match=r"'0\.weight'"):
        SAVERS[saver](torch.jit.script(model), path)
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize("format", ["Q8_0", "int8"])
def test_a_quantized_script_is_not_saved(format):
    model = build()
    torchspill.nn.quantize_model(model, format)
    with pytest.raises(TorchspillError, match=r"'0\.weight', as it is quantized"):
        torch.jit.save(torch.jit.trace(model, X), io.BytesIO())


WITH_AN_OBJECT = """
import enum, sys, torch

class TensorKind(enum.Enum):
    WIDE = 3

class Scale:
    def __init__(self):
        self.by = 2

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(128, 4)
        self.scale = Scale()

    def forward(self, x):
        return x @ self.weight.T * self.scale.by * self.times(TensorKind.WIDE)

    def times(self, kind: TensorKind):
        return kind.value

torch.jit.save(torch.jit.script(Model()), sys.argv[1])
"""


def test_an_ordinary_script_still_saves_with_a_class_that_python_lacks(manager, tmp_path):
    (tmp_path / "make.py").write_text(WITH_AN_OBJECT)
    subprocess.run([sys.executable, tmp_path / "make.py", tmp_path / "first.pt"], check=True)
    manager.manage(build())
    script = torch.jit.load(tmp_path / "first.pt")
    torch.jit.save(script, tmp_path / "second.pt")
    assert_same_bits(torch.jit.load(tmp_path / "second.pt")(X), script(X))
