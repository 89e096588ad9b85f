"""The image tower with 8-bit matrix products, for a CPU, in standard ONNX.

Weights have a scale for each output channel, and activations one for each token, so no picture changes another's
result. A ViT's few loud channels would leave the rest only a few levels, so they are evened out in advance.
"""

from functools import cached_property
from itertools import product

import numpy as np
import torch

from edge_fsdil.core.arrays import Array
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.calibration import drawn_inputs, normalisations
from edge_fsdil.model.forward_graph import ForwardGraph
from edge_fsdil.model.graph import Value
from edge_fsdil.model.inputs import PROMPT_LENGTH
from edge_fsdil.model.tower import ImageTower, Weights

_READERS = {"norm1": ("query", "key", "value"), "norm2": ("fc1",)}
_LEAST_ROWS = 8
_LEAST_GELU = -0.171  # no form of it goes lower


class Int8Graph(ForwardGraph):
    def _linear(self, x: Value, name: str) -> Value:
        if not name[0].isdigit():  # rounding the pixels' projection does more harm than all the rest
            return super()._linear(x, name)
        graph, weight, bias = self.graph, self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"]
        if f"{name}.levels" not in self.weights:  # the next graph of this tower finds them here
            self.weights[f"{name}.scale"] = np.maximum(self._peaks(weight), 1e-12) / 127
            self.weights[f"{name}.levels"] = np.round(weight / self.weights[f"{name}.scale"]).astype(np.int8)
        levels, scale = self.weights[f"{name}.levels"], self.weights[f"{name}.scale"]
        stored = graph.weight(f"{name}.scale", scale, "full"), graph.weight(f"{name}.zero", 0 * scale, "int8")
        matrix = graph.weight(f"{name}.weight", levels, "int8").op("DequantizeLinear", *stored, axis=1, kind="full")
        is_gelu = name.endswith("fc2") and self.shape.activation != "swiglu"
        if is_gelu:  # moved up to zero, it gets all 255 levels
            x, bias = x - _LEAST_GELU, bias + _LEAST_GELU * levels.sum(axis=0) * scale
        if x not in self._rounded:  # the query, the key and the value share theirs
            peaks = graph.amax(x if is_gelu else x.op("Abs"), -1, keepdims=True).op("Max", 1e-6)
            step, zero = (1 / 255, 0) if is_gelu else (1 / 127, 128)
            grid = graph.constant(np.array(step), "full"), graph.constant(np.array(zero), "uint8")
            rounded = (x / peaks).op("QuantizeLinear", *grid, kind="uint8")
            self._rounded[x] = rounded.op("DequantizeLinear", *grid, kind="full"), peaks
        rounded, peaks = self._rounded[x]
        return (rounded @ matrix) * peaks + graph.weight(f"{name}.bias", bias, "full")

    @cached_property
    def _rounded(self) -> dict[Value, tuple[Value, Value]]:
        return {}

    def _peaks(self, weight: Array) -> Array:
        """[inputs, outputs] → for each output, what must fit into 8 bits."""
        return np.asarray(np.abs(weight).max(axis=0))


class UnsaturatedInt8Graph(Int8Graph):
    """An x86 CPU without VNNI adds each two neighbouring products in 16 bits, which hold 255 × 128 and no more."""

    def _peaks(self, weight: Array) -> Array:
        sums = np.add.reduceat(weight, np.arange(0, len(weight), 2))
        return np.maximum(super()._peaks(weight), super()._peaks(sums))


def evened_out(backbone: Backbone, weights: Weights) -> Weights:
    """The same function, with each normalised channel's mean, and half its loudness, moved into what reads it."""
    shape = backbone.architecture.image
    tokens = np.random.default_rng(0).normal(0, 0.02, (shape.layers, PROMPT_LENGTH, shape.width))
    seen = normalisations(ImageTower(shape, weights, "cpu", torch.float32), drawn_inputs(backbone, tokens))
    evened = dict(weights)
    for layer, (norm, readers) in product(range(shape.layers), _READERS.items()):
        name, rows = f"{layer}.{norm}", seen[f"{layer}.{norm}"][1].flatten(0, 1)
        mean = rows.mean(dim=0) * (len(rows) > _LEAST_ROWS)  # the last MLP sees one token a picture
        peaks = (rows - mean).abs().amax(dim=0)
        loudness = peaks.clamp(min=1e-3 * float(peaks.max())).sqrt()
        evened[f"{name}.weight"] = weights[f"{name}.weight"] / loudness
        evened[f"{name}.bias"] = (weights[f"{name}.bias"] - mean) / loudness
        for reader in (f"{layer}.{reader}" for reader in readers):
            evened[f"{reader}.weight"] = weights[f"{reader}.weight"] * loudness
            evened[f"{reader}.bias"] = weights[f"{reader}.bias"] + weights[f"{reader}.weight"] @ mean
    return evened
