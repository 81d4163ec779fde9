"""Python runs this as it starts. It only waits for torch, which loads when the program chooses."""

import importlib
import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_torchspill() -> None:
    if "torchspill" not in sys.modules:  # Otherwise that is what imports torch.
        try:
            importlib.import_module("torchspill")
        except ImportError as error:
            print(f"torchspill: {sys.executable} cannot page its models: {error}.", file=sys.stderr)


def _start() -> None:
    importlib.import_module("torchspill.cli.everything").start()


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    when_imported = runpy.run_path(os.path.join(_HERE, "..", "..", "_imports.py"))["when_imported"]
    when_imported("torchspill", _start)
    when_imported("torch", _import_torchspill)
    _run_the_one_that_this_hides()
