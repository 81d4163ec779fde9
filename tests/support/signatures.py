"""The public API as lines of text, and what a later API breaks of them.

A line is a signature, such as ``f(a, b=1)``, or a fact that must stay true. To hold a release's API:

    PYTHONPATH=tests python -m support.signatures > tests/stored/api-VERSION.txt
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import inspect
import re
from inspect import Parameter
from unittest import mock

import torch

import torchspill
from torchspill.cli import main

from . import ROOT

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Source(str):
    """A default, as it is written."""

    __repr__ = str.__str__


def _signature(function, drop=0):
    def bare(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = _Source(f"{type(default).__name__}.{default.name}")
        return parameter.replace(annotation=Parameter.empty, default=default)

    return str(inspect.Signature(map(bare, list(inspect.signature(function).parameters.values())[drop:])))


def _is_ours(cls):
    return cls.__module__.startswith("torchspill")


def _bases(name, cls, public):
    """Internal ones may come and go."""
    for base in cls.__mro__:
        if base in (object, BaseException, Exception) or (base is cls and name.startswith("torchspill.")):
            continue
        if base in public:
            yield f"{name} derives from {base.__name__}"
        elif not _is_ours(base) and not re.match(r"abc|typing|torch\._", base.__module__):
            yield f"{name} derives from {base.__module__.partition('.')[0]}.{base.__name__}"


def _members(name, cls, instance, is_wanted):
    members = {member for base in cls.__mro__ if _is_ours(base) for member in vars(base)}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    attributes = set(getattr(instance, "__dict__", ()))
    if isinstance(instance, torch.nn.Module):
        attributes -= set(vars(torch.nn.Module()))
    for member in sorted(members | fields | attributes):
        if (member.startswith("_") and member != "_quantizable_buffers") or not is_wanted(member):
            continue
        value = inspect.getattr_static(cls, member, None)
        if isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member}{_signature(getattr(cls, member))}"
        elif inspect.isfunction(value):
            yield f"{name}.{member}{_signature(value, drop=1)}"
        else:
            yield f"{name} has {member}"
            if isinstance(value, str | int | float) and member not in fields:
                yield f"{name}.{member} is {value!r}"


def _exported(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from _exported(value)
        else:
            yield f"{module.__name__}.{name}", value


def _instances():
    """For the attributes that only an instance has."""
    codes, scales = torch.ones(2, 2, dtype=torch.int8), torch.ones(2)
    made = [torchspill.BudgetError(""), torchspill.nn.Module()]
    made += [torchspill.quant.QTensor(torch.zeros(1, 34, dtype=torch.uint8), "Q8_0")]
    made += [torchspill.quant.ScaledTensor(codes, scales, "int8", -1, torch.float32, False)]
    return {type(each): each for each in made}


def _errors_raised(public):
    """The manual gives their bases, and not their classes."""
    for cause, call in {
        "an unknown option": lambda: torchspill.Manager("1MiB", eviction="?"),
        "an unreadable budget": lambda: torchspill.Manager("?"),
        "a wrong shape": lambda: torchspill.ops.rms_norm(torch.ones(2), torch.ones(3)),
        "a wrong dtype": lambda: torchspill.ops.rms_norm(torch.ones(2).long(), torch.ones(2)),
        "a missing checkpoint": lambda: torchspill.load_checkpoint(ROOT / "missing", torch.nn.Module()),
    }.items():
        try:
            call()
        except Exception as error:
            yield from _bases(f"the error for {cause}", type(error), public)


def command_lines(name, parser):
    """A command's arguments are positional parameters, and its flags are keywords."""
    parameters, facts = [], []
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command, inner in action.choices.items():
                facts += command_lines(f"{name} {command}", inner)
            continue
        default = Parameter.empty if action.required else action.default
        kind = Parameter.KEYWORD_ONLY if action.option_strings else Parameter.POSITIONAL_ONLY
        spelling = max(action.option_strings, key=len, default=action.dest)
        parameters.append(Parameter(spelling.lstrip("-").replace("-", "_"), kind, default=default))
        for flag in action.option_strings or [action.dest]:
            facts += [f"{name} {flag} takes {1 if action.nargs is None else action.nargs}"]
            facts += [f"{name} {flag} may be {choice}" for choice in action.choices or ()]
    return [f"{name}{inspect.Signature(sorted(parameters, key=lambda each: each.kind))}", *facts]


def _parser():
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        main([])
    return parse.call_args.args[0]


def describe(is_wanted=lambda member: True):
    exported, instances = dict(_exported(torchspill)), _instances()
    public = {value for value in exported.values() if inspect.isclass(value)}
    for name, value in exported.items():
        if not inspect.isclass(value):
            yield f"{name}{_signature(value)}" if callable(value) else f"{name} exists"
            continue
        yield from _bases(name, value, public)
        constructors = (vars(base).get(each) for base in value.__mro__ for each in ("__new__", "__init__"))
        constructor = next(filter(None, constructors))
        constructor = getattr(constructor, "__func__", constructor)
        # Results and enums are not for users to make.
        if inspect.isfunction(constructor) and not (
            dataclasses.is_dataclass(value) or issubclass(value, enum.Enum)
        ):
            yield f"{name}{_signature(constructor, drop=1)}"
        yield from _members(name, value, instances.get(value), is_wanted)
    yield from _members("the accelerator", type(torchspill.get_accelerator()), None, is_wanted)
    yield from (f"torchspill.ops.__compatible_ops__ has {op}" for op in torchspill.ops.__compatible_ops__)
    yield from _errors_raised(public)
    yield from command_lines("torchspill", _parser())


def _parameters(signature):
    """Each one's kind, and its default as text or None."""
    node = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [(each, POSITIONAL[0]) for each in node.posonlyargs] + [
        (each, POSITIONAL[1]) for each in node.args
    ]
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults + node.kw_defaults
    named = positional + [(each, Parameter.KEYWORD_ONLY) for each in node.kwonlyargs]
    found = {
        each.arg: (kind, default and ast.unparse(default))
        for (each, kind), default in zip(named, defaults, strict=True)
    }
    variadic = zip(("*", "**"), (node.vararg, node.kwarg), VARIADIC, strict=True)
    return found | {stars: (kind, None) for stars, each, kind in variadic if each}


def _takes_every_call(old, new):
    old, new = _parameters(old), _parameters(new)
    before, after = ([name for name, (kind, _) in each.items() if kind in POSITIONAL] for each in (old, new))
    # A new positional would take what went to *args.
    if before != (after if "*" in old else after[: len(before)]) or old.keys() - new.keys():
        return False
    for name, (kind, default) in new.items():
        if name not in old:
            if default is None and kind not in VARIADIC:
                return False
        elif kind not in (old[name][0], Parameter.POSITIONAL_OR_KEYWORD) or old[name][1] not in (
            None,
            default,
        ):
            return False
    return True


def broken(stored, current):
    """The stored lines that no longer hold."""
    current = set(current)
    signatures = {name: f"({rest}" for name, _, rest in (line.partition("(") for line in current) if rest}

    def holds(line):
        name, _, rest = line.partition("(")
        return line in current or (
            rest and name in signatures and _takes_every_call(f"({rest}", signatures[name])
        )

    return [line for line in stored if not holds(line)]


if __name__ == "__main__":
    # A member is public if the manual names it. It describes Ledger.total without its name.
    manual = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md") if path.name != "architecture.md")
    words = {"total", *re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", manual)))}
    words -= {"discard", "format", "parts", "numpy", "requires_grad_", "share_memory_"}  # Of other things.
    print(*describe(words.__contains__), sep="\n")
