import json
import os
import resource
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchspill import FormatError
from torchspill.quant import QTensor, load_gguf, load_safetensors, quantize, save_gguf, save_safetensors
from torchspill.quant.scaled import quantize_scaled

from support import MIB, assert_same_bits, evict_all, paged, python, result_of
from support.blocks import BLOCKS
from support.ggml import decoded, write_with_gguf

PAIRS = {
    "gguf": (save_gguf, lambda path: load_gguf(path)[0]),
    "safetensors": (save_safetensors, load_safetensors),
}


def described(tensors):
    def describe(tensor):
        packed = hasattr(tensor, "qdata")
        return [tensor.format, list(tensor.shape), tensor.parts()] if packed else [tensor]

    return {name: describe(tensors[name]) for name in sorted(tensors)}


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    def add_metadata(writer):
        writer.add_uint16("small", 7)
        writer.add_int64("large", -5)
        writer.add_float64("precise", 0.1)
        writer.add_float32("eps", 1e-5)
        writer.add_bool("flag", True)
        writer.add_array("tokens", ["a", "é\n", ""])
        writer.add_key_value("counts", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8)
        writer.add_array("nested", [[1, 2], [3]])

    random = np.random.default_rng(0)
    shapes = {
        "F32": (3, 5),
        "F16": (7,),
        "BF16": (2, 9),
        "Q4_0": (3, 64),
        "Q8_0": (2, 3, 32),
        "TQ2_0": (2, 256),
    }
    tensors = {kind: (random.standard_normal(shape, np.float32), kind) for kind, shape in shapes.items()}
    tensors["IQ4_NL"] = (random.integers(60, size=(5, 36), dtype=np.uint8), "IQ4_NL")
    write_with_gguf(path := tmp_path_factory.mktemp("gguf") / "mixed.gguf", "test", tensors, add_metadata)
    return path


def test_a_mixed_file_reads_as_gguf_reads_it(mixed_file):
    tensors, metadata = load_gguf(mixed_file)
    for theirs in gguf.GGUFReader(mixed_file).tensors:
        ours, values = tensors[theirs.name], torch.tensor(gguf.dequantize(theirs.data, theirs.tensor_type))
        assert isinstance(ours, QTensor) == ("Q" in theirs.name) and torch.equal(ours.float(), values)
        if values.dim() == 2 and isinstance(ours, QTensor):
            torch.testing.assert_close(ours.matmul_t(values), values @ values.t())
    assert metadata == {
        **{
            "general.architecture": "test",
            "small": 7,
            "large": -5,
            "precise": 0.1,
            "eps": np.float32(1e-5).item(),
        },
        **{"flag": True, "tokens": ["a", "é\n", ""], "counts": [1, 2], "nested": [[1, 2], [3]]},
    }


def test_saving_what_was_loaded_gives_the_same_file(mixed_file, tmp_path):
    tensors, metadata = load_gguf(mixed_file)
    save_gguf(path := tmp_path / "again.gguf", tensors, dict(metadata))
    assert path.read_bytes() == mixed_file.read_bytes()
    tensors, _ = load_gguf(path)
    tensors["F32"].zero_()
    assert path.read_bytes() == mixed_file.read_bytes()
    save_gguf(path, {"Q4_0": tensors["Q4_0"]})  # Over the file that it is mapped from.
    assert_same_bits(tensors["Q8_0"].qdata, load_gguf(mixed_file)[0]["Q8_0"].qdata)


def test_gguf_reads_what_is_saved(tmp_path):
    tensors = {name: quantize(torch.randn(3, 512), name) for name in BLOCKS if name != "Q8_1"}
    save_gguf(
        path := tmp_path / "a.gguf",
        tensors,
        {"general.alignment": 64, "n": 3, "wide": np.int64(3), "ids": [1]},
    )
    reader = gguf.GGUFReader(path)
    for theirs in reader.tensors:
        assert theirs.data_offset % 64 == 0 and theirs.tensor_type.name == theirs.name
        assert np.array_equal(theirs.data, tensors[theirs.name].qdata.numpy())
    assert [reader.fields[key].types[-1].name for key in ("n", "wide", "ids")] == ["UINT32", "INT64", "INT32"]


SCALARS = st.one_of(
    st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False), st.text()
)
LISTS = st.one_of(
    st.lists(st.text()), st.lists(st.booleans()), st.lists(st.lists(st.integers(-(2**40), 2**40)))
)


@given(st.dictionaries(st.text(), st.one_of(SCALARS, LISTS), max_size=5))
def test_any_metadata_comes_back(tmp_path_factory, metadata):
    save_gguf(path := tmp_path_factory.getbasetemp() / "metadata.gguf", {}, metadata)
    assert load_gguf(path) == ({}, metadata)


@pytest.mark.parametrize("kind", PAIRS)
def test_round_trip(kind, tmp_path, manager):
    save, load = PAIRS[kind]
    tensors = {name: quantize(torch.randn(3, 512), name) for name in BLOCKS}
    tensors |= {"tied": tensors["Q4_0"], "../<é>\n": torch.randn(4, 3).t(), "scalar": torch.tensor(3)}
    tensors |= {
        "empty": torch.ones(0, 3),
        "bfloat16": torch.randn(5).bfloat16(),
        "paged": paged(manager, torch.randn(300_000)),
    }
    tensors["paged blocks"] = quantize(tensors["paged"].view(-1, 480), "q8_0")
    if kind == "safetensors":
        tensors |= {
            name: quantize_scaled(torch.randn(6, 70), name, -1, "").t() for name in ("int4", "llm.int8")
        }
    evict_all(manager)
    save(tmp_path / "file", tensors)
    assert_same_bits(described(load(tmp_path / "file")), described(tensors))
    assert os.listdir(tmp_path) == ["file"]


def test_version_1_of_the_safetensors_format_opens(tmp_path):
    blocks, codes = quantize(torch.randn(2, 32), "q4_0").qdata, torch.tensor([[0x2F, 0x71]], dtype=torch.int8)
    a = {"class": "QTensor", "ggml_dtype": "Q4_0", "dtype": "bfloat16", "transposed": False}
    b = {"class": "ScaledTensor", "kind": "int4", "group_size": -1, "dtype": "float32", "transposed": True}

    def load(version, a):
        description = json.dumps({"version": version, "tensors": {"a": a, "b": b}})
        stored = {"a:qdata": blocks, "b:qdata": codes, "b:scale": torch.tensor([1.0, 0.5])}
        safetensors.torch.save_file(stored, tmp_path / "file", {"torchspill.quantized": description})
        return load_safetensors(tmp_path / "file")

    loaded = load(1, a)
    assert loaded["a"].dtype == torch.bfloat16 and torch.equal(
        loaded["a"].dequantize(), decoded(QTensor(blocks, "Q4_0"))
    )
    assert loaded["b"].tolist() == [[-1, 1], [1, 3.5]]
    for version, entry, message in (
        (2, a, "newer"),
        (1, a | {"ggml_dtype": "Q8_0"}, "'a'.*34 bytes"),
        (1, {}, "class"),
    ):
        with pytest.raises(FormatError, match=f"file: .*{message}"):
            load(version, entry)


def test_torch_save_names_only_the_public_classes(tmp_path):
    torch.save(
        [quantize(torch.ones(32), "q4_0"), quantize_scaled(torch.ones(2, 2), "int8", -1, "")],
        tmp_path / "file",
    )
    assert b"ctorchspill.quant\nQTensor\n" in (data := (tmp_path / "file").read_bytes())
    assert b"ctorchspill.quant\nScaledTensor\n" in data and data.count(b"torchspill") == 2


@pytest.mark.parametrize("kind", PAIRS)
def test_a_failed_save_leaves_the_old_file(kind, tmp_path):
    save, load = PAIRS[kind]
    save(path := tmp_path / "file", {"old": torch.ones(3)})
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
    try:
        with pytest.raises(OSError, match=r"Nothing was saved.*file"):
            save(path, {"new": torch.ones(MIB)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    for bad in (torch.ones(2, dtype=torch.complex128), torch.ones(2, device="meta"), 3):
        with pytest.raises(ValueError, match="'bad'"):
            save(path, {"fine": torch.ones(2), "bad": bad})
    assert list(load(path)) == ["old"] and os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], 2**64, 1e300])
def test_metadata_that_gguf_cannot_hold(value, tmp_path):
    with pytest.raises(ValueError, match="'key'"):
        save_gguf(tmp_path / "file", {}, {"key": value})


@pytest.mark.parametrize("kind", PAIRS)
def test_saving_streams_and_loading_is_lazy(kind, tmp_path):
    program = """
        import torch, torchspill
        from torchspill import quant
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        save, load = (getattr(quant, f"{verb}_{sys.argv[1]}") for verb in ("save", "load"))
        manager = torchspill.manage(seed := torch.nn.Linear(1, 1), "16MiB")
        blocks = [seed.weight.new_zeros((4096, 34 * 512), dtype=torch.uint8).add_(1) for _ in range(4)]
        save(sys.argv[2], {})
        before = peak()
        save(sys.argv[2], {str(index): quant.QTensor(each, "Q8_0") for index, each in enumerate(blocks)})
        loaded = load(sys.argv[2])
        print(peak() - before)
    """
    assert (
        result_of(python(program, kind, tmp_path / "file"))
        < 100 * MIB
        < 256 * MIB
        < (tmp_path / "file").stat().st_size
    )
    (tmp_path / "file").unlink()


def test_damage_is_named(mixed_file, tmp_path):
    whole, huge = mixed_file.read_bytes(), struct.pack("<Q", 1 << 60)

    def with_bytes(at, new):
        return whole[:at] + new + whole[at + len(new) :]

    entry = whole.index(b"Q4_0") + 4
    cases = [
        (b"", "magic"),
        (b"GGML" + whole[4:], "magic"),
        (with_bytes(4, b"\x09"), "version 9"),
        (whole[:-40], "'IQ4_NL'.*bytes"),
    ]
    cases += [
        (with_bytes(at, huge), "needs")
        for at in (8, 16, 24, whole.index(b"tokens") + 14, whole.index(b"counts") + 14)
    ]
    cases += [
        (with_bytes(entry + 12, huge), "'Q4_0'.*needs"),
        (with_bytes(entry + 4, b"\x21"), "'Q4_0'.*whole blocks"),
    ]
    cases += [
        (with_bytes(entry + 20, b"\xee"), "'Q4_0'.*238 is unknown"),
        (with_bytes(entry + 24, huge), "'Q4_0'.*past the end"),
    ]
    cases += [(with_bytes(entry + 20, b"\x08"), "'Q4_0' runs into 'Q8_0'")]
    cases += [(whole[:length], "") for length in range(5, len(whole) - 32, 13)]
    for data, message in cases:
        (tmp_path / "bad.gguf").write_bytes(data)
        with pytest.raises(FormatError, match=f"bad.gguf: .*{message}"):
            load_gguf(tmp_path / "bad.gguf")
    with pytest.raises(FormatError, match=r"bad\.gguf"):
        load_safetensors(tmp_path / "bad.gguf")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.lists(st.tuples(st.integers(0, 640), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_any_damage_to_the_header_is_an_error_or_harmless(mixed_file, changes):
    data = bytearray(mixed_file.read_bytes())
    for at, new in changes:
        data[at : at + len(new)] = new
    (path := mixed_file.with_name("damaged.gguf")).write_bytes(data)
    try:
        assert all(
            tensor.dequantize().shape == tensor.shape
            for tensor in load_gguf(path)[0].values()
            if isinstance(tensor, QTensor)
        )
    except FormatError as error:
        assert "damaged.gguf" in str(error) or "can decode" in str(error)


def test_the_packages_are_optional():
    program = "import sys; sys.modules['gguf'] = None; import torchspill; torchspill.quant.load_gguf('x')"
    assert (
        "`quant` extra"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
