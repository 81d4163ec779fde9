"""Turns a GGUF file into a transformers config and a state dict of packed weights."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchspill._progress import with_progress
from torchspill.errors import FormatError
from torchspill.hf.gguf_architectures import ARCHITECTURES
from torchspill.hf.gguf_places import EMBEDDING, HEAD, Place, name_of_expert, places_of, with_halves_apart
from torchspill.hf.gguf_settings import ROTARY_TENSORS, Settings
from torchspill.hf.gguf_source import Source, stamp
from torchspill.hf.weights import expanded
from torchspill.memory.attach.weight_files import WeightFiles
from torchspill.quant import QTensor
from torchspill.quant.blocks import are_finite
from torchspill.quant.files.gguf_split import load_parts
from torchspill.quant.formats import stored_format


class GGUFModel:
    def __init__(self, path: Path, files: WeightFiles) -> None:
        self.path = path
        parts, self._metadata = load_parts(path)
        self._name = str(self._metadata.get("general.architecture"))
        if self._name not in ARCHITECTURES:
            raise self._error(
                f"its architecture is {self._name!r}, and only {', '.join(ARCHITECTURES)} load as models. "
                "torchspill.quant.load_gguf gives its tensors"
            )
        self._architecture = ARCHITECTURES[self._name]
        if self._architecture.mixture is not None and self._metadata.get(f"{self._name}.expert_count"):
            self._architecture = self._architecture.mixture
        self._tensors = {name: tensor for tensors in parts.values() for name, tensor in tensors.items()}
        self._formats = {name: getattr(tensor, "ggml_dtype", None) for name, tensor in self._tensors.items()}
        self._files = {part: files.open(part) for part in parts}
        self._parts = {name: part for part, tensors in parts.items() for name in tensors}

    def _error(self, cause: str) -> FormatError:
        return FormatError(f"Cannot load {self.path} as a model: {cause}.")

    def _settings(self) -> Settings:
        return Settings(self._name, self._architecture, self._metadata, self._tensors, self._error)

    def config_dict(self) -> dict[str, Any]:
        settings = self._settings()
        config = settings.config_dict()
        if ignored := settings.ignored():
            warnings.warn(
                f"{self.path} has settings that are not applied, and may change what the model computes: "
                f"{', '.join(ignored)}. Pass config= with the name of the original model.",
                stacklevel=5,
            )
        return config

    def load(self, model_class: Any, config: Any, dtype: torch.dtype | str, options: dict[str, Any]) -> Any:
        """The model, and transformers' account of the load."""
        with torch.device("meta"):
            outline = model_class(copy.deepcopy(config))
        places = self._places(outline, options.get("ignore_mismatched_sizes", False))
        source = self._source()
        dense = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        weights = {name: self._weight(name, places[name], dense) for name in with_progress("loading", places)}
        if mixed := [name for name, place in places.items() if self._is_mixed(place)]:
            warnings.warn(
                f"{self.path} mixes formats within {len(mixed)} stacks of experts, such as {mixed[0]!r}. "
                "They are expanded to floats, which takes more memory and time. A file whose gate and up "
                "projections have one format stays packed.",
                stacklevel=4,
            )
        model, info = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True, **options
        )
        source.attach_to(model)
        return model, info

    def _source(self) -> Source:
        try:
            settings = self._settings().config_dict()
        except FormatError:
            settings = {}
        return Source(
            self._name,
            self._architecture,
            self._metadata,
            floats={name: None if self._formats[name] else t.dtype for name, t in self._tensors.items()},
            rotary={name: self._tensors[name].clone() for name in ROTARY_TENSORS if name in self._tensors},
            vocabulary=len(self._tensors[EMBEDDING]),
            settings=settings,
            parts={part.resolve(): stamp(part) for part in self._files},
        )

    def _places(self, outline: Any, may_mismatch: bool) -> dict[str, Place]:
        """transformers would fill a missing layer with random numbers, and drop an unexpected one."""
        found = places_of(outline, self._name, self._architecture, self._tensors)
        parameters = dict(outline.named_parameters(remove_duplicate=False))
        body = {id(each) for each in outline.base_model.parameters()}
        places = {}
        for name, place in found.items():
            is_in_body = id(parameters[name]) in body
            if place is None and not is_in_body:
                continue  # Some classes have another head.
            if place is not None and place.names == (HEAD,) and is_in_body and HEAD not in self._tensors:
                continue  # It is tied.
            if place is None or not all(self._stored_as(each, place) for each in place.names):
                raise self._error(f"it has nothing for {name!r}. Convert the model again")
            if not (may_mismatch and place.head_rows is None):
                self._check_shapes(place)
            places[name] = place
        placed = {each for place in places.values() for each in self._all_stored(place)}
        if extra := sorted(self._tensors.keys() - placed - {HEAD, *ROTARY_TENSORS}):
            raise self._error(f"the model that its settings describe has no place for {extra[0]!r}")
        return places

    def _stored_as(self, name: str, place: Place) -> list[str]:
        """The tensor itself, one for each of its experts, or nothing."""
        if name in self._parts:
            return [name]
        count = place.shape[0] if len(place.shape) == 3 and place.shape[0] < len(self._parts) else 0
        experts = [name_of_expert(name, index) for index in range(count)]
        return experts if all(each in self._parts for each in experts) else []

    def _all_stored(self, place: Place) -> list[str]:
        return [each for name in place.names for each in self._stored_as(name, place)]

    def _check_shapes(self, place: Place) -> None:
        for name in self._all_stored(place):
            shape, expected = self._tensors[name].shape, place.shape[name not in place.names :]
            if shape != expected:
                is_vocabulary = name in (EMBEDDING, HEAD)
                raise self._error(
                    f"the tensor {name!r} has the shape {list(shape)}, and the settings need "
                    f"{list(expected)}. Download or convert the model again, or correct the settings given"
                    + ", or pass ignore_mismatched_sizes=True to train it anew"
                    * is_vocabulary
                )
        if (place.head_rows or 0) % 2:
            raise self._error("its heads have an odd length, which cannot be rotated")

    def _is_mixed(self, place: Place) -> bool:
        return len({self._formats[name] for name in self._all_stored(place)}) > 1

    def _weight(self, parameter: str, place: Place, dtype: torch.dtype) -> Tensor:
        """Made only by ops that leave a paged tensor in its file, but for the norms that have an offset."""
        stays_packed = len(place.shape) > 1 and not self._is_mixed(place)
        dtype = torch.float32 if place.offset else dtype

        def read(name: str) -> Tensor:
            stored, format = self._read(name, parameter), self._formats[name]
            if place.head_rows is not None:
                stored = with_halves_apart(stored, place.head_rows)
            if format is None:
                return stored.to(dtype)
            return stored if stays_packed else expanded(QTensor(stored, format), dtype)

        stacks = [
            read(name) if name in self._parts else torch.stack([*map(read, self._stored_as(name, place))])
            for name in place.names
        ]
        weight = stacks[0] if len(stacks) == 1 else torch.cat(stacks, dim=1)
        if stays_packed and (format := self._formats[self._all_stored(place)[0]]) is not None:
            return QTensor(weight, format)
        return weight - place.offset if place.offset else weight

    def _read(self, name: str, parameter: str) -> Tensor:
        """A paged tensor with the floats, or with the bytes of the blocks."""
        tensor = self._tensors.pop(name)  # Its mapping goes, and with it any pages that were read.
        format = stored_format(tensor.ggml_dtype) if isinstance(tensor, QTensor) else None
        mapped, dtype = getattr(tensor, "qdata", tensor), tensor.dtype
        error = f"Cannot load {self.path} as a model: the tensor {name!r} has NaN or infinite weights. "

        def check(units: Tensor) -> None:
            if not (are_finite(units, format) if format else torch.isfinite(units.view(dtype)).all()):
                raise FormatError(f"{error}Convert the model again.")

        unit = format.nbytes if format else mapped.itemsize
        return self._files[self._parts[name]].tensor(mapped, parameter, (unit, check))
