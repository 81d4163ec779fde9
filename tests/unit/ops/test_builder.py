"""The builder. Most cases build a library of one line, with a compiler that the test controls."""

import errno
import fcntl
import os
import shutil
import signal
import sys
import time

import pytest
import torch

from torchspill import BuildError, ops
from torchspill.ops import builder, native, toolchain

from support import python, result_of

GXX = shutil.which("g++")
TINY = """
    import json, pathlib, torchspill
    from torchspill.ops import builder, native
    builder.SOURCE_FOLDER = pathlib.Path(sys.argv[1])
    class Tiny(native.KernelBuilder):
        NAME, SOURCES = "tiny", ("tiny.cpp",)
    try:
        print(Tiny().load()._library.answer())
    except torchspill.BuildError as error:
        print(json.dumps(str(error)))
"""


class Tiny(native.KernelBuilder):
    NAME, SOURCES = "tiny", ("tiny.cpp",)


def answer(*arguments):
    """As a new process would find it."""
    builder._loaded.clear()
    return Tiny(*arguments).load()._library.answer()


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "my sources; $(x)"
    folder.mkdir()
    (folder / "answer.h").write_text("#define ANSWER 42\n")
    exported = 'extern "C" __attribute__((visibility("default")))'
    (folder / "tiny.cpp").write_text(f'#include "answer.h"\n{exported} int answer() {{ return ANSWER; }}\n')
    monkeypatch.setattr(builder, "SOURCE_FOLDER", folder)
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path / "a cache [1]"))
    return folder


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets CXX to a script that counts its runs and then does as it is told."""

    def install(before="", name="cxx"):
        script = tmp_path / name
        script.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"\n{before}\nexec {GXX} "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    install.runs = lambda: len((tmp_path / "runs").read_text().split())
    (tmp_path / "runs").touch()
    install()
    return install


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    def remove():
        monkeypatch.delenv("CXX", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
        monkeypatch.setattr(sys, "executable", str(tmp_path / "env" / "bin" / "python"))
        monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "env"))

    return remove


def test_it_builds_once_and_says_so_in_one_line(sources, compiler, capsys):
    assert Tiny().is_compatible() and not Tiny().is_built() and compiler.runs() == 0
    assert answer() == answer() == 42 and Tiny().load() is Tiny().load()
    said = capsys.readouterr()
    assert (
        compiler.runs() == 1
        and not said.out
        and said.err.count("\n") == 1
        and "building the tiny" in said.err
    )


def test_whatever_could_change_the_library_builds_it_again(sources, compiler, monkeypatch):
    changes = [
        lambda: None,
        lambda: (sources / "tiny.cpp").write_text((sources / "tiny.cpp").read_text() + "\n"),
        lambda: (sources / "answer.h").write_text("#define ANSWER 43\n"),
        lambda: monkeypatch.setattr(builder, "FLAGS", (*builder.FLAGS, "-O1")),
        lambda: compiler("# A newer release."),
        lambda: monkeypatch.setenv("CXX", os.environ["CXX"] + " -g"),
        lambda: monkeypatch.setattr(torch, "__version__", "2.99"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert (answer(), compiler.runs()) == (42 if count < 3 else 43, count)


def test_a_cache_from_one_cpu_is_safe_on_another(sources, compiler, monkeypatch):
    (sources / "answer.h").write_text("#ifdef __AVX2__\n#define ANSWER 2\n#else\n#define ANSWER 1\n#endif\n")
    monkeypatch.setitem(toolchain.INSTRUCTION_SETS, "future", toolchain.INSTRUCTION_SETS.get("avx2", ()))
    assert answer() == (1 if Tiny().instruction_set == "portable" else 2)
    assert Tiny("future").build().is_file() and not Tiny("future").is_compatible()
    with pytest.raises(BuildError, match="cannot run future"):
        Tiny("future").load()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setenv("CXX", os.environ["CXX"] + " -march=native")
    assert answer() == 1


def test_a_warm_cache_needs_no_compiler_and_no_writing(sources, compiler, no_compiler, monkeypatch):
    answer()
    compiler("exit 1", name="broken")
    assert answer() == 42
    no_compiler()
    monkeypatch.setattr(fcntl, "flock", None)
    assert Tiny().is_compatible() and answer() == 42


def test_a_damaged_library_is_built_again(sources, compiler):
    os.truncate(Tiny().build(), 5000)
    assert answer() == 42 and compiler.runs() == 2


def test_after_a_build_is_killed_the_next_finishes(sources, compiler, tmp_path):
    compiler(f'if [ ! -e "{tmp_path}/began" ]; then touch "{tmp_path}/began"; sleep 600; fi')
    process = python(TINY, sources, start_new_session=True)
    try:
        while not (tmp_path / "began").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()  # Its compiler lives on.
        process.communicate()
        assert answer() == 42 and not list(tmp_path.rglob("building-*"))
    finally:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.sampled(2)
def test_four_processes_on_a_cold_cache(fails, sources, compiler):
    compiler("echo out of cheese >&2; exit 3" if fails else "sleep 2")
    results = [result_of(process) for process in [python(TINY, sources) for _ in range(4)]]
    if fails:
        assert all("out of cheese" in message and "status 3" in message for message in results)
    else:
        assert results == [42] * 4 and compiler.runs() == 1


def test_a_file_system_without_locks(sources, compiler, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert answer() == 42


def test_a_wrong_nvcc_does_not_matter(sources, compiler, tmp_path, monkeypatch):
    compiler("exit 1", name="nvcc")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert answer() == 42 and compiler.runs() == 0


def test_tools_in_the_environments_bin_folder_are_found(sources, compiler, no_compiler, tmp_path):
    (tmp_path / "env" / "bin").mkdir(parents=True)
    compiler(name="env/bin/g++")
    no_compiler()
    assert answer() == 42 and compiler.runs() == 1


def test_errors_name_the_cause_and_the_remedy(sources, compiler, no_compiler, tmp_path, monkeypatch):
    def assert_fails(message):
        with pytest.raises(BuildError, match=f"(?s){message}"):
            answer()

    compiler("exit 0")
    assert_fails("wrote no library")
    compiler('for last; do :; done; echo junk > "$last"; exit 0')
    assert_fails("Cannot load the tiny op.*Delete")
    compiler()
    (sources / "answer.h").write_text("#error not today\n")
    assert_fails("not today")
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path / "runs"))
    assert_fails("runs.*TORCHSPILL_CACHE_DIR")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_fails("no-such-compiler.*Install g")
    no_compiler()
    assert_fails("No C.. compiler.*Install g")
    assert not Tiny().is_compatible()
    monkeypatch.setenv("TORCHSPILL_KERNELS", "fast")
    with pytest.raises(ValueError, match=r"'fast'.*reference, portable"):
        Tiny()


def test_without_a_compiler_every_op_works_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    program = """
        import json, warnings, torch
        from torchspill import ops
        with warnings.catch_warnings(record=True, action="always") as caught:
            x = ops.apply_per_channel_scale(ops.rms_norm(torch.ones(2, 4), torch.ones(4), 0), torch.ones(4))
            codes, scales = ops.weight_quantize(torch.ones(4, 2))
            sums = [f(x, codes, None, scales) for f in (ops.weight_only_linear, ops.llm_int8_linear)]
            sums += [ops.weight_dequantize(codes, scales), ops.cast_to_byte_tensor(codes)]
        print(json.dumps([[round(each.sum().item()) for each in sums], ops.__compatible_ops__,
                          [str(warning.message) for warning in caught], "torch._dynamo" in sys.modules]))
    """
    sums, compatible, (warning,), imported_dynamo = result_of(python(program))
    assert sums == [16, 16, 8, 8 * 127] and "apt install g++" in warning and not imported_dynamo
    assert compatible == {"utils": False, "rms_norm": False, "quantized_linear": False, "ggml": False}


def test_asking_what_is_compatible_builds_nothing(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path / "cache"))
    assert ops.__compatible_ops__[ops.UtilsBuilder.NAME] and all(ops.__compatible_ops__.values())
    assert compiler.runs() == 0 and not (tmp_path / "cache").exists()


def test_utils_loads_from_a_second_cache(tmp_path, monkeypatch):
    ops.UtilsBuilder().load()
    shutil.copytree(
        ops.UtilsBuilder().build().parent, tmp_path / "ops" / ops.UtilsBuilder().build().parent.name
    )
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path))
    assert ops.UtilsBuilder().load().cast_to_byte_tensor(torch.ones(2)).shape == (8,)
