"""A tower's forward pass as ONNX. It mirrors tower.py, with attention as plain matrix products and a softmax."""

import math
from collections.abc import Sequence

import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.model.backbone import Backbone, ImageTowerShape, TowerShape
from edge_fsdil.model.graph import Dims, Graph, Kind, Value
from edge_fsdil.model.inputs import HIDDEN, PROMPT_LENGTH

QUICK_GELU_SLOPE = 1.702
TANH_GELU_SLOPE, TANH_GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


class ForwardGraph:
    """Writes the first `depth` layers on construction. `kept` lists the activations that the gradient graph may want.

    `tapped` has an image's patches after the numbers of layers in `taps`, and `embedding` needs every layer.
    """

    def __init__(
        self,
        graph: Graph,
        backbone: Backbone,
        shape: TowerShape,
        weights: Arrays,
        depth: int,
        taps: Sequence[int] = (),
        has_slots: bool = True,
    ) -> None:
        self.graph, self.backbone, self.shape, self.weights, self.taps = graph, backbone, shape, weights, taps
        self.is_image = isinstance(shape, ImageTowerShape)
        self.kept: dict[str, tuple[Value, Dims]] = {}
        self.batch: int | str = "batch" if self.is_image else 1
        self.slots: int | str = "slots" if self.is_image else PROMPT_LENGTH
        self.embedding_dims: Dims = ("batch" if self.is_image else "texts", backbone.architecture.embedding_width)
        # The image rows that are read out: the class token, or every patch.
        self.span = (1, backbone.image_tokens) if getattr(shape, "pooling", "") == "mean" else (0, 1)
        # Where the slots start. An image's count of tokens is fixed; a text's count of slots is.
        self.first_slot = backbone.image_tokens if self.is_image else -PROMPT_LENGTH
        self.tapped: list[Value] = []
        x = self._layers(depth, has_slots)
        self.embedding = self._embedding(self._read(x) if depth in taps else x) if depth == shape.layers else None

    def _layers(self, depth: int, has_slots: bool) -> Value:
        graph, shape, first, bias = self.graph, self.shape, None, None
        if has_slots:
            prompts = graph.input("prompts", "full", (self.batch, shape.layers, self.slots, shape.width))
            gates = graph.input("gates", "full", (self.batch, shape.layers, self.slots))
            self._keep("gates", gates, self.batch, shape.layers, self.slots)
            first = self._keep("first_prompts", at_layer(prompts, 0), self.batch, self.slots, shape.width)
        x = self._embed_text(first) if first and not self.is_image else self._embed_image(first)
        for layer in range(depth):
            if has_slots and layer > 0:
                gate, slots = at_layer(gates, layer).op("Unsqueeze", [2]), x.slice(1, self.first_slot)
                slots = slots * (1 - gate) + at_layer(prompts, layer) * gate
                x = x.slice(1, 0, self.first_slot).op("Concat", slots, axis=1)
            if has_slots:
                bias = self._bias(graph.amax(gates.slice(1, 0, layer + 1), axis=1)).to("half")
            x = self._block(x, layer, bias)
            if layer + 1 in self.taps:
                self.tapped.append(self._norm(x.slice(1, 1, self.first_slot), "final_norm"))
        return x

    def _embedding(self, rows: Value) -> Value:
        width = self.shape.width
        x = (rows.mean(1) if self.is_image else rows).reshape(-1, width)
        x = self._norm(self._keep("last_rows", x, self.embedding_dims[0], width), "final_norm")
        if "projection.weight" in self.weights:
            x = self._linear(x, "projection")
        self._keep("unnormalized", x, *self.embedding_dims)
        return x / (x * x).sum().op("Sqrt")

    def _embed_image(self, first_prompts: Value | None) -> Value:
        graph, shape, size = self.graph, self.backbone.architecture.image, self.backbone.image_size
        patch, side = shape.patch_size, size // shape.patch_size
        pixels = graph.input("image", "uint8", ("batch", size, size, 3)).to("full")
        # Rows of whole patches broadcast far quicker than rows of three channels.
        mean, std = (
            graph.constant(np.tile(255 * np.array(part), patch**2), "full") for part in (shape.mean, shape.std)
        )
        patches = pixels.reshape(0, side, patch, side, patch * 3).permute(0, 1, 3, 2, 4).reshape(0, side**2, -1)
        x = self._linear(((patches - mean) / std).to("half"), "patch").to("full")
        offsets = self.weights["positions"].copy()
        offsets[0] += self.weights["class_token"]
        x = x.op("Pad", [0, 1, 0, 0, 0, 0]) + graph.weight("class_token_and_positions", offsets, "full")
        x = x.op("Concat", first_prompts, axis=1) if first_prompts else x
        return self._norm(x, "pre_norm") if "pre_norm.weight" in self.weights else x

    def _embed_text(self, first_prompts: Value) -> Value:
        graph = self.graph
        tokens, positions = (graph.input(name, "int32", ("tokens",)) for name in ("tokens", "positions"))
        self._attention = graph.input("attention", "full", ("sequence", "sequence"))
        self._readout = self._keep(
            "readout", graph.input("readout", "full", ("texts", "sequence")), "texts", "sequence"
        )
        table = graph.weight("position_table", self.weights["positions"], "full")
        x = self._weight("vocabulary", "half").op("Gather", tokens).to("full") + table.op("Gather", positions)
        return x.op("Unsqueeze", [0]).op("Concat", first_prompts + table.slice(0, 1, 1 + PROMPT_LENGTH), axis=1)

    def _bias(self, visible: Value) -> Value:
        hidden = (1 - visible) * HIDDEN
        if self.is_image:
            return hidden.op("Pad", [0, self.first_slot, 0, 0]).op("Unsqueeze", [1, 2])  # [B, 1, 1, T]
        slot_columns = self._attention.slice(1, self.first_slot) + hidden
        return self._attention.slice(1, 0, self.first_slot).op("Concat", slot_columns, axis=1)  # [T, T]

    def _block(self, x: Value, layer: int, bias: Value | None) -> Value:
        width = self.shape.width
        rows: int | str = "sequence"
        normed = self._norm(self._keep(f"{layer}.input", x, self.batch, rows, width), f"{layer}.norm1")
        queried = normed = normed.to("half")
        if layer + 1 == self.shape.layers and layer + 1 not in self.taps:  # only the rows that are read out
            x, queried = self._read(x), self._read(normed)
            bias = self._read(bias) if bias and not self.is_image else bias
            rows = self.span[1] - self.span[0] if self.is_image else "texts"
        x = x + self._linear(self._attend(queried, normed, bias, layer, rows), f"{layer}.out").to("full")
        normed = self._norm(self._keep(f"{layer}.middle", x, self.batch, rows, width), f"{layer}.norm2")
        inner = self._linear(normed.to("half"), f"{layer}.fc1")
        self._keep(f"{layer}.inner", inner, self.batch, rows, len(self.weights[f"{layer}.fc1.weight"]))
        return x + self._linear(self._activate(inner), f"{layer}.fc2").to("full")

    def _attend(self, queried: Value, normed: Value, bias: Value | None, layer: int, rows: int | str) -> Value:
        heads, head_width = self.shape.heads, self.shape.width // self.shape.heads

        def split(x: Value, name: str, count: int | str) -> Value:
            parted = self._linear(x, f"{layer}.{name}").reshape(0, 0, heads, head_width).permute(0, 2, 1, 3)
            return self._keep(f"{layer}.{name}", parted, self.batch, heads, count, head_width)

        query, key = split(queried, "query", rows), split(normed, "key", "sequence")
        scores = query @ key.permute(0, 1, 3, 2)
        attention = (scores + bias if bias else scores).op("Softmax", axis=-1)
        self._keep(f"{layer}.attention", attention, self.batch, heads, rows, "sequence")
        return (attention @ split(normed, "value", "sequence")).permute(0, 2, 1, 3).reshape(0, 0, self.shape.width)

    def _activate(self, x: Value) -> Value:
        if self.shape.activation == "quick_gelu":
            return x * (x * QUICK_GELU_SLOPE).op("Sigmoid")
        if self.shape.activation == "gelu":
            return x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5
        if self.shape.activation == "gelu_tanh":
            full = x.to("full")  # the cube overflows in FP16
            return (full * (gelu_tanh(full) + 1) * 0.5).to("half")
        half = self.weights["0.fc2.weight"].shape[1]
        gate = x.slice(-1, 0, half)
        return gate * gate.op("Sigmoid") * x.slice(-1, half)

    def _read(self, x: Value) -> Value:
        return x.slice(1, *self.span) if self.is_image else self._readout.to(x.kind) @ x

    def _linear(self, x: Value, name: str) -> Value:
        product = x @ self.graph.weight(f"{name}.weight", self.weights[f"{name}.weight"].T, x.kind)
        return product + self._weight(f"{name}.bias", x.kind) if f"{name}.bias" in self.weights else product

    def _norm(self, x: Value, name: str) -> Value:
        gain, shift = self._weight(f"{name}.weight", "full"), self._weight(f"{name}.bias", "full")
        return x.op("LayerNormalization", gain, shift, axis=-1, epsilon=self.shape.norm_eps)

    def _weight(self, name: str, kind: Kind) -> Value:
        return self.graph.weight(name, self.weights[name], kind)

    def _keep(self, name: str, value: Value, *dims: int | str) -> Value:
        self.kept[name] = value, dims
        return value


def at_layer(per_layer: Value, layer: int) -> Value:
    return per_layer.op("Gather", per_layer.graph.constant(np.array(layer), "int64"), axis=1)


def gelu_tanh(x: Value) -> Value:
    return ((x + x * x * x * TANH_GELU_CUBE) * TANH_GELU_SLOPE).op("Tanh")
