"""What paging needs to know about each op."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from torchspill import _torch as private


class Route(Enum):
    COMPOSITE = auto()  # Made of other ops. It arrives whole only under inference mode.
    PYTHON_KERNEL = auto()  # Another library's, whose own ops show what it reads and writes.
    SCATTER_GRADIENTS = auto()  # FSDP2's copy into a reduce-scatter.
    VIEW = auto()
    METADATA = auto()  # Reads or changes only a layout.
    SET = auto()
    RESIZE = auto()
    FACTORY = auto()  # Uses only its operand's shape and dtype.
    LIST = auto()  # Treats the tensors of its lists one by one.
    COLLECTIVE = auto()  # Goes on using its operands after it returns.
    CONCATENATE = auto()
    COPY = auto()
    CONVERT = auto()
    RECORD_STREAM = auto()
    KERNEL = auto()

    __hash__ = object.__hash__


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops whose CPU kernels divide their work in one of the two ways that slicing.py can reproduce.
_ELEMENTWISE = _names("""
    _to_copy abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or ceil clamp clamp_max clamp_min clone
    copy div eq equal exp fill floor ge gt isnan le lerp log logical_and logical_not logical_or lt
    maximum minimum mul nan_to_num ne neg pow reciprocal round rsqrt rsub sgn sign sqrt sub trunc where zero
""")
# Common ops whose results are always new and dense, and whose kernels use no lazy conjugation.
_PLAIN = _names("""
    addmm addmv baddbmm bmm convolution convolution_backward dot embedding index index_select mean mm mv
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward sum _grouped_mm
""")
_FUSED_OPTIMIZERS = _names("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
_NORMS = _names("norm linalg_vector_norm linalg__powsum _foreach_norm _foreach_powsum")
_REARRANGING = _names("_to_copy cat clone copy_ stack")
_OVERWRITES = _names("copy_ fill_ zero_ _foreach_copy_ _foreach_zero_")
_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_LAYOUT_QUERIES = _names("is_same_size is_set_to is_pinned _has_same_storage_numel")
_BLANK_FACTORIES = _names("empty_like zeros_like new_empty new_empty_strided new_zeros")
_FACTORIES = _BLANK_FACTORIES | _names(
    "ones_like full_like rand_like randn_like randint_like new_ones new_full"
)
# BatchNorm's kernels update these without saying so in their schemas.
_UNDECLARED_WRITES = _names("running_mean running_var")
# Kernels that call other ops, which autocast would see, though it has no rule for the kernel itself.
_AUTOCAST_INSIDE = _names("_transformer_encoder_layer_fwd _native_multi_head_attention _trilinear")
# Other libraries whose schemas can be trusted. Their frozen weights would otherwise be written in each step.
_DECLARE_THEIR_WRITES = _names("bitsandbytes quanto torchao")
_POINT_TO_POINT = _names("send recv_ recv_any_source_")
_OWN_ROUTES = {
    "cat": Route.CONCATENATE,
    "copy_": Route.COPY,
    "_to_copy": Route.CONVERT,
    "record_stream": Route.RECORD_STREAM,
}
_OTHERS_ROUTES = {
    "fsdp::all_gather_copy_in": Route.PYTHON_KERNEL,
    "fsdp::chunk_cat": Route.SCATTER_GRADIENTS,
    "transformers::grouped_mm_fallback": Route.PYTHON_KERNEL,
    "transformers::grouped_mm_fallback_backward": Route.PYTHON_KERNEL,
}
# Asking whether one of these is a tensor is slow, as Tensor has a metaclass.
_SCALARS = frozenset({bool, int, float, type(None)})


@dataclass(frozen=True, eq=False)
class OpFacts:
    op: private.Op
    name: str
    route: Route
    argument_names: tuple[str, ...]
    written: frozenset[str]
    kernel: Callable[..., Any]
    # Whether it may run on cached tensors: it keeps none, returns none and resizes none.
    can_hit: bool = False
    makes_results: bool = False
    # Another library's op may still be filling its result when it returns, so that is never paged.
    built_in: bool = False
    elementwise: bool = False
    # The same elementwise op, with its result in an ``out`` argument.
    into: private.Op | None = None
    fused_optimizer: bool = False
    norm: bool = False
    # Whether it reads only some rows of its first argument.
    takes_rows: bool = False
    # Whether it multiplies runs of rows, each by its own matrix of a stack.
    takes_experts: bool = False
    # Whether its result has only its operands' values, perhaps in another order or dtype.
    rearranges: bool = False
    has_out: bool = False
    overwrites_self: bool = False
    blank: bool = False
    reads_whole_storage: bool = False
    autocast_inside: bool = False
    point_to_point: bool = False
    # A collective whose wait goes by the real storage, which a later op would not have.
    must_be_awaited: bool = False
    needs_version_bump: bool = False
    # Whether it can be run again after it has failed to allocate.
    repeatable: bool = False


@functools.cache
def facts_of(op: private.Op) -> OpFacts:
    schema = private.schema(op)
    namespace, name = schema.name.split("::")
    arguments = tuple(argument.name for argument in schema.arguments)
    declared = private.declared_writes(op)
    if namespace not in ("aten", "torchspill", "torchspill_utils"):
        # Collectives do not declare their writes, and other libraries' ops may not.
        route = Route.COLLECTIVE if namespace == "c10d" else _OTHERS_ROUTES.get(schema.name, Route.KERNEL)
        if route is Route.KERNEL and private.is_composite(op):
            route = Route.COMPOSITE
        return OpFacts(
            op,
            name,
            route,
            arguments,
            declared if namespace in _DECLARE_THEIR_WRITES else frozenset(arguments),
            private.kernel_of(op),
            point_to_point=name in _POINT_TO_POINT,
            must_be_awaited=namespace == "_c10d_functional" and bool(declared),
        )
    has_out = any(argument.is_out for argument in schema.arguments)
    scalar_first = str(schema.arguments[0].type) == "number"
    fused = name in _FUSED_OPTIMIZERS
    stem = name.removeprefix("_foreach_").removesuffix("_")
    # A scalar to the power of a tensor is contiguous, whatever the tensor's layout.
    elementwise = fused or (stem in _ELEMENTWISE and not (stem == "pow" and scalar_first))
    written = declared | (
        _UNDECLARED_WRITES if "batch_norm" in name and "backward" not in name else frozenset()
    )
    route = _route(op, name, has_out)
    is_plain = elementwise or name in _PLAIN or name in _NORMS or namespace == "torchspill"
    return OpFacts(
        op,
        name,
        route,
        arguments,
        written,
        private.kernel_of(op),
        can_hit=is_plain and not has_out and route in (Route.KERNEL, Route.LIST, Route.COPY, Route.CONVERT),
        makes_results=namespace == "aten" and not written,
        built_in=namespace == "aten",
        elementwise=elementwise,
        into=out_variant(op) if name in _ELEMENTWISE else None,
        fused_optimizer=fused,
        norm=name in _NORMS and not has_out,
        takes_rows=name in ("embedding", "index", "index_select") and not has_out,
        takes_experts=name in ("_grouped_mm", "ggml_grouped_matmul"),
        rearranges=name in _REARRANGING and not has_out,
        has_out=has_out,
        overwrites_self=name in _OVERWRITES,
        blank=name in _BLANK_FACTORIES,
        reads_whole_storage="as_strided" in name,
        autocast_inside=name in _AUTOCAST_INSIDE,
        needs_version_bump=name.startswith("_foreach_") and not private.bumps_versions_itself(op),
        repeatable=(elementwise or not written) and torch.Tag.nondeterministic_seeded not in op.tags,
    )


@functools.cache
def out_variant(op: private.Op) -> private.Op | None:
    def signature(overload: private.Op) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in private.schema(overload).arguments]

    packet = op.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        # A generated variant only copies the result of the functional one.
        if (
            signature(overload) == [*signature(op), ("out", "Tensor")]
            and torch.Tag.generated not in overload.tags
        ):
            return overload  # type: ignore[no-any-return]
    return None


def _route(op: private.Op, name: str, has_out: bool) -> Route:
    if private.is_composite(op):
        return Route.COMPOSITE
    if has_out:
        return Route.KERNEL
    if name == "set_":
        return Route.SET
    if name in ("resize_", "resize_as_"):
        return Route.RESIZE
    if torch.Tag.inplace_view in op.tags or name in _LAYOUT_QUERIES:
        return Route.METADATA
    if op.is_view or name in _UNDECLARED_VIEWS:
        return Route.VIEW
    # randint_like may be given its bound as a tensor, which it reads.
    if name in _FACTORIES and all(str(a.type) != "Tensor" for a in private.schema(op).arguments[1:]):
        return Route.FACTORY
    if name.startswith(("_foreach_", "_amp_foreach_")) or name in _FUSED_OPTIMIZERS:
        return Route.LIST if len(private.schema(op).returns) <= 1 else Route.KERNEL
    return _OWN_ROUTES.get(name, Route.KERNEL)


class Call:
    """An op and its arguments."""

    __slots__ = ("_tensors", "args", "facts", "kwargs")

    def __init__(self, facts: OpFacts, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.facts = facts
        self.args = tuple(args)
        self.kwargs = kwargs
        self._tensors: list[tuple[str, Tensor]] | None = None

    def arguments(self) -> Iterator[tuple[str, Any]]:
        return itertools.chain(zip(self.facts.argument_names, self.args, strict=False), self.kwargs.items())

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Each tensor, with the name of the argument that holds it."""
        if (found := self._tensors) is None:
            found = self._tensors = []
            for name, value in self.arguments():
                if type(value) is list or type(value) is tuple:
                    found += [(name, v) for v in value if type(v) not in _SCALARS and isinstance(v, Tensor)]
                elif type(value) not in _SCALARS and isinstance(value, Tensor):
                    found.append((name, value))
        return found

    def with_arguments(self, change: Callable[[str, Any], Any]) -> "Call":
        args = tuple(map(change, self.facts.argument_names, self.args))
        return Call(self.facts, args, {name: change(name, value) for name, value in self.kwargs.items()})

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return self.replacing({id(tensor): change(tensor) for _, tensor in self.tensors()})

    def replacing(self, by_id: dict[int, Tensor]) -> "Call":
        kwargs = (
            dict(zip(self.kwargs, _replaced(self.kwargs.values(), by_id), strict=True)) if self.kwargs else {}
        )
        return Call(self.facts, _replaced(self.args, by_id), kwargs)

    def run(self) -> Any:
        return self.facts.kernel(*self.args, **self.kwargs)


def _replaced(values: Iterable[Any], by_id: dict[int, Tensor]) -> list[Any]:
    return [
        _replaced(value, by_id)
        if type(value) is list or type(value) is tuple
        else by_id.get(id(value), value)
        for value in values
    ]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return type(value)([map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value
