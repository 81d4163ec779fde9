"""ggml itself, from the libraries that `pip install --no-binary llama-cpp-python llama-cpp-python` builds."""

import ctypes
import importlib.util
import itertools
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

from torchspill.quant import QTensor
from torchspill.quant.formats import FORMATS


class Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    _fields_ = (("work_bytes", c_size_t), ("work", c_void_p), ("rest", c_int64 * 5))


_spec = importlib.util.find_spec("llama_cpp") or sys.exit(f"This needs {__doc__}")
_folder = Path(_spec.origin).parent / "lib"
_base, _cpu = (
    ctypes.CDLL(_folder / name, ctypes.RTLD_GLOBAL) for name in ("libggml-base.so", "libggml-cpu.so")
)
_cpu.ggml_cpu_init()


def _function(library, name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library))


_init = _function(_base, "init", c_void_p, Settings)
_free = _function(_base, "free", None, c_void_p)
_matrix = _function(_base, "new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
_allocate = _function(_base, "backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
_release = _function(_base, "backend_buffer_free", None, c_void_p)
_write, _read = (
    _function(_base, f"backend_tensor_{way}", None, c_void_p, c_void_p, c_size_t, c_size_t)
    for way in ("set", "get")
)
_supports = _function(_base, "backend_dev_supports_op", c_bool, c_void_p, c_void_p)
_product = _function(_base, "mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
_graph = _function(_base, "new_graph", c_void_p, c_void_p)
_add_to_graph = _function(_base, "build_forward_expand", None, c_void_p, c_void_p)
_quantize = _function(_base, "quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)
_plan = _function(_cpu, "graph_plan", Plan, c_void_p, c_int, c_void_p)
_compute = _function(_cpu, "graph_compute", c_int, c_void_p, ctypes.POINTER(Plan))

_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)
_function(_base, "log_set", None, c_void_p, c_void_p)(_SILENCE, None)
_registry = _function(_cpu, "backend_cpu_reg", c_void_p)()
_device = _function(_base, "backend_reg_dev_get", c_void_p, c_void_p, c_size_t)(_registry, 0)
_PLAIN = _function(_base, "backend_cpu_buffer_type", c_void_p)()


def layouts():
    """By name, the kinds of buffer for a weight: the plain one, and those that repack it."""
    look_up = _function(_base, "backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    address = look_up(_registry, b"ggml_backend_dev_get_extra_bufts")
    extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(_device)
    name_of = _function(_base, "backend_buft_name", c_char_p, c_void_p)
    return {name_of(kind).decode(): kind for kind in (_PLAIN, *itertools.takewhile(bool, extra))}


def instruction_sets():
    return [
        name for name in ("avx2", "avx512", "avx512_vnni", "neon") if getattr(_cpu, f"ggml_cpu_has_{name}")()
    ]


def quantize(values, name):
    format, (rows, width) = FORMATS[name], values.shape
    qdata = torch.empty(rows, width // format.block * format.nbytes, dtype=torch.uint8)
    assert (
        _quantize(format.ggml_id, values.data_ptr(), qdata.data_ptr(), 0, rows, width, None) == qdata.nbytes
    )
    return QTensor(qdata, name)


class Product:
    """``x`` times the transpose of its own copy of ``weight``, with everything allocated beforehand."""

    def __init__(self, x, weight, layout):
        self._shape = (len(x), len(weight))
        self._contexts = own, shared = [_init(Settings(1 << 20, None, True)) for _ in range(2)]
        packed = _matrix(own, FORMATS[weight.ggml_dtype].ggml_id, *weight.shape[::-1])
        rows = _matrix(shared, 0, *x.shape[::-1])
        self._out, self._graph = _product(shared, packed, rows), _graph(shared)
        self._buffers = _allocate(own, layout), _allocate(shared, _PLAIN)
        self.is_supported = _supports(_device, self._out)
        if not self.is_supported:
            return
        for tensor, data in ((packed, weight.qdata), (rows, x)):
            _write(tensor, data.data_ptr(), 0, data.nbytes)
        _add_to_graph(self._graph, self._out)
        self._plan = _plan(self._graph, torch.get_num_threads(), None)
        self._work = torch.zeros(self._plan.work_bytes + 1, dtype=torch.uint8)
        self._plan.work = self._work.data_ptr()

    def __call__(self):
        _compute(self._graph, self._plan)

    def result(self):
        self()
        out = torch.empty(self._shape)
        _read(self._out, out.data_ptr(), 0, out.nbytes)
        return out

    def __del__(self):
        for buffer, context in zip(self._buffers, self._contexts, strict=True):
            _release(buffer)
            _free(context)
