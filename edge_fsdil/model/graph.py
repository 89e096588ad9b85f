"""A small way to write ONNX graphs as arithmetic.

The towers are written out node by node, not traced: that fixes the opset and every dtype whichever PyTorch is
installed, and lets the forward and gradient graphs share one file of weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_fsdil.core.arrays import Array

OPSET = 17  # the first with LayerNormalization, and within reach of TensorRT 10.3
_IR_VERSION = 8
_ALIGNMENT = 4096  # lets a runtime map the weights instead of copying them

# "half" is FP16 in a mixed-precision graph and FP32 otherwise; "full" is always FP32.
Kind = Literal["full", "half", "uint8", "int8", "int32", "int64"]
Dims = Sequence[int | str]


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str
    kind: Kind

    def op(
        self, op_type: str, *others: "Value | float | list[int]", kind: Kind | None = None, **attributes: Any
    ) -> "Value":
        """Numbers become constants of this value's type, and lists become shapes or axes."""
        inputs = [other if isinstance(other, Value) else self._literal(other) for other in others]
        return self.graph.node(op_type, [self, *inputs], [kind or self.kind], **attributes)[0]

    def to(self, kind: Kind) -> "Value":
        if self.graph.dtype(kind) == self.graph.dtype(self.kind):
            return Value(self.graph, self.name, kind)
        return self.op("Cast", kind=kind, to=helper.np_dtype_to_tensor_dtype(self.graph.dtype(kind)))

    def reshape(self, *shape: int) -> "Value":
        """As in ONNX, 0 keeps a dimension."""
        return self.op("Reshape", list(shape))

    def permute(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def slice(self, axis: int, start: int, end: int = 2**31 - 1) -> "Value":
        return self.op("Slice", [start], [end], [axis])

    def sum(self) -> "Value":
        return self.op("ReduceSum", [-1], keepdims=1)

    def mean(self, axis: int = -1) -> "Value":
        return self.op("ReduceMean", axes=[axis], keepdims=1)

    def __add__(self, other: "Value | float") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self._literal(other) - self

    def __mul__(self, other: "Value | float") -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: "Value") -> "Value":
        return self.op("MatMul", other)

    def _literal(self, value: float | list[int]) -> "Value":
        return self.graph.constant(np.array(value), "int64" if isinstance(value, list) else self.kind)


class WeightFile:
    """External tensor data that several graphs in one folder refer to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors: dict[str, TensorProto] = {}
        path.write_bytes(b"")

    def add(self, name: str, array: Array) -> TensorProto:
        if name not in self._tensors:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = {"location": self._path.name, "offset": file.tell(), "length": array.nbytes}
                file.write(array.tobytes())
            self._tensors[name] = TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
                external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
            )
        return self._tensors[name]


class Graph:
    def __init__(self, weight_file: WeightFile, mixed_precision: bool) -> None:
        self._weight_file = weight_file
        self._floats = {"full": "float32", "half": "float16" if mixed_precision else "float32"}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def dtype(self, kind: Kind) -> np.dtype[Any]:
        return np.dtype(self._floats.get(kind, kind))

    def input(self, name: str, kind: Kind, dims: Dims) -> Value:
        self._inputs.append(self._describe(name, kind, dims))
        return Value(self, name, kind)

    def output(self, name: str, value: Value, dims: Dims) -> None:
        self._nodes.append(helper.make_node("Identity", [value.name], [name], name=f"output_{name}"))
        self._outputs.append(self._describe(name, value.kind, dims))

    def constant(self, array: Array, kind: Kind) -> Value:
        name = f"constant_{len(self._initializers)}"
        self._initializers[name] = numpy_helper.from_array(array.astype(self.dtype(kind)), name)
        return Value(self, name, kind)

    def weight(self, name: str, array: Array, kind: Kind) -> Value:
        if name not in self._initializers:
            self._initializers[name] = self._weight_file.add(name, array.astype(self.dtype(kind), copy=False))
        return Value(self, name, kind)

    def node(self, op_type: str, inputs: Sequence[Value], kinds: Sequence[Kind], **attributes: Any) -> list[Value]:
        # The name starts with the kind, which is how older TensorRT learns what to keep in FP32.
        name = f"{kinds[0]}_{op_type}_{len(self._nodes)}"
        outputs = [Value(self, f"{name}_{index}", kind) for index, kind in enumerate(kinds)]
        names = [value.name for value in inputs], [value.name for value in outputs]
        self._nodes.append(helper.make_node(op_type, *names, name=name, **attributes))
        return outputs

    def save(self, path: Path) -> None:
        graph = helper.make_graph(
            self._nodes, path.stem, self._inputs, self._outputs, list(self._initializers.values())
        )
        domains = sorted({node.domain for node in self._nodes})
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="edge-fsdil")
        path.write_bytes(model.SerializeToString())

    def _describe(self, name: str, kind: Kind, dims: Dims) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype(kind)), list(dims))
