"""The gguf package's reader and writer, and the private methods of theirs that are overridden.

The reader trusts counts, so it is given only files that gguf_limits.py has passed. It makes several arrays
for each key, tensor and item of a list, which takes hundreds of megabytes, and has the wrong size for Q8_1.
"""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from torchspill.quant.files import gguf_values as values


class Reader(gguf.GGUFReader):
    """``metadata`` has Python values, and ``entries`` each tensor's name, shape, type id and offset."""

    def __init__(self, path: Path) -> None:
        self.metadata: dict[str, Any] = {}
        self.entries: list[tuple[str, tuple[int, ...], int, int]] = []
        self._values: list[Any] = []
        self._names: set[str] = set()
        super().__init__(path)

    def _build_fields(self, offs: int, count: int) -> int:
        built_in = len(self.fields)
        end: int = super()._build_fields(offs, count)
        self.metadata = dict(zip(list(self.fields)[built_in:], self._values, strict=True))
        return end

    def _push_field(self, field: Any, skip_sum: bool = False) -> int:
        is_needed = not skip_sum or field.name == "general.alignment"
        return super()._push_field(field if is_needed else field._replace(parts=()), skip_sum)  # type: ignore[no-any-return]

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        value, end = self._value_at(memoryview(self.data), orig_offs, int(raw_type))
        self._values.append(value)
        if raw_type == values.ARRAY:
            return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)

    def _value_at(self, data: memoryview, at: int, kind: int) -> tuple[Any, int]:
        if kind in values.NUMBERS:
            found = np.frombuffer(data, values.NUMBERS[kind], 1, at)
            return values.number(found.item(), kind), at + found.nbytes
        if kind == values.STRING:
            (length,) = struct.unpack_from("<Q", data, at)
            return str(data[at + 8 : at + 8 + length], "utf-8", "surrogateescape"), at + 8 + length
        item_kind, count = struct.unpack_from("<IQ", data, at)
        at += 12
        if item_kind in values.NUMBERS:
            found = np.frombuffer(data, values.NUMBERS[item_kind], count, at)
            return values.array(found.tolist(), item_kind), at + found.nbytes
        items = []
        for _ in range(count):
            item, at = self._value_at(data, at, item_kind)
            items.append(item)
        return values.array(items, item_kind), at

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        """One at a time, so that their arrays do not add up."""
        for _ in range(count):
            offs, (field,) = super()._build_tensor_info(offs, 1)
            _, _, _, sizes, type_id, offset = field.parts
            if int(offset[0]) > len(self.data) or field.name in self._names:
                raise ValueError(
                    f"the entry of the tensor {field.name[:100]!r} is repeated, or points past the end"
                )
            self._names.add(field.name)
            self.entries.append((field.name, tuple(sizes.tolist()[::-1]), int(type_id[0]), int(offset[0])))
        return offs, []

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        self.entries = [(*described, int(start_offs) + offset) for *described, offset in self.entries]  # type: ignore[misc]


class Writer(gguf.GGUFWriter):
    """Takes any value of gguf_values.py: empty and nested arrays too."""

    def __init__(self) -> None:
        super().__init__(None, "")

    def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
        if vtype == values.STRING:
            val = val.encode("utf-8", "surrogateescape")
        if vtype != values.ARRAY:
            return super()._pack_val(val, vtype, add_vtype)  # type: ignore[no-any-return]
        kind = gguf.GGUFValueType(values.item_kind_of(val))
        head = (struct.pack("<I", vtype) if add_vtype else b"") + struct.pack("<IQ", kind, len(val))
        return head + b"".join(self._pack_val(item, kind, add_vtype=False) for item in val)
