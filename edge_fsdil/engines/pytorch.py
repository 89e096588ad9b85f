"""PyTorch: autograd behind the two learning calls, and CUDA graphs on a GPU."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.model.tower import Inputs, Tower, Weights, make_tower

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_KEPT_GRAPHS = 4  # each holds its own activations
_WARMUP_RUNS = 2

log = logging.getLogger(__name__)


def open_torch_engine(recipe: Recipe, weights: Weights, tower: str) -> "TorchEngine":
    choice = recipe.choice
    if choice.device == "cuda" and not torch.cuda.is_available():
        raise EdgeFsdilError(f"PyTorch {torch.__version__} cannot use this GPU.", "Run `edge-fsdil doctor`.")
    torch.set_num_threads(recipe.config.thread_count)
    frozen = make_tower(recipe.backbone, weights, tower, choice.device, _DTYPES[choice.precision])
    return (GraphedEngine if choice.device == "cuda" else TorchEngine)(frozen, recipe.has_gradients)


class TorchEngine:
    def __init__(self, tower: Tower, has_gradients: bool = False) -> None:
        self.tower, self.has_gradients = tower, has_gradients
        self._latest: tuple[Tensor, Tensor] | None = None

    def embed(self, inputs: Arrays) -> Array:
        self._latest = None  # frees the last pass's activations before this one's are made
        tensors = self._on_device(inputs)
        embeddings = self._forward(tensors)
        self._latest = embeddings, tensors["prompts"]
        return embeddings.detach().cpu().numpy()

    def prompt_gradients(self, cotangents: Array) -> Array:
        assert self._latest is not None
        rows = torch.tensor(cotangents, device=self.tower.device)
        return torch.stack([_backward(*self._latest, row) for row in rows]).cpu().numpy()

    def _on_device(self, inputs: Arrays) -> Inputs:
        tensors = {name: torch.tensor(array, device=self.tower.device) for name, array in inputs.items()}
        tensors["prompts"].requires_grad_(self.has_gradients)
        return tensors

    def _forward(self, tensors: Inputs) -> Tensor:
        with torch.set_grad_enabled(self.has_gradients):
            return self.tower(tensors)


def _backward(embeddings: Tensor, prompts: Tensor, cotangent: Tensor) -> Tensor:
    return torch.autograd.grad(embeddings, prompts, cotangent, retain_graph=True)[0]


class GraphedEngine(TorchEngine):
    """A ViT at these batch sizes waits on kernel launches, so each shape's passes are recorded once and replayed."""

    def __init__(self, tower: Tower, has_gradients: bool) -> None:
        super().__init__(tower, has_gradients)
        self._recordings: dict[Any, _Recording] | None = {}
        self._playing: _Recording | None = None

    def embed(self, inputs: Arrays) -> Array:
        self._playing = self._recording(inputs)
        return self._playing.embed(inputs) if self._playing else super().embed(inputs)

    def prompt_gradients(self, cotangents: Array) -> Array:
        return self._playing.prompt_gradients(cotangents) if self._playing else super().prompt_gradients(cotangents)

    def _recording(self, inputs: Arrays) -> "_Recording | None":
        if self._recordings is None:
            return None
        shapes = tuple(sorted((name, array.shape) for name, array in inputs.items()))
        if shapes not in self._recordings and len(self._recordings) < _KEPT_GRAPHS:
            try:
                self._recordings[shapes] = _Recording(self._forward, self._on_device(inputs))
            except RuntimeError as error:
                log.warning("Going on without CUDA graphs: %s.", summarize(error))
                self._recordings = None
                return None
        return self._recordings.get(shapes)


class _Recording:
    def __init__(self, forward: Callable[[Inputs], Tensor], inputs: Inputs) -> None:
        self._inputs, prompts = inputs, inputs["prompts"]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_RUNS):
                embeddings = forward(inputs)
                if prompts.requires_grad:
                    _backward(embeddings, prompts, torch.ones_like(embeddings))
            del embeddings
        torch.cuda.synchronize()
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._forward, stream=stream):
            self._embeddings = forward(inputs)
        if prompts.requires_grad:
            self._cotangent = torch.zeros_like(self._embeddings)
            with torch.cuda.graph(self._backward, pool=self._forward.pool(), stream=stream):
                self._gradient = _backward(self._embeddings, prompts, self._cotangent)

    def embed(self, inputs: Arrays) -> Array:
        for name, array in inputs.items():
            self._inputs[name].data.copy_(torch.tensor(array))
        self._forward.replay()
        return self._embeddings.detach().cpu().numpy()

    def prompt_gradients(self, cotangents: Array) -> Array:
        gradients = []
        for row in torch.tensor(cotangents, device=self._cotangent.device):
            self._cotangent.copy_(row)
            self._backward.replay()
            gradients.append(self._gradient.clone())
        return torch.stack(gradients).cpu().numpy()
