"""A tower as ONNX: its forward pass, which mirrors tower.py, and that read backwards for the prompts' gradients.

B: batch, T: tokens with slots, W: width, R: rows read out, P: losses.
"""

import math

import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.graph import Dims, Graph, Kind, Value
from edge_fsdil.model.inputs import HIDDEN, PROMPT_LENGTH
from edge_fsdil.model.readout import CLASSIFYING, HALF, WHOLE, tap_depths, tower_of

_QUICK_GELU_SLOPE = 1.702
_TANH_GELU_SLOPE, _TANH_GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
_LEAST_GELU = -0.171  # no form of it goes lower


class ForwardGraph:
    """Writes the graph of that name on construction, with attention as plain matrix products and a softmax.

    `tapped` has the patches of each tap, if it classifies. `kept` lists the activations that the gradients may need.
    """

    def __init__(self, graph: Graph, backbone: Backbone, name: str, weights: Arrays) -> None:
        self.graph, self.backbone, self.weights = graph, backbone, weights
        self.shape, self.is_image = backbone.shape_of(tower_of(name)), tower_of(name) == "image"
        self.batch: int | str = "batch" if self.is_image else 1
        self.slots: int | str = "slots" if self.is_image else PROMPT_LENGTH
        self.embedding_dims: Dims = ("batch" if self.is_image else "texts", backbone.architecture.embedding_width)
        # The image rows that are read out: the class token, or every patch.
        self.span = (1, backbone.image_tokens) if backbone.architecture.image.pooling == "mean" else (0, 1)
        # Where the slots start. An image's count of tokens is fixed; a text's count of slots is.
        self.first_slot = backbone.image_tokens if self.is_image else -PROMPT_LENGTH
        self.tapped: list[Value] = []
        self.kept: dict[str, tuple[Value, Dims]] = {}
        self._rounded: dict[Value, tuple[Value, Value]] = {}
        self._taps = tap_depths(self.shape.layers) if name in CLASSIFYING else ()
        depth = self._taps[0] if name == HALF else self.shape.layers
        x = self._layers(depth, has_slots=name not in (HALF, WHOLE))
        self.embedding = self._embedding(x) if depth == self.shape.layers else None

    def _layers(self, depth: int, has_slots: bool) -> Value:
        graph, shape, first, bias = self.graph, self.shape, None, None
        if has_slots:
            prompts = graph.input("prompts", "full", (self.batch, shape.layers, self.slots, shape.width))
            gates = graph.input("gates", "full", (self.batch, shape.layers, self.slots))
            self._keep("gates", gates, self.batch, shape.layers, self.slots)
            first = self._keep("first_prompts", prompts[:, 0], self.batch, self.slots, shape.width)
        x = self._embed_text(first) if first and not self.is_image else self._embed_image(first)
        for layer in range(depth):
            if has_slots and layer > 0:
                gate = gates[:, layer][:, :, None]
                slots = x[:, self.first_slot :] * (1 - gate) + prompts[:, layer] * gate
                x = graph.concatenate([x[:, : self.first_slot], slots], axis=1)
            if has_slots:
                bias = self._bias(graph.amax(gates[:, : layer + 1], axis=1)).to("half")
            x = self._block(x, layer, bias)
            if layer + 1 in self._taps:
                self.tapped.append(self._norm(x[:, 1 : self.first_slot], "final_norm"))
        return x

    def _embedding(self, x: Value) -> Value:
        rows, width = self._read(x) if self.shape.layers in self._taps else x, self.shape.width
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
        mean, std = (graph.asarray(np.tile(255 * np.array(part), patch**2)) for part in (shape.mean, shape.std))
        patches = pixels.reshape(0, side, patch, side, patch * 3).permute(0, 1, 3, 2, 4).reshape(0, side**2, -1)
        x = self._linear(((patches - mean) / std).to("half"), "patch").to("full")
        offsets = self.weights["positions"].copy()
        offsets[0] += self.weights["class_token"]
        x = x.op("Pad", [0, 1, 0, 0, 0, 0]) + graph.weight("class_token_and_positions", offsets, "full")
        x = graph.concatenate([x, first_prompts], axis=1) if first_prompts else x
        return self._norm(x, "pre_norm") if "pre_norm.weight" in self.weights else x

    def _embed_text(self, first_prompts: Value) -> Value:
        graph = self.graph
        tokens, positions = (graph.input(name, "int32", ("tokens",)) for name in ("tokens", "positions"))
        self._attention = graph.input("attention", "full", ("sequence", "sequence"))
        self._readout = graph.input("readout", "full", ("texts", "sequence"))
        self._keep("readout", self._readout, "texts", "sequence")
        table = graph.weight("position_table", self.weights["positions"], "full")
        x = self._weight("vocabulary", "half").op("Gather", tokens).to("full") + table.op("Gather", positions)
        return graph.concatenate([x[None], first_prompts + table[1 : 1 + PROMPT_LENGTH]], axis=1)

    def _bias(self, visible: Value) -> Value:
        hidden = (1 - visible) * HIDDEN
        if self.is_image:
            return hidden.op("Pad", [0, self.first_slot, 0, 0]).op("Unsqueeze", [1, 2])  # [B, 1, 1, T]
        slot_columns = self._attention[:, self.first_slot :] + hidden
        return self.graph.concatenate([self._attention[:, : self.first_slot], slot_columns], axis=1)  # [T, T]

    def _block(self, x: Value, layer: int, bias: Value | None) -> Value:
        width = self.shape.width
        rows: int | str = "sequence"
        normed = self._norm(self._keep(f"{layer}.input", x, self.batch, rows, width), f"{layer}.norm1")
        queried = normed = normed.to("half")
        if layer + 1 == self.shape.layers and layer + 1 not in self._taps:  # only the rows that are read out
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

        scores = split(queried, "query", rows) @ split(normed, "key", "sequence").permute(0, 1, 3, 2)
        attention = (scores + bias if bias else scores).op("Softmax", axis=-1)
        self._keep(f"{layer}.attention", attention, self.batch, heads, rows, "sequence")
        return (attention @ split(normed, "value", "sequence")).permute(0, 2, 1, 3).reshape(0, 0, self.shape.width)

    def _activate(self, x: Value) -> Value:
        if self.shape.activation == "quick_gelu":
            return x * (x * _QUICK_GELU_SLOPE).op("Sigmoid")
        if self.shape.activation == "gelu":
            return x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5
        if self.shape.activation == "gelu_tanh":
            full = x.to("full")  # the cube overflows in FP16
            return (full * (_gelu_tanh(full) + 1) * 0.5).to("half")
        half = self.weights["0.fc2.weight"].shape[1]
        gate = x[..., :half]
        return gate * gate.op("Sigmoid") * x[..., half:]

    def _read(self, x: Value) -> Value:
        return x[:, self.span[0] : self.span[1]] if self.is_image else self._readout.to(x.kind) @ x

    def _linear(self, x: Value, name: str) -> Value:
        if f"{name}.scale" in self.weights:
            return self._linear_in_8_bits(x, name)
        product = x @ self.graph.weight(f"{name}.weight", self.weights[f"{name}.weight"].T, x.kind)
        return product + self._weight(f"{name}.bias", x.kind) if f"{name}.bias" in self.weights else product

    def _linear_in_8_bits(self, x: Value, name: str) -> Value:
        """Weights have a scale for each output, and activations one for each token, so no picture changes another's."""
        graph, levels = self.graph, self.weights[f"{name}.weight"].T
        scale, bias = self.weights[f"{name}.scale"], self.weights[f"{name}.bias"]
        stored = self._weight(f"{name}.scale", "full"), graph.weight(f"{name}.zero", 0 * scale, "int8")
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

    def _norm(self, x: Value, name: str) -> Value:
        gain, shift = self._weight(f"{name}.weight", "full"), self._weight(f"{name}.bias", "full")
        return x.op("LayerNormalization", gain, shift, axis=-1, epsilon=self.shape.norm_eps)

    def _weight(self, name: str, kind: Kind) -> Value:
        return self.graph.weight(name, self.weights[name], kind)

    def _keep(self, name: str, value: Value, *dims: int | str) -> Value:
        self.kept[name] = value, dims
        return value


class GradientGraph:
    """Writes the graph on construction, and makes each activation that it uses an output of the forward graph.

    The weights are frozen, so this is one more feed-forward graph. Every gradient has a leading axis P, the
    cotangents of the losses, which share the activations and the weights in one pass.
    """

    def __init__(self, graph: Graph, forward: ForwardGraph) -> None:
        self.graph, self.forward, self.shape, self.weights = graph, forward, forward.shape, forward.weights
        self._kept_inputs: dict[str, Value] = {}
        d = self._embedding(graph.input("cotangents", "full", ("losses", *forward.embedding_dims)))
        dims = "losses", forward.batch, self.shape.layers, forward.slots, self.shape.width
        graph.output("gradients", self._layers(d), dims)

    def _embedding(self, d: Value) -> Value:
        """From the unit embeddings back to the last block's rows [P, B, R, W]."""
        unnormalized = self._kept("unnormalized")
        length = (unnormalized * unnormalized).sum().op("Sqrt")
        unit = unnormalized / length
        d = (d - unit * (d * unit).sum()) / length
        if "projection.weight" in self.weights:
            d = self._linear(d, "projection")
        d = self._norm(d, "last_rows", "final_norm")
        if not self.forward.is_image:
            return d[:, None]
        rows = self.forward.span[1] - self.forward.span[0]
        return d[:, :, None] * self.graph.asarray(np.full((rows, 1), 1 / rows))

    def _layers(self, d: Value) -> Value:
        first_slot, gradients = self.forward.first_slot, []
        for layer in reversed(range(self.shape.layers)):
            d = self._block(d, layer)  # [P, B, T, W]
            d_slots = d[:, :, first_slot:]
            if layer > 0:
                gate = self._kept("gates")[:, layer][:, :, None]
                d = self.graph.concatenate([d[:, :, :first_slot], d_slots * (1 - gate)], axis=2)
                d_slots = d_slots * gate
            elif "pre_norm.weight" in self.weights:
                d_slots = self._norm(d_slots, "first_prompts", "pre_norm")
            gradients.append(d_slots[:, :, None])
        return self.graph.concatenate(gradients[::-1], axis=2)

    def _block(self, d: Value, layer: int) -> Value:
        heads, width = self.shape.heads, self.shape.width

        def merged(d_heads: Value, name: str) -> Value:
            return self._linear(d_heads.permute(0, 1, 3, 2, 4).reshape(0, 0, 0, width), f"{layer}.{name}")

        d_inner = self._activate(self._linear(d.to("half"), f"{layer}.fc2"), self._kept(f"{layer}.inner"))
        d = d + self._norm(self._linear(d_inner, f"{layer}.fc1").to("full"), f"{layer}.middle", f"{layer}.norm2")

        query, key, value = (self._kept(f"{layer}.{name}")[None] for name in ("query", "key", "value"))
        attention = self._kept(f"{layer}.attention")[None]
        d_attended = self._linear(d.to("half"), f"{layer}.out").reshape(0, 0, 0, heads, width // heads)
        d_attended = d_attended.permute(0, 1, 3, 2, 4)  # [P, B, heads, R, head width]
        d_attention = d_attended @ _transposed(value)
        d_scores = attention * (d_attention - (d_attention * attention).sum())
        d_queried = merged(d_scores @ key, "query")
        d_normed = merged(_transposed(d_scores) @ query, "key") + merged(_transposed(attention) @ d_attended, "value")
        if layer == self.shape.layers - 1:
            d, d_queried = self._unread(d), self._unread(d_queried)
        return d + self._norm((d_normed + d_queried).to("full"), f"{layer}.input", f"{layer}.norm1")

    def _unread(self, d_rows: Value) -> Value:
        """[P, B, R, W] → [P, B, T, W], with zeros in the rows that were not read out."""
        forward = self.forward
        if not forward.is_image:
            return self._kept("readout").T.to(d_rows.kind) @ d_rows
        tokens = d_rows.op("Pad", [0, 0, forward.span[0], 0, 0, 0, forward.first_slot - forward.span[1], 0])
        zero_slots = d_rows[:, :, :1] * (self._kept("gates")[:, 0][:, :, None] * 0).to(d_rows.kind)
        return self.graph.concatenate([tokens, zero_slots], axis=2)

    def _activate(self, d: Value, x: Value) -> Value:
        activation = self.shape.activation
        if activation == "quick_gelu":
            return d * _silu_slope(x * _QUICK_GELU_SLOPE)
        if activation == "swiglu":
            half = self.weights["0.fc2.weight"].shape[1]
            gate, carried = x[..., :half], x[..., half:]
            return self.graph.concatenate([d * (carried * _silu_slope(gate)), d * (gate * gate.op("Sigmoid"))], axis=-1)
        x = x.to("full")  # the powers overflow in FP16
        if activation == "gelu":
            slope = ((x / math.sqrt(2)).op("Erf") + 1) * 0.5 + x * (x * x * -0.5).op("Exp") / math.sqrt(2 * math.pi)
        else:
            tanh = _gelu_tanh(x)
            slope = (tanh + 1 + x * (1 - tanh * tanh) * (x * x * (3 * _TANH_GELU_CUBE) + 1) * _TANH_GELU_SLOPE) * 0.5
        return d * slope.to("half")

    def _linear(self, d: Value, name: str) -> Value:
        shared = self.graph.weight(f"{name}.weight", self.weights[f"{name}.weight"].T, d.kind)
        return d @ shared.T

    def _norm(self, d: Value, input_name: str, name: str) -> Value:
        x = self._kept(input_name)
        centred = x - x.mean()
        deviation = ((centred * centred).mean() + self.shape.norm_eps).op("Sqrt")
        standard = centred / deviation
        d = d * self.graph.weight(f"{name}.weight", self.weights[f"{name}.weight"], "full")
        return (d - d.mean() - standard * (d * standard).mean()) / deviation

    def _kept(self, name: str) -> Value:
        if name not in self._kept_inputs:
            value, dims = self.forward.kept[name]
            self.forward.graph.output(f"kept.{name}", value, dims)
            self._kept_inputs[name] = self.graph.input(f"kept.{name}", value.kind, dims)
        return self._kept_inputs[name]


def _transposed(per_head: Value) -> Value:
    return per_head.permute(0, 1, 2, 4, 3)


def _gelu_tanh(x: Value) -> Value:
    return ((x + x * x * x * _TANH_GELU_CUBE) * _TANH_GELU_SLOPE).op("Tanh")


def _silu_slope(x: Value) -> Value:
    sigmoid = x.op("Sigmoid")
    return sigmoid * (x * (1 - sigmoid) + 1)
