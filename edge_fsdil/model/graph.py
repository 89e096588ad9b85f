"""A small way to write ONNX graphs as arithmetic.

The towers are written out node by node, not traced: that fixes the opset and every dtype whichever PyTorch is
installed, and lets the forward and gradient graphs share one file of weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from pathlib import Path
from typing import Any, Literal, Union

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_fsdil.core.arrays import Array

OPSET = 17  # the first with LayerNormalization, and within reach of TensorRT 10.3
_IR_VERSION = 8
_END = 2**31 - 1
_ALIGNMENT = 4096  # lets a runtime map the weights instead of copying them

# "half" is FP16 in a mixed-precision graph and FP32 otherwise; "full" is always FP32.
Kind = Literal["full", "half", "bool", "uint8", "int8", "int32", "int64"]
Dims = Sequence[int | str]
Operand = Union["Value", float, list[int]]  # a number takes the type of the value beside it; a list is a shape or axes


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str
    kind: Kind
    shape: tuple[int, ...] = ()  # known only after `reshape`

    def op(self, op_type: str, *others: Operand, kind: Kind | None = None, **attributes: Any) -> "Value":
        inputs = [other if isinstance(other, Value) else self._literal(other) for other in others]
        return self.graph.node(op_type, [self, *inputs], [kind or self.kind], **attributes)[0]

    __add__ = __radd__ = partialmethod(op, "Add")
    __mul__ = __rmul__ = partialmethod(op, "Mul")
    __sub__ = partialmethod(op, "Sub")
    __truediv__ = partialmethod(op, "Div")
    __pow__ = partialmethod(op, "Pow")
    __matmul__ = partialmethod(op, "MatMul")
    __lt__ = partialmethod(op, "Less", kind="bool")
    __le__ = partialmethod(op, "LessOrEqual", kind="bool")
    __gt__ = partialmethod(op, "Greater", kind="bool")

    def __rsub__(self, other: float) -> "Value":
        return self._literal(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self._literal(other) / self

    def __getitem__(self, index: Any) -> "Value":
        """Slices, new axes and a last whole number, as in NumPy."""
        value, parts = self, index if isinstance(index, tuple) else (index,)
        for axis, part in enumerate(parts, -len(parts) if parts[0] is ... else 0):
            if part is None:
                value = value.op("Unsqueeze", [axis])
            elif isinstance(part, int):
                value = value.op("Gather", self.graph.constant(np.array(part), "int64"), axis=axis)
            elif part not in (..., slice(None)):
                value = value.op("Slice", [part.start or 0], [_END if part.stop is None else part.stop], [axis])
        return value

    def to(self, kind: Kind) -> "Value":
        if self.graph.dtype(kind) == self.graph.dtype(self.kind):
            return Value(self.graph, self.name, kind)
        return self.op("Cast", kind=kind, to=helper.np_dtype_to_tensor_dtype(self.graph.dtype(kind)))

    def reshape(self, *shape: int) -> "Value":
        """As in ONNX, 0 keeps a dimension."""
        return replace(self.op("Reshape", list(shape)), shape=shape)

    def permute(self, *order: int) -> "Value":
        return self.op("Transpose", perm=order)

    def sum(self) -> "Value":
        return self.graph.sum(self, -1, keepdims=True)

    def mean(self, axis: int = -1) -> "Value":
        return self.op("ReduceMean", axes=[axis], keepdims=1)

    @property
    def T(self) -> "Value":
        return self.permute(1, 0)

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
    """It has the `Operations` of core/arrays.py, in FP32."""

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

    def asarray(self, array: Array) -> Value:
        return self.constant(array, "full")

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        return values[0].op("Concat", *values[1:], axis=axis)

    def sum(self, x: Value, axis: int, keepdims: bool = False) -> Value:
        return x.op("ReduceSum", [axis], keepdims=int(keepdims))

    def amax(self, x: Value, axis: int, keepdims: bool = False) -> Value:
        return x.op("ReduceMax", axes=[axis], keepdims=int(keepdims))

    def amin(self, x: Value, axis: int, keepdims: bool = False) -> Value:
        return x.op("ReduceMin", axes=[axis], keepdims=int(keepdims))

    def minimum(self, x: Value, y: Value) -> Value:
        return x.op("Min", y)

    def clip(self, x: Value, least: float, most: float) -> Value:
        return x.op("Max", least).op("Min", most)

    def where(self, condition: Value, *choices: Value | float) -> Value:
        values = (each if isinstance(each, Value) else self.asarray(np.array(each)) for each in choices)
        return condition.op("Where", *values, kind="full")

    def exp(self, x: Value) -> Value:
        return x.op("Exp")

    def log(self, x: Value) -> Value:
        return x.op("Log")

    def sqrt(self, x: Value) -> Value:
        return x.op("Sqrt")

    def sort(self, x: Value) -> Value:
        """Along the last axis, whose size is fixed."""
        count = x.op("Shape", start=-1, kind="int64")
        return self.node("TopK", [x, count], ["full", "int64"], largest=0)[0]

    def save(self, path: Path) -> Path:
        initializers = list(self._initializers.values())
        graph = helper.make_graph(self._nodes, path.stem, self._inputs, self._outputs, initializers)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="edge-fsdil")
        path.write_bytes(model.SerializeToString())
        return path

    def _describe(self, name: str, kind: Kind, dims: Dims) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype(kind)), list(dims))
