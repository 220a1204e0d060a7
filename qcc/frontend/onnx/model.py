"""A model's file, its tensors, and the values that its nodes have given so far."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from qcc.frontend.builders import slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.graph import SMALLEST_MAPPED, Node, constant
from qcc.frontend.import_options import ImportOptions
from qcc.frontend.onnx.wire import without_weights
from qcc.support import files, pages
from qcc.support.arrays import aligned, is_mapped
from qcc.support.errors import Error, InvalidFile, InvalidType
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import I4, U8, Array, DType

MAX_NODES = 200_000


def dtype_of(code: int) -> DType:
    try:
        return dtypes.as_dtype(helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, InvalidType):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise InvalidType(f"the element type {name} is not supported") from None


def _is_packed(tensor: onnx.TensorProto) -> bool:
    return "INT4" in onnx.TensorProto.DataType.Name(tensor.data_type)


def nibbles(words: Node, unsigned: bool) -> Node:
    """Returns the halves of each byte along a new axis, as int4. Unsigned ones move down by 8."""
    flipped = apply("xor", words, cast(0x88, U8)) if unsigned else words
    shifts = constant(np.array([0, 4], U8))
    return cast(apply("shr", views.expand_dims(flipped, -1), shifts), I4)


Mapped = Mapping[str, memoryview]
"""The data of the initializers that were left in their file."""


def parse(content: bytes | memoryview, path: Path | str) -> tuple[onnx.ModelProto, Mapped]:
    """The large weights of a mapping stay in it."""
    try:
        rest, taken = (content, []) if isinstance(content, bytes) else without_weights(content)
        proto = onnx.ModelProto.FromString(rest)
    except (DecodeError, ValueError, LookupError) as error:
        raise InvalidFile(f"{path}: not a readable ONNX model ({error})") from None
    named = {t.name: data for t, data in zip(proto.graph.initializer, taken, strict=False)}
    return proto, {name: data for name, data in named.items() if data}


def _node(array: Array) -> Node:
    # Unaligned, a table that is not packed would be copied again when the program is loaded.
    fields: dict[str, Any] = {"array": array if is_mapped(array) else aligned(array)}
    return Node("constant", (), dtypes.as_dtype(array.dtype), shapes.static(array.shape), fields)


def _unpacked(words: Array, shape: Sequence[int], unsigned: bool) -> Node:
    """The bytes are seen through a view, since ops on a constant itself would be folded at once."""
    halves = nibbles(views.expand_dims(_node(words), 0), unsigned)
    flat = slicing.index(views.reshape(halves, (-1,)), (slice(math.prod(shape)),))
    return views.reshape(flat, tuple(shape))


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (item.g for item in node.attribute if item.HasField("g")):
        yield from (name for inner in graph.node for name in _read_by(inner))
        yield from (item.name for item in graph.output)


class Model:
    def __init__(
        self, proto: onnx.ModelProto, mapped: Mapped, path: Path | None, options: ImportOptions
    ):
        self.proto, self.path = proto, path
        self.per_token, self.fast = options.per_token, options.fast
        self.precision, self.occasion = options.precision, options.occasion
        self._mapped, self._files = mapped, dict[Path, memoryview]()
        self.name = str(path or "the model")
        if not self.proto.HasField("graph") or not self.proto.opset_import:
            raise InvalidFile(f"{self.name}: not a whole ONNX model; it lacks a graph or an opset")
        versions = [o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx")]
        self.opset = max(versions, default=0)
        self.initializers = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        self.values: dict[str, Any] = {}
        self.producers: dict[str, onnx.NodeProto] = {}
        self.constants: set[Node] = set()
        """The nodes that depend on no input."""
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        """The nodes that read each value. One with no operator stands for the graph's outputs."""
        end = onnx.NodeProto(input=[item.name for item in self.proto.graph.output])
        self.index([*self.proto.graph.node, end])
        self.functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}
        self.codes: dict[Node, Any] = {}
        """For each dequantized tensor, what it was made from."""
        self.element_sizes: set[str] = set()
        """The run-time sizes that are halves of signed integers: inputs' elements, or data."""
        self.has_row_scales = False
        """Whether `per_token` has changed a quantizer."""
        self.is_random = False
        self._serial = itertools.count()

    def index(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            for name in _read_by(node):
                self.users[name].append(node)

    def fresh(self, name: str) -> str:
        while (made := f"{name}#{next(self._serial)}") in self.users or made in self.values:
            pass
        return made

    def function_of(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def is_in_place(self, output: str, input_: str) -> bool:
        """Whether the caller passes one array for these two."""
        graph = self.proto.graph
        inputs = [item.name for item in graph.input if item.name not in self.initializers]
        pairs = self.occasion.aliases
        return any((graph.output[o].name, inputs[i]) == (output, input_) for o, i in pairs)

    def used_by(self, name: str) -> list[str]:
        return [node.op_type for node in self.users[name]]

    def value(self, name: str) -> Any:
        if name not in self.values:
            if name not in self.initializers:
                raise InvalidFile(f"nothing before it defines {name!r}")
            self.values[name] = self.constant(self.initializers[name], name)
            if self._is_scale(name):
                self.values[name].fields["is_scale"] = True
        return self.values[name]

    def constant(self, tensor: onnx.TensorProto, name: str = "") -> Node:
        is_initializer = self.initializers.get(name) is tensor
        array = self._array(tensor, self._mapped.get(name) if is_initializer else None)
        unsigned = self._is_moved(tensor, name)
        dtype_of(tensor.data_type)
        if _is_packed(tensor) and array.dtype == U8:
            node = _unpacked(array, tensor.dims, unsigned)
            node = node if unsigned else cast(node, dtype_of(tensor.data_type))
        else:
            node = _node((array.astype(np.int8) - 8).astype(I4) if unsigned else array)
        self.constants.add(node)
        return node

    def _is_scale(self, name: str) -> bool:
        """Whether a number only scales quantized values. Such a one differs between layers and
        between checkpoints, as weights do."""

        def scales(node: onnx.NodeProto) -> bool:
            makers = [self.producers.get(other) for other in node.input]
            if node.op_type == "Mul":
                return any(maker and maker.op_type == "DynamicQuantizeLinear" for maker in makers)
            return node.op_type == "DequantizeLinear" and node.input[0] in self.initializers

        return self.values[name].dtype in dtypes.FLOATS and all(map(scales, self.users[name]))

    def is_unsigned_int4(self, name: str) -> bool:
        made = self.producers.get(name)
        tensor = made.attribute[0].t if made and made.attribute else self.initializers.get(name)
        return tensor is not None and self._is_moved(tensor, name)

    def _is_moved(self, tensor: onnx.TensorProto, name: str) -> bool:
        """Whether a uint4 constant is held as int4, less 8, since only that is packed."""
        dequantized = set(self.used_by(name)) <= {"DequantizeLinear", "GatherBlockQuantized"}
        return dequantized and tensor.data_type == onnx.TensorProto.UINT4

    def _array(self, tensor: onnx.TensorProto, data: memoryview | None) -> Array:
        """A large tensor stays in its file. If it has four bits, the array is its flat bytes."""
        try:
            shapes.check(shapes.static(dims := tensor.dims))
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._external(tensor)
            if data is not None and len(data) >= SMALLEST_MAPPED:
                if _is_packed(tensor):
                    return np.frombuffer(data, U8).reshape(-(-math.prod(dims) // 2))
                if dtypes.width(dtype := dtype_of(tensor.data_type)) >= 8:
                    return np.frombuffer(data, dtype).reshape(dims)
            if data is not None:
                tensor = onnx.TensorProto(
                    data_type=tensor.data_type, dims=dims, raw_data=bytes(data)
                )
            return numpy_helper.to_array(tensor)
        except Error:
            raise
        except (ValueError, TypeError, LookupError, MemoryError) as error:
            raise InvalidFile(f"the data of tensor {tensor.name!r} is damaged: {error}") from None

    def _external(self, tensor: onnx.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, what = entries.get("location", ""), f"the data of tensor {tensor.name!r}"
        if self.path is None:
            raise InvalidFile(f"{what} is in another file; pass the model's path, or load it whole")
        file = self.path.parent / location
        # A hub's cache links a model and its data alike into one folder of blobs.
        homes = self.path.parent.resolve(), self.path.resolve().parent
        plain = not os.path.isabs(location) and ".." not in Path(location).parts
        if not plain or not any(map(file.resolve().is_relative_to, homes)):
            raise InvalidFile(f"{what} is at {location!r}, outside the model's folder")
        with files.accessing(file):
            offset, available = int(entries.get("offset", 0)), file.stat().st_size
            length = -(-math.prod(tensor.dims) * dtypes.width(dtype_of(tensor.data_type)) // 8)
            if int(entries.get("length", length)) not in (0, length):
                raise InvalidFile(f"{what} has {entries['length']} bytes, and needs {length}")
            if not file.is_file() or not 0 <= offset <= available - length:
                raise InvalidFile(f"{what} does not fit in {file}")
            if file not in self._files:
                with file.open("rb") as stream:
                    self._files[file] = pages.mapped(stream)
        return self._files[file][offset : offset + length]
