"""A frozen tower as learning sees it: two calls, on tensors that stay on the learning device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.engines.interface import Recipe
from edge_fsdil.engines.onnx_runtime import open_session
from edge_fsdil.engines.tensorrt_runtime import Plans, Shapes
from edge_fsdil.model.tower import Inputs, slot_inputs

_COTANGENT_LENGTH = 32
_NUMPY_TYPES = {torch.float32: np.float32, torch.int32: np.int32, torch.uint8: np.uint8}
_FORWARD, _BACKWARD = 0, 1  # a tower's two built graphs


class GradientPass(ABC):
    """Not safe across threads."""

    def __init__(self, layers: int, device: str) -> None:
        self.device, self._layers = torch.device(device), layers
        self._depth = 0

    def embed(self, inputs: Inputs, tokens: Tensor) -> Tensor:
        """Unit embeddings of pictures or packed texts, with tokens [batch, depth, slots, width] in the first layers."""
        self._depth = tokens.shape[1]
        inputs = inputs | slot_inputs(tokens.detach(), self._layers)
        return self._forward({name: tensor.contiguous() for name, tensor in inputs.items()})

    def token_gradients(self, cotangents: Tensor) -> Tensor:
        """[losses, rows, embedding] → [losses, *tokens.shape], for the latest `embed`.

        The map is linear, so each loss goes through at a size where FP16 neither underflows nor overflows.
        """
        sizes = cotangents.norm(dim=-1).amax(dim=-1) / _COTANGENT_LENGTH + 1e-30
        gradients = self._backward((cotangents / sizes[:, None, None]).contiguous())
        return gradients[:, :, : self._depth] * sizes[:, None, None, None, None]

    @abstractmethod
    def _forward(self, inputs: Inputs) -> Tensor:
        """The embeddings, in memory that no later call changes."""

    @abstractmethod
    def _backward(self, cotangents: Tensor) -> Tensor:
        """[losses, *prompts.shape]"""


@torch.enable_grad()
def pulled_back(outputs: Sequence[Tensor], cotangents: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs' gradients. Given the cotangents themselves, autograd would import a whole algebra system."""
    products = [(output * cotangent.detach()).sum() for output, cotangent in zip(outputs, cotangents, strict=True)]
    return torch.autograd.grad(products, inputs, retain_graph=True)


class _BuiltGradientPass(GradientPass):
    """Its graphs read and write PyTorch's memory directly, and the first keeps its activations for the second."""

    def __init__(self, recipe: Recipe, tower: str) -> None:
        super().__init__(recipe.backbone.shape_of(tower).layers, recipe.choice.device)
        self._width = recipe.backbone.architecture.embedding_width
        try:
            torch.ones(1, device=self.device).sum().item()
        except (RuntimeError, AssertionError):  # the second from a build without CUDA
            self.device = torch.device("cpu")  # the engine then copies to and from the host

    def _forward(self, inputs: Inputs) -> Tensor:
        self._prompt_shape, rows = inputs["prompts"].shape, len(inputs["image" if "image" in inputs else "readout"])
        return self._run(_FORWARD, inputs, "embedding", self._room_for(rows, self._width))

    def _backward(self, cotangents: Tensor) -> Tensor:
        gradients = self._room_for(len(cotangents), *self._prompt_shape)
        return self._run(_BACKWARD, {"cotangents": cotangents}, "gradients", gradients)

    def _room_for(self, *shape: int) -> Tensor:
        """It returns once PyTorch has finished the inputs: the engine runs on a stream of its own."""
        result = torch.empty(shape, device=self.device)
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return result

    @abstractmethod
    def _run(self, graph: int, inputs: Inputs, output: str, result: Tensor) -> Tensor:
        """`result`, once it is filled with that output."""


class OnnxRuntimeGradientPass(_BuiltGradientPass):
    def __init__(self, recipe: Recipe, folder: Path, tower: str) -> None:
        super().__init__(recipe, tower)
        self._engine_device = recipe.choice.device
        self._sessions = [open_session(recipe, folder / f"{name}.onnx") for name in (tower, f"{tower}_gradients")]
        self._kept_names = [each.name for each in self._sessions[_FORWARD].get_outputs() if each.name != "embedding"]

    def _run(self, graph: int, inputs: Inputs, output: str, result: Tensor) -> Tensor:
        binding = self._sessions[graph].io_binding()
        for name, tensor in inputs.items():
            binding.bind_input(name, *_place(tensor))
        binding.bind_output(output, *_place(result))
        if graph == _FORWARD:
            # The binding owns the activations, so this frees the last pass's. One may share the memory of an input.
            self._forward_binding, self._inputs = binding, inputs
            for name in self._kept_names:
                binding.bind_output(name, self._engine_device)
        else:
            for name, activation in zip(self._kept_names, self._forward_binding.get_outputs()[1:], strict=True):
                binding.bind_ortvalue_input(name, activation)
        self._sessions[graph].run_with_iobinding(binding)
        binding.synchronize_outputs()
        return result


def _place(tensor: Tensor) -> tuple[Any, ...]:
    device = tensor.device
    return device.type, device.index or 0, _NUMPY_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr()


class TensorRtGradientPass(_BuiltGradientPass):
    def __init__(self, recipe: Recipe, folder: Path, tower: str) -> None:
        super().__init__(recipe, tower)
        self._plans = Plans([folder / f"{tower}.engine", folder / f"{tower}_gradients.engine"])

    def _run(self, graph: int, inputs: Inputs, output: str, result: Tensor) -> Tensor:
        stream, shapes = self._plans.stream, {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        ready = self._plans.bound(graph, shapes if graph == _FORWARD else self._kept_shapes | shapes)
        if graph == _FORWARD:
            self._kept_shapes: Shapes = ready.shapes
        for name, tensor in inputs.items():
            stream.copy(ready.buffers[name].device, tensor.data_ptr(), tensor.nbytes)
        ready.launch()
        stream.copy(result.data_ptr(), ready.buffers[output].device, result.nbytes)
        stream.wait()
        return result
