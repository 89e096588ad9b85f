"""Running TensorRT engines, without PyTorch."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.cuda_stream import Buffer, Stream
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.engines.libraries import load_library

Shape = tuple[int, ...]
_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "INT32": np.int32, "UINT8": np.uint8}


class TensorRtEngine:
    def __init__(self, recipe: Recipe, folder: Path, tower: str) -> None:
        stream = Stream()
        self._forward = _Plan(folder / f"{tower}.engine", "embedding", stream)
        if recipe.has_gradients:
            self._backward = _Plan(folder / f"{tower}_gradients.engine", "gradients", stream)

    def embed(self, inputs: Arrays) -> Array:
        return self._forward.run(inputs, {})

    def prompt_gradients(self, cotangents: Array) -> Array:
        return self._backward.run({"cotangents": cotangents}, self._forward.kept)


class _Plan:
    """One engine. While shapes stay the same, so do its buffers, and a CUDA graph replays copies and kernels."""

    def __init__(self, path: Path, result: str, stream: Stream) -> None:
        trt = load_library("tensorrt")
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._require(self._engine is not None, f"load {path.name}")
        self._context = self._engine.create_execution_context()
        self._require(self._context is not None, "reserve its memory")
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self._outputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._dtypes = {name: np.dtype(_DTYPES[self._engine.get_tensor_dtype(name).name]) for name in names}
        self._result, self._stream = result, stream
        self._buffers: dict[str, Buffer] = {}
        self._pinned: Arrays = {}
        self._layout: object = None
        self._replay: Callable[[], None] | None = None
        self.kept: dict[str, tuple[Shape, int]] = {}  # activations left on the device: shape and address

    def run(self, inputs: Arrays, on_device: dict[str, tuple[Shape, int]]) -> Array:
        layout = {name: array.shape for name, array in inputs.items()}, on_device
        if layout != self._layout:
            self._layout = self._replay = None
            self._bind(*layout)
            self._layout = layout
        elif self._replay is None:  # TensorRT must have run once at a shape before it can be captured
            self._replay = self._stream.record(self._enqueue)
        for name, array in inputs.items():
            self._pinned[name][...] = array
        (self._replay or self._enqueue)()
        self._stream.wait()
        return self._pinned[self._result].copy()

    def _bind(self, shapes: dict[str, Shape], on_device: dict[str, tuple[Shape, int]]) -> None:
        placed = {name: self._place(name, shape, pinned=True) for name, shape in shapes.items()} | on_device
        for name, (shape, _) in placed.items():
            self._require(self._context.set_input_shape(name, shape), f"take {name} of shape {shape}")
        outputs = {
            name: self._place(name, tuple(self._context.get_tensor_shape(name)), pinned=name == self._result)
            for name in self._outputs
        }
        for name, (_, address) in (placed | outputs).items():
            self._require(self._context.set_tensor_address(name, address), f"bind {name}")
        self.kept = {name: place for name, place in outputs.items() if name != self._result}

    def _place(self, name: str, shape: Shape, pinned: bool) -> tuple[Shape, int]:
        size = math.prod(shape) * self._dtypes[name].itemsize
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = Buffer(size, pinned)
        if pinned:
            self._pinned[name] = self._buffers[name].view(shape, self._dtypes[name])
        return shape, self._buffers[name].device

    def _enqueue(self) -> None:
        for name, array in self._pinned.items():
            if name != self._result:
                self._stream.upload(self._buffers[name], array.nbytes)
        self._require(self._context.execute_async_v3(self._stream.handle), "run")
        self._stream.download(self._buffers[self._result], self._pinned[self._result].nbytes)

    @staticmethod
    def _require(succeeded: bool, action: str) -> None:
        if not succeeded:
            raise EdgeFsdilError(f"TensorRT could not {action}.", "Run `edge-fsdil doctor --self-test`.")
