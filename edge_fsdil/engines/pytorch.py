"""PyTorch: the tower itself, with autograd behind the two learning calls, and CUDA graphs on a GPU."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines.gradients import GradientPass, pulled_back
from edge_fsdil.engines.interface import Reader, Recipe, outputs_of
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.readout import PROMPTED, blocks_of, read_out, tap_depths, tower_of
from edge_fsdil.model.tower import DTYPES, Inputs, Tower, make_tower

_KEPT_READINGS, _KEPT_LEARNINGS = 32, 4  # CUDA graphs; one for learning holds all of its activations
_WARMUP_RUNS = 2

Forward = Callable[[Inputs], Inputs]

log = logging.getLogger(__name__)
_towers: WeakValueDictionary[Hashable, Tower] = WeakValueDictionary()  # a tower's graphs share its weights


def open_graph(recipe: Recipe, folder: Path, graph: str) -> Reader | GradientPass:
    backbone, choice, name = recipe.backbone, recipe.choice, tower_of(graph)
    if choice.device == "cuda" and not torch.cuda.is_available():
        raise EdgeFsdilError(f"PyTorch {torch.__version__} cannot use this GPU.", "Run `edge-fsdil doctor`.")
    torch.set_num_threads(recipe.config.thread_count if choice.device == "cpu" else 1)  # more would only spin
    if (tower := _towers.get(key := (backbone, choice, name))) is None:
        tower = make_tower(backbone, load_weights(backbone), name, choice.device, DTYPES[choice.precision])
    tower = _towers.setdefault(key, tower)
    return TorchGradientPass(tower) if recipe.has_gradients else TorchReader(tower, backbone, graph)


class _Operations:
    """PyTorch's own, under NumPy's names."""

    def __init__(self, device: str) -> None:
        self._device, self._constants = device, dict[int, tuple[Array, Tensor]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def asarray(self, array: Array) -> Tensor:
        """Once for each array, since a CUDA graph cannot record that copy."""
        if id(array) not in self._constants:
            self._constants[id(array)] = array, torch.tensor(array, device=self._device)
        return self._constants[id(array)][1]

    def sort(self, x: Tensor) -> Tensor:
        return x.sort().values


class TorchReader(Reader):
    def __init__(self, tower: Tower, backbone: Backbone, graph: str) -> None:
        super().__init__()
        self._tower, self._backbone, self._graph, self._xp = tower, backbone, graph, _Operations(tower.device)
        self._runs, self._inputs = _Runs(tower.device, _KEPT_READINGS, makes_room=True), Inputs()

    @torch.no_grad()
    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        self._inputs |= {name: torch.from_numpy(np.require(each, None, ["C", "W"])) for name, each in changed.items()}
        done = self._runs.run(self._forward, None, self._inputs)
        return [done.outputs[name].to("cpu", copy=True).numpy() for name in outputs]

    def _forward(self, inputs: Inputs) -> Inputs:
        tower, has_slots = self._tower, self._graph == PROMPTED
        if self._graph == "text":
            return {"embedding": tower(inputs)}
        if not has_slots:
            none = inputs["bias"].new_empty(len(inputs["image"]), tower.shape.layers, 0, tower.shape.width)
            inputs = inputs | {"prompts": none, "gates": none[..., 0]}
        blocks = blocks_of(self._backbone.architecture, self._graph)
        tapped, embedding = tower.tapped(inputs, blocks[-1].depth, tap_depths(tower.shape.layers), has_slots)
        return outputs_of(self._xp, blocks, inputs, read_out(self._xp, self._backbone, blocks, tapped, embedding))


class TorchGradientPass(GradientPass):
    def __init__(self, tower: Tower) -> None:
        super().__init__(tower.shape.layers, tower.device)
        self._tower, self._runs = tower, _Runs(tower.device, _KEPT_LEARNINGS)
        self._latest: _Run | None = None

    @torch.enable_grad()
    def _forward(self, inputs: Inputs) -> Tensor:
        self._latest = None  # frees the last pass's activations before this one's are made
        hides_slots = self._depth == 0
        inputs["prompts"].requires_grad_()
        self._latest = self._runs.run(lambda own: {"embedding": self._tower(own, hides_slots)}, hides_slots, inputs)
        return self._latest.outputs["embedding"].detach().clone()

    def _backward(self, cotangents: Tensor) -> Tensor:
        assert self._latest is not None
        return torch.stack([self._latest.gradient(row) for row in cotangents])


class _Run:
    """One run through a tower, on inputs that are on its device."""

    def __init__(self, forward: Forward, inputs: Inputs) -> None:
        self.inputs, self.outputs = inputs, forward(inputs)

    def gradient(self, cotangent: Tensor) -> Tensor:
        return pulled_back([self.outputs["embedding"]], [cotangent], [self.inputs["prompts"]])[0]


class _RecordedRun(_Run):
    """The same as CUDA graphs. `inputs` become their buffers, and each replay overwrites `outputs`."""

    def __init__(self, forward: Forward, inputs: Inputs) -> None:
        has_gradients, stream = any(tensor.requires_grad for tensor in inputs.values()), torch.cuda.Stream()
        self._sources: Inputs = {}
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_RUNS):
                trial = _Run(forward, inputs)
                if has_gradients:
                    trial.gradient(torch.ones_like(trial.outputs["embedding"]))
                del trial
        torch.cuda.synchronize()
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        capture = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")  # others may use the GPU
        with capture(self._forward):
            super().__init__(forward, inputs)
        if has_gradients:
            self._cotangent = torch.zeros_like(self.outputs["embedding"])
            with capture(self._backward, pool=self._forward.pool()):
                self._gradient = super().gradient(self._cotangent)

    def replay(self, inputs: Inputs) -> None:
        for name, tensor in inputs.items():
            if tensor is not self._sources.get(name):
                self.inputs[name].data.copy_(tensor.detach())
        self._sources = dict(inputs)
        self._forward.replay()

    def gradient(self, cotangent: Tensor) -> Tensor:
        self._cotangent.copy_(cotangent)
        self._backward.replay()
        return self._gradient.clone()


class _Runs:
    """On a GPU, a ViT at these batch sizes waits on kernel launches, so its shapes are recorded."""

    def __init__(self, device: str, most_recorded: int, makes_room: bool = False) -> None:
        """With `makes_room`, a new shape takes the place of the oldest. Without, it is not recorded."""
        self._device, self._room, self._makes_room = device, most_recorded if device == "cuda" else 0, makes_room
        self._recorded: dict[Hashable, _RecordedRun] = {}

    def run(self, forward: Forward, variant: Hashable, inputs: Inputs) -> _Run:
        """`variant` tells apart the functions that are given as `forward`."""
        key = variant, tuple((name, tensor.shape) for name, tensor in inputs.items())
        if key not in self._recorded and self._makes_room and len(self._recorded) == self._room > 0:
            del self._recorded[next(iter(self._recorded))]
        if key not in self._recorded and len(self._recorded) < self._room:
            try:
                self._recorded[key] = _RecordedRun(forward, self._on_device(inputs, copy=True))
            except RuntimeError as error:
                log.warning("Going on without CUDA graphs: %s.", summarize(error))
                self._recorded, self._room = {}, 0
        if key not in self._recorded:
            return _Run(forward, self._on_device(inputs, copy=False))
        self._recorded[key].replay(inputs)
        return self._recorded[key]

    def _on_device(self, inputs: Inputs, copy: bool) -> Inputs:
        return {
            name: tensor.detach().to(self._device, copy=copy).requires_grad_(tensor.requires_grad)
            for name, tensor in inputs.items()
        }
