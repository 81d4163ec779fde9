"""A pytest plugin with which the kernels' tests run on an AVX2 machine for the instruction set in EMULATED.

AVX-512 is compiled against SIMDe, and NEON is cross-compiled and run under qemu. Debian has what they need
in libsimde-dev, g++-aarch64-linux-gnu and qemu-user.
"""

import ctypes
import os
import struct
import subprocess
from pathlib import Path

import torch

from torchspill.ops import builder, toolchain
from torchspill.ops.kernels import _DTYPE_CODES, Kernels
from torchspill.ops.native import KernelBuilder

_HERE, _CHOSEN = Path(__file__).parent, os.environ["EMULATED"]
_ARM_COMPILER = "aarch64-linux-gnu-g++"
_INTEGER, _DOUBLE, _BUFFER = range(3)


class UnderQemu(Kernels):
    def __init__(self, path):
        server = path.with_name(f"server-{os.getpid()}")
        command = [_ARM_COMPILER, "-std=c++20", "-rdynamic", _HERE / "server.cpp", "-o", server]
        subprocess.run(command, check=True)
        command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", server, path]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _status_of(self, name, *arguments):
        send, receive = self._server.stdin.write, self._server.stdout.read
        send(struct.pack("q", len(name)) + name.encode())
        send(struct.pack("qq", torch.get_num_threads(), len(arguments)))
        buffers = []
        for each in arguments:
            if isinstance(each, torch.Tensor):
                buffers.append((each.data_ptr(), ctypes.string_at(each.data_ptr(), each.nbytes)))
                send(struct.pack("qq", _BUFFER, each.nbytes) + buffers[-1][1])
            elif isinstance(each, float):
                send(struct.pack("qd", _DOUBLE, each))
            else:
                send(struct.pack("qq", _INTEGER, _DTYPE_CODES.get(each, each or 0)))
        self._server.stdin.flush()
        status = receive(1)
        assert status, f"{name} crashed."
        for address, before in buffers:
            if (after := receive(len(before))) != before:
                ctypes.memmove(address, after, len(after))
        return status[0]


def _emulate_neon():
    with_torch = KernelBuilder._arguments
    toolchain.INSTRUCTION_SETS[_CHOSEN] = toolchain.NEON_DOT_FLAGS
    KernelBuilder._flags = lambda self: [*builder.FLAGS, *toolchain.NEON_DOT_FLAGS]
    KernelBuilder._arguments = lambda *given: [each for each in with_torch(*given) if each != "-ltorch_cpu"]
    KernelBuilder._compiler = lambda self: toolchain.Compiler((toolchain.which(_ARM_COMPILER),))
    KernelBuilder._open = lambda self, path: UnderQemu(path)


def _emulate_avx512():
    flags = "-include", str(_HERE / "avx512.h"), *["-DWITH_VNNI"] * _CHOSEN.endswith("vnni")
    toolchain.INSTRUCTION_SETS[_CHOSEN] = (*toolchain.INSTRUCTION_SETS["avx2"], *flags, "-O1")


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if "path" in item.fixturenames and item.callspec.params["path"] == _CHOSEN
    ]


builder.supported_instruction_sets = toolchain.supported_instruction_sets = lambda: [_CHOSEN]
(_emulate_neon if _CHOSEN == toolchain.NEON_DOT else _emulate_avx512)()
