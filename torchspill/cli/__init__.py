"""The ``torchspill`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torchspill
from torchspill.cli.build import build
from torchspill.cli.doctor import doctor
from torchspill.cli.export import export
from torchspill.cli.plan import plan
from torchspill.ops.toolchain import INSTRUCTION_SETS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchspill", description="Plans a run, checks and prepares a machine, and exports checkpoints."
    )
    parser.add_argument("--version", action="version", version=f"torchspill {torchspill.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("plan", help="say what training a language model needs, from its config")
    command.add_argument("model", help="a name on the Hugging Face hub, a folder, or a config.json")
    command.add_argument("--budget", default="auto", help="such as 2GiB (default: what is free)")
    command.add_argument("--tokens", type=int, default=1024, help="in a step (default: 1024)")
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the config's")
    command.add_argument("--checkpointing", action="store_true", help="with gradient checkpointing")
    command.add_argument("--tflops", type=float, help="the speed of compute (default: this CPU's, measured)")
    command.add_argument("--spill-dir", type=_path, help="the folder to measure (default: the manager's)")
    command.set_defaults(
        run=lambda o: plan(o.model, o.budget, o.tokens, o.dtype, o.checkpointing, o.tflops, o.spill_dir)
    )

    command = commands.add_parser(
        "doctor", help="show versions, tiers, the disk's speed and each op's status"
    )
    command.add_argument("--spill-dir", type=_path, help="the folder to measure (default: the manager's)")
    command.set_defaults(run=lambda options: doctor(options.spill_dir))

    command = commands.add_parser("build", help="build the ops now, as for a container image")
    command.add_argument(
        "--instruction-set",
        choices=[*INSTRUCTION_SETS, "all"],
        help="default: this CPU's best. Use all for an image that will run on other CPUs",
    )
    command.add_argument(
        "--cuda",
        nargs="+",
        default=[],
        metavar="ARCH",
        help="such as sm_80 sm_90 (default: this GPU's, if any)",
    )
    command.set_defaults(run=lambda options: build(options.instruction_set, options.cuda))

    command = commands.add_parser("export", help="write a checkpoint's model as safetensors")
    command.add_argument("checkpoint", type=_path, help="a folder that save_checkpoint wrote")
    command.add_argument("output", type=_path, help="the file to write, or a folder for model.safetensors")
    command.add_argument(
        "--spill-dir", type=_path, help="it needs room for the model (default: the manager's)"
    )
    command.set_defaults(run=lambda options: export(options.checkpoint, options.output, options.spill_dir))

    options = parser.parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except (torchspill.TorchspillError, OSError) as error:
        print(f"torchspill: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _path(text: str) -> Path:
    """A shell leaves the ``~`` of ``--option=~/path`` as it is."""
    return Path(os.path.expanduser(text))
