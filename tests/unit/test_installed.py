"""The package as users get it: outside the checkout, with no optional dependency."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

from packaging.requirements import Requirement

from support import ROOT

PROGRAM = """
import importlib.util, json, torch, torchspill
model = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(8)))
manager, optimizer = torchspill.manage(model, "128KiB"), torch.optim.AdamW(model.parameters())
for _ in range(2):
    model(torch.ones(4, 96)).sum().backward()
    optimizer.step()
torchspill.ops.UtilsBuilder().load().cast_to_byte_tensor(torch.ones(1))
extras = [name for name in ("transformers", "safetensors", "psutil") if importlib.util.find_spec(name)]
print(json.dumps([torchspill.__file__, manager.stats().bytes_read, extras]))
"""


def link_requirements(distribution, folder):
    """Puts in ``folder`` what a distribution requires, from this environment."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, folder)


def test_a_wheel_made_from_the_sdist_trains_and_builds(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "torchspill", source / "torchspill", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    shutil.unpack_archive(next(source.glob("dist/*.whl")), installed, "zip")

    def files_in(folder):
        return {path.relative_to(folder) for path in (folder / "torchspill").rglob("*.*")}

    assert files_in(installed) == files_in(source) and (installed / "torchspill/py.typed").exists()
    (metadata,) = installed.glob("*.dist-info")
    assert "Apache License" in (metadata / "licenses" / "LICENSE").read_text()
    link_requirements(importlib.metadata.Distribution.at(metadata), installed)
    environment = os.environ | {"PYTHONPATH": str(installed), "TORCHSPILL_CACHE_DIR": str(tmp_path / "built")}
    command = [sys.executable, "-S", "-c", PROGRAM]
    output = subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout
    path, bytes_read, extras = json.loads(output)
    assert path.startswith(str(installed)) and bytes_read > 0 and not extras
