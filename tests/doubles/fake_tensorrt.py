"""A test double of TensorRT and the CUDA runtime, in host memory, with ONNX Runtime doing the arithmetic.

It is strict where the real ones are: shapes must lie in the profile, copies happen only when the stream runs, and a
graph replays the addresses that it captured. Its names are checked against the real bindings. It shows that our calls
are in a sound order, and nothing about a GPU.
"""

import ctypes
import enum
import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

BuilderFlag = enum.IntEnum("BuilderFlag", ["TF32", "FP16", "OBEY_PRECISION_CONSTRAINTS"])
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", ["STRONGLY_TYPED"])
MemoryPoolType = enum.IntEnum("MemoryPoolType", ["WORKSPACE"])
TensorIOMode = enum.IntEnum("TensorIOMode", ["INPUT", "OUTPUT"])
DataType = enum.IntEnum("DataType", {"FLOAT": 1, "UINT8": 2, "INT32": 6, "HALF": 10})  # ONNX's numbers
LayerType = enum.IntEnum(
    "LayerType", ["NORMALIZATION", "ELEMENTWISE", "REDUCE", "UNARY", "MATRIX_MULTIPLY", "SELECT", "SHUFFLE"]
)
ExecutionContextAllocationStrategy = enum.IntEnum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
float32 = DataType.FLOAT

seen = SimpleNamespace()
_loggers = []


def reset():
    vars(seen).update(
        builds=[],
        contexts=0,
        batches=[],
        launches=0,
        copies=[],
        allocations=0,
        fails_to_build=False,
        fails_to_capture=False,
        spoils_fp16=False,
    )


class ILogger:
    Severity = enum.IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING"], start=0)


def _register(logger):
    _loggers.append(logger)
    assert logger is _loggers[0], "TensorRT keeps the first logger that it is given"


class ITensor:
    dtype = float32


class ILayer:
    name = type = precision = None

    def get_output(self, index):
        return ITensor()

    def set_output_type(self, index, dtype):
        pass


class INetworkDefinition:
    num_layers = 0

    def get_layer(self, index):
        return self._layers[index]


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        network = self._network
        network._model, network._layers = onnx.load(path), []
        for node in network._model.graph.node:
            network._layers.append(layer := ILayer())
            layer.name, layer.type = (
                node.name,
                LayerType.NORMALIZATION if node.op_type == "LayerNormalization" else LayerType.SHUFFLE,
            )
        network.num_layers = len(network._layers)
        return True

    def get_error(self, index):
        raise IndexError(index)


class IOptimizationProfile:
    def set_shape(self, name, least, usual, most):
        self._ranges[name] = least, most


class ITimingCache:
    def serialize(self):
        return b"timings"


class IBuilderConfig:
    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._ranges = profile._ranges

    def create_timing_cache(self, content):
        self._timings = content
        return ITimingCache()

    def set_timing_cache(self, cache, ignore_mismatch):
        return self._timings in (b"", b"timings")

    def get_timing_cache(self):
        return ITimingCache()


class Builder:
    def __init__(self, logger):
        _register(logger)

    def create_network(self, flags):
        network = INetworkDefinition()
        network._is_strong = bool(flags)
        return network

    def create_builder_config(self):
        config = IBuilderConfig()
        config._flags = {BuilderFlag.TF32}
        return config

    def create_optimization_profile(self):
        profile = IOptimizationProfile()
        profile._ranges = {}
        return profile

    def build_serialized_network(self, network, config):
        seen.builds.append((network, config))
        _loggers[0].log(ILogger.Severity.WARNING, "A remark.")
        if seen.fails_to_build:
            _loggers[0].log(ILogger.Severity.ERROR, "Error Code 10: Could not find any\nimplementation for a node.")
            return None
        has_halves = any(tensor.data_type == DataType.HALF for tensor in network._model.graph.initializer)
        header = {
            "ranges": config._ranges,
            "is_spoiled": seen.spoils_fp16 and (has_halves or BuilderFlag.FP16 in config._flags),
        }
        return json.dumps(header).encode() + b"\n" + network._model.SerializeToString()


class Runtime:
    def __init__(self, logger):
        _register(logger)

    def deserialize_cuda_engine(self, content):
        header, _, model = content.partition(b"\n")
        return ICudaEngine(json.loads(header), model) if model else None


class ICudaEngine:
    num_io_tensors, device_memory_size_v2 = 0, 256

    def __init__(self, header, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._header, self._session, graph = (
            header,
            onnxruntime.InferenceSession(model, options),
            onnx.load_from_string(model).graph,
        )
        self._tensors = {entry.name: entry.type.tensor_type for entry in [*graph.input, *graph.output]}
        self._inputs = [entry.name for entry in graph.input]
        self.num_io_tensors = len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType(self._tensors[name].elem_type)

    def create_execution_context(self, strategy):
        seen.contexts += 1
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._sizes, self._addresses = engine, {}, {}

    def set_device_memory(self, memory, size):
        self._has_scratch = len(cuda._memory[memory]) >= size >= self._engine.device_memory_size_v2

    def set_input_shape(self, name, shape):
        least, most = self._engine._header["ranges"].get(name, (shape, shape))
        self._sizes |= {
            dim.dim_param: size
            for dim, size in zip(self._engine._tensors[name].shape.dim, shape, strict=True)
            if dim.dim_param
        }
        if name == "prompts" and "image" in self._engine._inputs:  # a real engine works such sizes out
            _, side, *_ = (dim.dim_value for dim in self._engine._tensors["image"].shape.dim)
            self._sizes["sequence"] = 1 + (side // 8) ** 2 + shape[2]
        if name == "row_classes":
            self._sizes["answer"] = 2 + shape[1] + 9 * 32
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def get_tensor_shape(self, name):
        return [
            self._sizes[dim.dim_param] if dim.dim_param else dim.dim_value
            for dim in self._engine._tensors[name].shape.dim
        ]

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        engine = self._engine
        assert self._has_scratch
        places = {name: (self._addresses[name], self.get_tensor_shape(name)) for name in engine._tensors}

        def view(name):
            address, shape = places[name]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(engine._tensors[name].elem_type)
            return np.frombuffer(cuda._memory[address], dtype, int(np.prod(shape))).reshape(shape)

        def execute():
            seen.batches.append(self._sizes.get("batch"))
            outputs = [name for name in places if name not in engine._inputs]
            for name, value in zip(
                outputs, engine._session.run(outputs, {name: view(name) for name in engine._inputs}), strict=True
            ):
                view(name)[...] = np.nan if engine._header["is_spoiled"] else value

        cuda._queues[stream].append(execute)
        return True


_OK, _FAILED = enum.IntEnum("Status", {"cudaSuccess": 0, "cudaErrorStreamCaptureInvalidated": 901})


class cuda:
    cudaStreamNonBlocking = 1
    cudaMemcpyKind = enum.IntEnum("cudaMemcpyKind", ["cudaMemcpyDefault"])
    cudaStreamCaptureMode = enum.IntEnum("cudaStreamCaptureMode", ["cudaStreamCaptureModeThreadLocal"])
    _memory, _queues = {}, {}

    def cudaMalloc(size):
        seen.allocations += 1
        block = ctypes.create_string_buffer(size)
        cuda._memory[ctypes.addressof(block)] = block
        return _OK, ctypes.addressof(block)

    def cudaFree(address):
        del cuda._memory[address]
        return (_OK,)

    cudaMallocHost, cudaFreeHost = cudaMalloc, cudaFree

    def cudaStreamCreateWithFlags(flags):
        cuda._queues[handle := len(cuda._queues) + 1] = []
        return _OK, handle

    def cudaMemcpyAsync(target, source, size, kind, stream):
        """One end may be PyTorch's memory."""
        own = [address for address in (target, source) if address in cuda._memory]

        def copy():
            seen.copies.append(size)
            assert own and all(size <= len(cuda._memory[address]) for address in own)
            ctypes.memmove(target, source, size)

        cuda._queues[stream].append(copy)
        return (_OK,)

    def cudaStreamSynchronize(stream):
        while cuda._queues[stream]:
            cuda._queues[stream].pop(0)()
        return (_OK,)

    def cudaStreamBeginCapture(stream, mode):
        assert not cuda._queues[stream]
        return (_OK,)

    def cudaStreamEndCapture(stream):
        graph, cuda._queues[stream] = cuda._queues[stream], []
        return _FAILED if seen.fails_to_capture else _OK, graph

    def cudaGraphInstantiate(graph, flags):
        return _OK, graph

    def cudaGraphLaunch(graph, stream):
        seen.launches += 1
        cuda._queues[stream] += graph
        return (_OK,)

    cudaGraphDestroy = cudaGraphExecDestroy = cudaStreamDestroy = cudaGetLastError = lambda *handle: (_OK,)
