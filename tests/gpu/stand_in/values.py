"""Gives CUDA ops their values. Each runs its own host code, which checks, allocates and launches. Then the
CPU's kernel, or an equivalent, writes the numbers. An op that has neither raises ``NoValues``.
"""

import contextlib
import functools
import threading
import warnings

import torch
from torch import Tensor

from . import library
from .backing import CPU, Operands
from .equivalents import EQUIVALENTS, UNUSED

# They launch no kernel of their own.
_LEFT_ALONE = {
    *("empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor"),
}
# Their host code reads what a kernel has counted, so it cannot run.
_READING_BACK = {
    *("nonzero", "masked_select", "equal", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}
_UNDECLARED_WRITES = {"native_batch_norm": {"running_mean", "running_var"}}


class NoValues(NotImplementedError):
    pass


class _Thread(threading.local):
    is_in_op = False


_thread = _Thread()


def each(change, value):
    if type(value) in (list, tuple):
        return type(value)([each(change, item) for item in value])
    return change(value)


def flat(values):
    found = []
    each(found.append, values)
    return found


class Original:
    """The kernel that an op had before it was replaced."""

    def __init__(self, op, key):
        self._kernel, self._op = torch.library.get_kernel(op, key), op

    @functools.cached_property
    def _takes_tensor(self):
        return [str(argument.type) == "Tensor" for argument in self._op._schema.arguments]

    def __call__(self, keys, args, kwargs):
        """Python is given the 2 of ``x * 2`` as a number, which has to go back as a tensor."""
        args = list(args)
        for index, (value, takes_tensor) in enumerate(zip(args, self._takes_tensor, strict=False)):
            if takes_tensor and isinstance(value, int | float | complex):
                other = next((each for each in args if isinstance(each, Tensor)), value)
                args[index] = torch.tensor(value, device=CPU).to(torch.result_type(other, value))
        return self._kernel.call_boxed(keys, *args, **kwargs)


class Op:
    """It makes no reference cycle, which would keep operands alive after a call."""

    def __init__(self, op, name):
        self._op, self._name, self._host_code = op, name, Original(op, "CUDA")
        self._on_cpu = EQUIVALENTS.get(name, op) if "out" not in op._overloadname else op
        self._is_random = torch.Tag.nondeterministic_seeded in op.tags

    @functools.cached_property
    def _signature(self):
        arguments = self._op._schema.arguments
        written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
        return [each.name for each in arguments], written | _UNDECLARED_WRITES.get(self._name, set())

    def __call__(self, keys, *args, **kwargs):
        if _thread.is_in_op:
            return self._host_code(keys, args, kwargs)
        with torch._C.DisableTorchFunction():
            if self._only_copies_bytes(args):
                return self._host_code(keys, args, kwargs)
            if self._reads_back(args):
                return self._run_without_host_code(args, kwargs)
            numbers = _random_numbers(args, kwargs) if self._is_random else contextlib.nullcontext()
            results = self._run_host_code(keys, args, kwargs)
            with numbers:
                self._fill(results, args, kwargs)
            return results

    def _only_copies_bytes(self, args):
        """The runtime moves those itself. Between host and device, any conversion is an op of its own."""
        if self._name == "_foreach_copy_":
            return not all(tensor.is_cuda for tensor in (*args[0], *args[1]))
        return self._name == "copy_" and isinstance(args[1], Tensor) and args[0].is_cuda != args[1].is_cuda

    def _reads_back(self, args):
        if self._name in _INDEXING:
            return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return self._name in _READING_BACK

    def _run_host_code(self, keys, args, kwargs):
        _thread.is_in_op = True
        library.set_in_op(True)
        try:
            return self._host_code(keys, args, kwargs)
        finally:
            _thread.is_in_op = False
            library.set_in_op(False)

    def _fill(self, results, args, kwargs):
        operands, given = Operands(), {id(value) for value in flat([args, list(kwargs.values())])}
        targets = [None if id(each) in given else _to_host(operands, True, each) for each in flat(results)]
        computed = self._compute(operands, args, kwargs)
        for target, value in zip(targets, flat(computed), strict=False):
            if isinstance(target, Tensor) and target.numel() and value is not UNUSED:
                if value is None or value.shape != target.shape:
                    raise NoValues(f"The CPU's {self._op} gives no result of shape {list(target.shape)}.")
                target.copy_(value)

    def _compute(self, operands, args, kwargs):
        names, written = self._signature

        def to_host(name, value):
            return each(functools.partial(_to_host, operands, name in written), value)

        args = list(map(to_host, names, args))
        kwargs = {name: to_host(name, value) for name, value in kwargs.items()}
        operands.begin(self._name)
        try:
            with torch._C._DisableAutocast():
                return self._on_cpu(*args, **kwargs)
        except NotImplementedError as error:
            raise NoValues(f"The CPU cannot run {self._op}. Add it to equivalents.py.") from error

    def _run_without_host_code(self, args, kwargs):
        if "out" in self._op._overloadname:
            raise NoValues(f"{self._op} would have to resize its result.")
        computed = self._compute(Operands(), args, kwargs)
        torch.cuda.current_stream().synchronize()
        if self._name == "_index_put_impl_":
            return args[0]
        return each(lambda value: value.to("cuda") if isinstance(value, Tensor) else value, computed)


def _to_host(operands, writes, value):
    if isinstance(value, Tensor):
        return operands.on_host(value, writes) if value.is_cuda else value
    if isinstance(value, torch.Generator):
        return None
    return CPU if isinstance(value, torch.device) else value


def _random_numbers(args, kwargs):
    """They follow the CUDA generator's state, which the host code is about to advance, and not the CPU's."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    generator = given[0] if given else torch.cuda.default_generators[torch.cuda.current_device()]
    return _seeded(hash((generator.initial_seed(), generator.get_offset())) % 2**32)


@contextlib.contextmanager
def _seeded(seed):
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(before)


def _power_of_a_number(keys, base, exponent, **out):
    """Its own host code does the same, but marks the base in a way that cannot be passed to Python."""
    dtype = torch.result_type(base, exponent)
    return torch.pow(torch.full((), base, dtype=dtype, device=exponent.device), exponent, **out)


def op_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


_replacements = torch.library.Library("aten", "IMPL")


def replace(name, key, kernel):
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced.
        _replacements.impl(name, kernel, key, with_keyset=True)


@functools.cache
def install():
    for qualified in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
        namespace, name = qualified.split("::")
        packet = name.partition(".")[0]
        if namespace == "aten" and packet not in _LEFT_ALONE and not (op := op_named(name)).is_view:
            replace(name, "CUDA", _power_of_a_number if name.startswith("pow.Scalar") else Op(op, packet))
