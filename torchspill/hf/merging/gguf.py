"""Writes a model that came from a GGUF file as another, which llama.cpp runs."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from torchspill.errors import OperandError, OptionError
from torchspill.hf.gguf_places import EMBEDDING, HEAD, Place, places_of, with_halves_interleaved
from torchspill.hf.gguf_source import Source, source_of
from torchspill.hf.merging.plain import PlainModel
from torchspill.hf.merging.rounding import Rounding
from torchspill.hf.merging.weights import MergedWeight, as_matrix, read_rows, runs_of_rows
from torchspill.quant.files.gguf_load import drop_pages
from torchspill.quant.files.gguf_save import Entry, entry_of, write_gguf
from torchspill.quant.formats import FORMATS, Format, format_named, stored_format
from torchspill.quant.qtensor import QTensor, quantize_named

# ggml keeps these for activations, and cannot multiply by a weight in them.
_NOT_FOR_WEIGHTS = ("Q8_1", "Q8_K")
_FLOATS: dict[torch.dtype | None, Format] = {
    each.dtype: each for each in FORMATS.values() if each.dtype is not None
}


def weight_format(name: str) -> Format:
    if (format := format_named(name)).name in _NOT_FOR_WEIGHTS:
        raise OptionError(f"llama.cpp does not run weights in {format.name}. Use Q8_0.")
    return format


def save_file(model: PlainModel, path: Path, format: Format | None, rounding: Rounding) -> None:
    source = source_of(model.base)
    if source is None:
        raise OperandError(
            "Only a model that was loaded with gguf_file= can be saved as GGUF, as its tokenizer and "
            "settings come from that file. Save a folder, and give it to llama.cpp's convert_hf_to_gguf.py."
        )
    if len(source.parts) > 1 and path.resolve() in source.parts:
        raise OptionError(
            f"{path} is one of {len(source.parts)} parts, and the others would be of no use beside a whole "
            "model. Choose another name, such as merged.gguf."
        )
    places = _places(model, source)
    if changed := source.settings_changed_in(model.base.config):
        warnings.warn(
            f"{path} gets the settings of the file that was loaded, and the model's config has others: "
            f"{', '.join(changed)}. To keep those, save a folder.",
            stacklevel=3,
        )
    if path.with_name("adapter_config.json").exists():
        warnings.warn(
            f"{path.parent} holds an adapter, which from_pretrained would apply on top of the merged weights "
            "if it were given that folder's name. Move the file to another folder.",
            stacklevel=3,
        )
    stored = source.tensors_if_unchanged()
    entries = {name: entry_of(name, tensor) for name, tensor in source.rotary.items()}
    for parameter, place in places.items():
        for name in place.names:
            # A head that is no longer tied began as the embedding.
            first = EMBEDDING if name == HEAD and HEAD not in source.floats else name
            tensor = _FileTensor(name, place, model.weights[parameter], stored.get(first))
            entries[name] = tensor.entry(format, _FLOATS.get(source.floats.get(first)), rounding)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_gguf(path, entries, source.metadata)


def _places(model: PlainModel, source: Source) -> dict[str, Place]:
    def refusal(cause: str) -> OperandError:
        return OperandError(f"Cannot save this model as GGUF: {cause}. Save it to a folder.")

    found = places_of(model.outline, source.name, source.architecture, source.floats)
    places = {name: place for name in model.weights if (place := found.get(name)) is not None}
    if "lm_head.weight" not in found or len(places) < len(model.weights):
        raise refusal(f"llama.cpp runs language models, and it is a {type(model.base).__name__}")
    if "lm_head.weight" in places and source.architecture.is_always_tied:
        raise refusal(
            f"its head differs from its embedding, and llama.cpp ties the two in a {source.name} model. "
            "To keep them equal, train with PEFT's ensure_weight_tying=True"
        )
    if (words := model.outline.get_input_embeddings().num_embeddings) != source.vocabulary:
        raise refusal(f"it has {words:,} tokens, and the tokenizer in its file has {source.vocabulary:,}")
    if changed := source.shapes_changed_in(model.outline):
        raise refusal(f"its layers differ from those that its file's settings describe, at {changed[0]!r}")
    return places


class _FileTensor:
    """One tensor of the file. ``stored`` is the same in the file that was loaded, if that is still there."""

    def __init__(self, name: str, place: Place, weight: MergedWeight, stored: Tensor | None) -> None:
        self._name, self._place, self._weight = name, place, weight
        self._stored = stored if stored is not None and stored.shape == place.shape else None

    def entry(self, asked: Format | None, floats: Format | None, rounding: Rounding) -> Entry:
        """``floats`` is the format in the file that was loaded, if it was a plain one."""
        base = self._weight.base
        if isinstance(base, QTensor) and base.format not in _NOT_FOR_WEIGHTS and not base._transposed:
            pairs = ((read_rows(base, ours), self._weight.rows(ours)) for _, ours in self._runs())
            if not self._weight.updates or all(torch.equal(*pair) for pair in pairs):
                return self._entry(stored_format(base.format), self._blocks(base.qdata))
        elif self._stored is not None and all(torch.equal(*pair) for pair in self._before_and_after(True)):
            return entry_of(self._name, self._stored)._replace(pieces=self._copied(self._stored))
        may_be_untouched = self._stored is None and not self._weight.is_tuned
        format = self._format(None if may_be_untouched and floats else asked, floats)
        return self._entry(format, self._rounded(format, rounding))

    def _entry(self, format: Format, pieces: Iterator[Tensor]) -> Entry:
        return Entry(self._place.shape, format.ggml_id, format.bytes_of(math.prod(self._place.shape)), pieces)

    def _format(self, asked: Format | None, floats: Format | None) -> Format:
        if len(self._place.shape) == 1 or "ffn_gate_inp" in self._name:  # As llama.cpp keeps them.
            return FORMATS["F32"]
        format = asked or floats or FORMATS["F16"]
        choices = (format, FORMATS.get(format.narrower or ""), FORMATS["F16"])
        return next(each for each in choices if each and self._place.shape[-1] % each.block == 0)

    def _runs(self) -> Iterator[tuple[slice, slice]]:
        """Each run of its rows, and the same rows as the model's weight counts them."""
        place = self._place
        matrices, shape = (place.shape[0], place.shape[1:]) if len(place.shape) == 3 else (1, place.shape)
        for index in range(matrices):
            starts = index * shape[0], (index * len(place.names) + place.names.index(self._name)) * shape[0]
            for rows in runs_of_rows(shape, place.head_rows or 1):
                in_file, in_model = (slice(start + rows.start, start + rows.stop) for start in starts)
                yield in_file, in_model

    def _in_file_order(self, rows: Tensor) -> Tensor:
        head_rows = self._place.head_rows
        return rows if head_rows is None else with_halves_interleaved(rows, head_rows)

    def _blocks(self, qdata: Tensor) -> Iterator[Tensor]:
        return (self._in_file_order(read_rows(qdata, rows)) for _, rows in self._runs())

    def _copied(self, stored: Tensor) -> Iterator[Tensor]:
        mapped = getattr(stored, "qdata", stored)
        for rows, _ in self._runs():
            yield mapped.view(as_matrix(mapped.shape))[rows]
            drop_pages(mapped)

    def _before_and_after(self, from_file: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """In the file's order, but with no offset."""
        original = self._weight.original
        for in_file, in_model in self._runs():
            if from_file and self._stored is not None:
                before = (read_rows(self._stored, in_file) - self._place.offset).to(original.dtype)
                drop_pages(getattr(self._stored, "qdata", self._stored))
            else:
                before = self._in_file_order(read_rows(original, in_model))
            yield before.float(), self._in_file_order(self._weight.rows(in_model)).float()

    def _rounded(self, format: Format, rounding: Rounding) -> Iterator[Tensor]:
        # A dense weight may have been trained itself, and then only the file says what it was.
        for before, after in self._before_and_after(from_file=not hasattr(self._weight.original, "qdata")):
            if offset := self._place.offset:
                before, after = before + offset, after + offset
            if not after.isfinite().all():
                rounding.add(self._name, format.name, before, after, after)
            packed = quantize_named(after, format, repr(self._name))
            rounding.add(self._name, format.name, before, after, packed.dequantize())
            yield packed.qdata
