"""A frozen tower as learning sees it: two calls, on tensors that stay on the learning device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.onnx_runtime import open_session
from edge_fsdil.engines.tensorrt_runtime import Plans, Shapes
from edge_fsdil.model.tower import Inputs

_COTANGENT_LENGTH = 32


class Learner(ABC):
    """Not safe across threads."""

    def __init__(self, layers: int, device: str) -> None:
        self.device, self._layers = torch.device(device), layers
        self._depth = 0

    def tensors(self, arrays: Arrays) -> Inputs:
        return {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}

    def embed(self, inputs: Inputs, tokens: Tensor) -> Tensor:
        """Unit embeddings of pictures or packed texts, with tokens [batch, depth, slots, width] in the first layers."""
        self._depth = tokens.shape[1]
        prompts = F.pad(tokens.detach(), (0, 0, 0, 0, 0, self._layers - self._depth))
        gates = prompts.new_zeros(prompts.shape[:-1])
        gates[:, : self._depth].fill_(1)
        inputs = inputs | {"prompts": prompts, "gates": gates}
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


def tensor_device(choice: Choice) -> str:
    """The engine's own device, unless PyTorch cannot compute there; the engine then copies to and from the host."""
    try:
        torch.ones(1, device=choice.device).sum().item()
    except (RuntimeError, AssertionError):  # the second from a build without CUDA
        return "cpu"
    return choice.device


_NUMPY_TYPES = {torch.float32: np.float32, torch.int32: np.int32, torch.uint8: np.uint8}


class _GraphLearner(Learner):
    """Built graphs read and write PyTorch's memory directly, and keep their activations."""

    def __init__(self, recipe: Recipe, tower: str) -> None:
        super().__init__(recipe.layers(tower), tensor_device(recipe.choice))
        self._width = recipe.backbone.architecture.embedding_width

    def _forward(self, inputs: Inputs) -> Tensor:
        self._prompt_shape = inputs["prompts"].shape
        embeddings = self._result(len(inputs["image" if "image" in inputs else "readout"]), self._width)
        self._run_forward(inputs, embeddings)
        return embeddings

    def _backward(self, cotangents: Tensor) -> Tensor:
        gradients = self._result(len(cotangents), *self._prompt_shape)
        self._run_backward(cotangents, gradients)
        return gradients

    def _result(self, *shape: int) -> Tensor:
        """Room for it, once PyTorch has finished the inputs: the engine runs on a stream of its own."""
        result = torch.empty(shape, device=self.device)
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return result

    @abstractmethod
    def _run_forward(self, inputs: Inputs, embeddings: Tensor) -> None:
        """Returns when `embeddings` is filled."""

    @abstractmethod
    def _run_backward(self, cotangents: Tensor, gradients: Tensor) -> None:
        """Returns when `gradients` is filled."""


class OnnxRuntimeLearner(_GraphLearner):
    def __init__(self, recipe: Recipe, folder: Path, tower: str) -> None:
        super().__init__(recipe, tower)
        self._engine_device = recipe.choice.device
        self._forward_session = open_session(recipe, folder / f"{tower}.onnx")
        self._backward_session = open_session(recipe, folder / f"{tower}_gradients.onnx")
        self._kept_names = [entry.name for entry in self._backward_session.get_inputs() if entry.name != "cotangents"]

    def _run_forward(self, inputs: Inputs, embeddings: Tensor) -> None:
        self._kept: dict[str, Any] = {}  # frees the last pass's activations before this one's are made
        self._binding = binding = self._forward_session.io_binding()  # owns the activations' memory
        for name, tensor in inputs.items():
            binding.bind_input(name, *_place(tensor))
        binding.bind_output("embedding", *_place(embeddings))
        for name in self._kept_names:
            binding.bind_output(name, self._engine_device)
        self._forward_session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        self._inputs = inputs  # an output that only repeats an input may share its memory
        self._kept = dict(zip(self._kept_names, binding.get_outputs()[1:], strict=True))

    def _run_backward(self, cotangents: Tensor, gradients: Tensor) -> None:
        binding = self._backward_session.io_binding()
        binding.bind_input("cotangents", *_place(cotangents))
        for name, activation in self._kept.items():
            binding.bind_ortvalue_input(name, activation)
        binding.bind_output("gradients", *_place(gradients))
        self._backward_session.run_with_iobinding(binding)
        binding.synchronize_outputs()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    device = tensor.device
    return device.type, device.index or 0, _NUMPY_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr()


class TensorRtLearner(_GraphLearner):
    def __init__(self, recipe: Recipe, folder: Path, tower: str) -> None:
        super().__init__(recipe, tower)
        self._plans = Plans([folder / f"{tower}.engine", folder / f"{tower}_gradients.engine"])

    def _run_forward(self, inputs: Inputs, embeddings: Tensor) -> None:
        self._kept = self._run(0, inputs, {}, "embedding", embeddings)

    def _run_backward(self, cotangents: Tensor, gradients: Tensor) -> None:
        self._run(1, {"cotangents": cotangents}, self._kept, "gradients", gradients)

    def _run(self, plan: int, inputs: Inputs, kept: Shapes, name: str, result: Tensor) -> Shapes:
        stream, shapes = self._plans.stream, {key: tuple(tensor.shape) for key, tensor in inputs.items()}
        ready = self._plans.bound(plan, kept | shapes)
        for key, tensor in inputs.items():
            stream.copy(ready.buffers[key].device, tensor.data_ptr(), tensor.nbytes)
        ready.launch()
        stream.copy(result.data_ptr(), ready.buffers[name].device, result.nbytes)
        stream.wait()
        return ready.shapes
