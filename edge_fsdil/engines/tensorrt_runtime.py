"""Running TensorRT engines, without PyTorch."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.interface import Reader, Recipe
from edge_fsdil.engines.libraries import CUDA_RUNTIME, load_library

_errors: deque[str] = deque(maxlen=3)


@cache
def shared_logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it is given, so there is one, and it lives as long as the process."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _errors.append(" ".join(message.split()).rstrip("."))

    return Logger()


def refusal(action: str, next_step: str) -> EdgeFsdilError:
    """Quotes what TensorRT has logged since the last refusal."""
    reasons = "; ".join(dict.fromkeys(_errors))
    _errors.clear()
    ending = f": {reasons}" if reasons else ", and gave no reason"
    return EdgeFsdilError(f"TensorRT could not {action}{ending}.", next_step)


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status) != 0:
        raise EdgeFsdilError(
            f"CUDA failed with {status.name}.", "Close other GPU programs, or run `edge-fsdil doctor`."
        )
    return values[0] if values else None


class Buffer:
    """Device memory, with a pinned twin if the host reads or writes it. Freed with this object."""

    def __init__(self, size: int, pinned: bool) -> None:
        cuda = load_library(CUDA_RUNTIME)
        self.size = size
        self.device = int(checked(cuda.cudaMalloc(size)))
        weakref.finalize(self, cuda.cudaFree, self.device)
        self.host = int(checked(cuda.cudaMallocHost(size))) if pinned else 0
        if pinned:
            weakref.finalize(self, cuda.cudaFreeHost, self.host)

    def view(self, shape: tuple[int, ...], dtype: Any) -> Array:
        memory = (ctypes.c_char * self.size).from_address(self.host)
        return np.frombuffer(memoryview(memory), dtype, math.prod(shape)).reshape(shape)


class Stream:
    def __init__(self) -> None:
        self._cuda = cuda = load_library(CUDA_RUNTIME)
        self._stream = checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
        weakref.finalize(self, cuda.cudaStreamDestroy, self._stream)
        self.handle = int(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Between two addresses, each on the device or on the host."""
        any_direction = self._cuda.cudaMemcpyKind.cudaMemcpyDefault
        checked(self._cuda.cudaMemcpyAsync(target, source, size, any_direction, self._stream))

    def wait(self) -> None:
        checked(self._cuda.cudaStreamSynchronize(self._stream))

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A call that replays what `enqueue` puts on this stream; `enqueue` itself if that cannot be captured."""
        cuda, stream = self._cuda, self._stream
        try:
            checked(cuda.cudaStreamBeginCapture(stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal))
            try:
                enqueue()
            finally:
                graph = checked(cuda.cudaStreamEndCapture(stream))
            executable = checked(cuda.cudaGraphInstantiate(graph, 0))
            checked(cuda.cudaGraphDestroy(graph))
        except EdgeFsdilError:
            cuda.cudaGetLastError()  # clears it
            return enqueue

        def replay() -> None:
            checked(cuda.cudaGraphLaunch(executable, stream))

        weakref.finalize(replay, cuda.cudaGraphExecDestroy, executable)
        return replay


Shapes = dict[str, tuple[int, ...]]

_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "INT32": np.int32, "UINT8": np.uint8}
_KEPT_PASSES = 32


class TensorRtReader(Reader):
    def __init__(self, recipe: Recipe, folder: Path, graph: str) -> None:
        super().__init__()
        self._plans, self._inputs = Plans([folder / f"{graph}.engine"], from_host=True), Arrays()

    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        self._inputs |= changed
        shapes = {name: array.shape for name, array in self._inputs.items()}
        ready, stream = self._plans.bound(0, shapes), self._plans.stream
        for name, array in changed.items():  # only these can have outgrown their buffers
            ready.on_host[name][...] = array
            stream.copy(ready.buffers[name].device, ready.buffers[name].host, array.nbytes)
        ready.launch()
        for name in outputs:
            stream.copy(ready.buffers[name].host, ready.buffers[name].device, ready.on_host[name].nbytes)
        stream.wait()
        return [ready.on_host[name].copy() for name in outputs]


class Plans:
    """Engines that run on one stream. They share their scratch memory, and tensors of one name a buffer."""

    def __init__(self, paths: list[Path], from_host: bool = False) -> None:
        """With `from_host`, every buffer has a pinned twin."""
        self._trt = trt = load_library("tensorrt")
        self.stream, self._from_host = Stream(), from_host
        self._runtime = trt.Runtime(shared_logger(trt))
        self._engines = [self._runtime.deserialize_cuda_engine(path.read_bytes()) for path in paths]
        for engine, path in zip(self._engines, paths, strict=True):
            _require(engine is not None, f"load {path.name}")
        self._scratch = Buffer(max(1, *(engine.device_memory_size_v2 for engine in self._engines)), pinned=False)
        self._buffers: dict[str, Buffer] = {}
        self._passes: dict[object, Pass] = {}

    def bound(self, plan: int, shapes: Shapes) -> "Pass":
        """That engine, set up for inputs of these shapes. Coming back to recent shapes costs nothing."""
        key = plan, frozenset(shapes.items())
        ready = self._passes.pop(key, None) or self._bind(self._engines[plan], shapes)
        self._passes[key] = ready
        if len(self._passes) > _KEPT_PASSES:
            del self._passes[next(iter(self._passes))]
        return ready

    def _bind(self, engine: Any, given: Shapes) -> "Pass":
        # A CUDA graph is valid only while its context's shapes stay, so each pass has a context of its own.
        context = engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        _require(context is not None, "make a context")
        context.set_device_memory(self._scratch.device, self._scratch.size)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        outputs = [name for name in names if engine.get_tensor_mode(name) == self._trt.TensorIOMode.OUTPUT]
        for name in (name for name in names if name not in outputs):
            if not context.set_input_shape(name, given[name]):
                raise refusal(f"take {name} of shape {given[name]}", "For so large a classifier, use --engine torch.")
        ready = Pass(self.stream, context, given | {name: tuple(context.get_tensor_shape(name)) for name in outputs})
        for name in names:
            shape, dtype = ready.shapes[name], np.dtype(_DTYPES[engine.get_tensor_dtype(name).name])
            buffer = ready.buffers[name] = self._buffer(name, math.prod(shape) * dtype.itemsize)
            _require(context.set_tensor_address(name, buffer.device), f"bind {name}")
            if self._from_host:
                ready.on_host[name] = buffer.view(shape, dtype)
        return ready

    def _buffer(self, name: str, size: int) -> Buffer:
        if name in self._buffers and self._buffers[name].size < size:
            self._passes.clear()  # they point into the one that is outgrown
            del self._buffers[name]
        if name not in self._buffers:
            self._buffers[name] = Buffer(size, self._from_host)
        return self._buffers[name]


class Pass:
    """An engine at one set of shapes. From its second launch on, a CUDA graph replays the kernels."""

    def __init__(self, stream: Stream, context: Any, shapes: Shapes) -> None:
        self._stream, self._context, self.shapes = stream, context, shapes
        self.buffers: dict[str, Buffer] = {}
        self.on_host: Arrays = {}
        self._launches = 0
        self._replay: Callable[[], None] | None = None

    def launch(self) -> None:
        self._launches += 1
        if self._launches == 2:  # TensorRT must have run once at a shape before it can be captured
            self._stream.wait()
            self._replay = self._stream.record(self._enqueue)
        (self._replay or self._enqueue)()

    def _enqueue(self) -> None:
        _require(self._context.execute_async_v3(self._stream.handle), "run")


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise refusal(action, "Run `edge-fsdil doctor --self-test`.")
