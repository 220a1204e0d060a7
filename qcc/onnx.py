"""A stand-in for ONNX Runtime's `InferenceSession`. It does not import `onnxruntime`."""

from qcc.support.extras import require

require("onnx", "ONNX models", "onnx")

import os  # noqa: E402
from collections.abc import Mapping, Sequence  # noqa: E402
from dataclasses import dataclass  # noqa: E402
from typing import Any  # noqa: E402

import onnx  # noqa: E402

from qcc import targets  # noqa: E402
from qcc.api import driver  # noqa: E402
from qcc.frontend.onnx import parse  # noqa: E402
from qcc.runtime.arguments import by_position  # noqa: E402
from qcc.support import files, notices, pages  # noqa: E402
from qcc.support.errors import InvalidType, InvalidValue  # noqa: E402
from qcc.symbolic.dtypes import Array  # noqa: E402

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg", "SessionOptions"]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass
class SessionOptions:
    """ONNX Runtime's own will do too. Any other attribute may be set, and is not read."""

    intra_op_num_threads: int = 0


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(item: onnx.ValueInfoProto) -> "NodeArg":
        tensor = item.type.tensor_type
        element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        return NodeArg(item.name, f"tensor({element})", list(map(_size_of, tensor.shape.dim)))


def _size_of(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    is_fixed = axis.HasField("dim_value") and axis.dim_value >= 0
    return axis.dim_value if is_fixed else axis.dim_param or None


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: onnx.ModelProto) -> "ModelMetadata":
        texts = model.producer_name, model.graph.name, model.domain, model.doc_string
        custom = {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(*texts, model.graph.doc_string, model.model_version, custom)


class InferenceSession:
    def __init__(
        self, path_or_bytes: files.PathLike | bytes, sess_options: Any = None,
        providers: Sequence[Any] | None = None, provider_options: Any = None, **options: Any,
    ):  # fmt: skip
        """Compiles a model. `options` are those of `qcc.compile`."""
        model, source = _read(path_or_bytes)
        options.setdefault("threads", getattr(sess_options, "intra_op_num_threads", 0) or None)
        self.program = driver.compile(source, **options)
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [NodeArg.of(item) for item in model.graph.input if item.name not in stored]
        self._outputs = list(map(NodeArg.of, model.graph.output))
        self._metadata, self._names = ModelMetadata.of(model), [item.name for item in self._inputs]
        self._numbers = {item.name: number for number, item in enumerate(self._outputs)}
        self._provider = _CUDA if targets.find(self.program.target).is_gpu else _CPU
        names = [own if isinstance(own, str) else own[0] for own in providers or ()]
        if names and self._provider not in names:
            notices.warn(f"this session runs on {self._provider}; target= chooses, not providers")

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:  # fmt: skip
        """Returns the named outputs, or all of them. A random model's feed may have a `seed`."""
        if isinstance(output_names, str) or not isinstance(input_feed, Mapping):
            raise InvalidType("run takes a list of outputs' names or None, and a dict of inputs")
        for name in (name for name in output_names or () if name not in self._numbers):
            raise InvalidValue(f"the outputs are ({', '.join(self._numbers)}), and not {name!r}")
        results = self.program(*self._in_order(input_feed))
        results = list(results) if isinstance(results, tuple) else [results]
        return [results[self._numbers[name]] for name in output_names] if output_names else results

    def _in_order(self, feed: Mapping[str, Any]) -> list[Any]:
        seed = self.program.signature.seed
        names = [*self._names, seed.name] if seed and seed.name in feed else self._names
        if len(feed) == len(names) and all(name in feed for name in names):
            return [feed[name] for name in names]
        try:
            return by_position(names, (), feed)
        except InvalidType as error:  # for which ONNX Runtime raises a ValueError
            raise InvalidValue(str(error)) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return [self._provider]


def _read(given: Any) -> tuple[onnx.ModelProto, Any]:
    """Returns a model's description, and what to compile. Its file may have any name."""
    if isinstance(given, bytes | bytearray | memoryview):
        return (model := parse(bytes(given), "the model")[0]), model
    if not isinstance(given, str | os.PathLike):
        raise InvalidType(f"a model is a path or bytes, got {type(given).__name__}")
    path = files.as_path(given, "the model")
    with files.accessing(path), path.open("rb") as file:
        if files.suffix(path) == ".onnx":
            return parse(pages.mapped(file), path)[0], path
        return (model := parse(file.read(), path)[0]), model
