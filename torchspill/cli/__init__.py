"""The ``torchspill`` command."""

import argparse
import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

import torchspill
from torchspill.cli.build import build
from torchspill.cli.doctor import doctor
from torchspill.cli.export import export
from torchspill.cli.plan import Machine, plan
from torchspill.cli.run import run
from torchspill.hf.estimate.outline import Recipe
from torchspill.ops.toolchain import INSTRUCTION_SETS


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchspill",
        description="Pages a program, plans a run, checks a machine, and exports checkpoints.",
    )
    parser.add_argument("--version", action="version", version=f"torchspill {torchspill.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    _add_run(commands.add_parser("run", help="run a program, with its models paged", allow_abbrev=False))
    _add_plan(commands.add_parser("plan", help="say what training a language model needs, from its config"))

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


def _add_run(command: argparse.ArgumentParser) -> None:
    add, switch = command.add_argument, argparse.BooleanOptionalAction
    command.usage = "%(prog)s [OPTION ...] (SCRIPT | COMMAND | -m MODULE) [ARG ...]"
    add(
        "--budget",
        default="auto",
        help="for each process: 8GiB, or cuda=20GiB,cpu=48GiB (default: what is free)",
    )
    add("--device", help="the GPU to page for, such as cuda:1 (default: the first that a model moves to)")
    add("--spill-dir", type=_path, help="the folder for the spill file (default: ~/.cache/torchspill)")
    add("--placement", default="auto", help="what stays on a GPU: auto, cpu or cuda")
    add("--eviction", default="heap", help="heap or queue")
    add("--update-on", default="device", help="device, or cpu to keep optimizer state in RAM beside a GPU")
    add("--activations", action=switch, default=True, help="page what is saved for the backward pass")
    add(
        "--tune-allocator",
        action=switch,
        default=True,
        help="change allocators, so that RSS follows the budget",
    )
    add("--checksums", action=switch, default=False, help="check each block that comes back from the disk")
    add("--in-place", action=switch, help="read weights from their own files (default: where that is safe)")
    add("--report", action="store_true", help="print the manager's report at the end")
    add("--timeline", type=_path, metavar="PATH", help="write the last step's timeline there, as HTML")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    add(
        "program", nargs=argparse.REMAINDER, help="a script, or a command such as torchrun, and its arguments"
    )
    command.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> bool:
    given = {name: getattr(options, name) for name in inspect.signature(torchspill.Manager).parameters}
    if "=" in options.budget:
        given["budget"] = {
            tier.strip(): size for tier, _, size in (p.partition("=") for p in options.budget.split(","))
        }
    if options.device is not None and options.device.isdecimal():
        given["device"] = int(options.device)
    words = (
        options.program[options.program[:1] == ["--"] :]
        if options.module is None
        else ["-m", *options.module, *options.program]
    )
    run(words, given, options.report, options.timeline, options.in_place)


def _add_plan(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a name on the Hugging Face hub, a folder, a config.json or a .gguf file")
    add("--budget", default="auto", help="such as 2GiB, where compute runs (default: what is free)")
    add("--tokens", type=int, default=1024, help="in a step (default: 1024)")
    add("--batch", type=int, help="the sequences that they make (default: as few as the model allows)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the config's")
    add("--checkpointing", action="store_true", help="with gradient checkpointing")
    add("--chunked-loss", action="store_true", help="with hf.use_chunked_loss")
    add("--lora", type=int, metavar="RANK", help="train an adapter, on a frozen base")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: every linear layer)")
    add("--quantize", metavar="FORMAT", help="the frozen base's, such as q4_k")
    add("--gpu", metavar="SIZE", help="plan for a GPU with this much memory, such as 24GiB")
    add("--link", type=float, default=25.0, metavar="GB_PER_S", help="to that GPU (default: 25)")
    add("--ram", metavar="SIZE", help="the host's budget beside that GPU (default: what is free)")
    add("--tflops", type=float, help="the speed of compute (default: this CPU's, measured)")
    add("--spill-dir", type=_path, help="the folder to measure (default: the manager's)")
    command.set_defaults(run=_plan)


def _plan(options: argparse.Namespace) -> bool:
    given: dict[str, Any] = vars(options) | {
        "dtype": getattr(torch, options.dtype) if options.dtype else None,
        "lora_targets": tuple((options.lora_targets or "").replace(",", " ").split()),
    }
    recipe, machine = ({field.name: given[field.name] for field in fields(cls)} for cls in (Recipe, Machine))
    return plan(Recipe(**recipe), Machine(**machine))


def _path(text: str) -> Path:
    """A shell leaves the ``~`` of ``--option=~/path`` as it is."""
    return Path(os.path.expanduser(text))
