"""The frozen transformer with prompt slots, in PyTorch. Every engine is checked against it.

The slots come last in the sequence. B: batch, T: tokens with slots, S: slots, W: width, R: rows read out.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.model.backbone import Activation, Backbone, ImageTowerShape, TowerShape
from edge_fsdil.model.inputs import HIDDEN

Weights = dict[str, Tensor]
Inputs = dict[str, Tensor]

_BLOCK_LINEARS = ("query", "key", "value", "out", "fc1", "fc2")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MASK_ALIGNMENT = 16  # elements

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def tower_weights(backbone: Backbone, weights: Weights, tower: str) -> Weights:
    """One tower's stored weights, with constant factors folded in and positions fitted to the image size."""
    own = {name.removeprefix(f"{tower}."): tensor for name, tensor in weights.items() if name.startswith(f"{tower}.")}
    shape = backbone.shape_of(tower)
    for layer in range(shape.layers):
        own[f"{layer}.query.scale"] = torch.full((shape.width,), (shape.width // shape.heads) ** -0.5)
        # It cancels in the softmax, but is large enough to cost 16-bit scores most of their digits.
        own[f"{layer}.key.bias"] = torch.zeros(shape.width)
    for linear in [name.removesuffix(".scale") for name in own if name.endswith(".scale")]:
        scale = own.pop(f"{linear}.scale")
        own[f"{linear}.weight"] = own[f"{linear}.weight"] * scale[:, None]
        if f"{linear}.bias" in own:
            own[f"{linear}.bias"] = own[f"{linear}.bias"] * scale
    if isinstance(shape, ImageTowerShape):
        own["positions"] = _resized_positions(own["positions"], shape, backbone.image_size // shape.patch_size)
        own["patch.weight"] = own["patch.weight"].permute(0, 2, 3, 1).flatten(1)  # a convolution as a linear layer
    return own


def _resized_positions(positions: Tensor, shape: ImageTowerShape, side: int) -> Tensor:
    stored = math.isqrt(len(positions) - 1)
    if stored == side:
        return positions
    grid = positions[1:].T.reshape(1, -1, stored, stored)
    # DINOv2 stores a grid for 518 px. Shrunk past its usual size, it aliases, which costs points of accuracy.
    antialias = shape.antialias_positions or side < shape.native_size // shape.patch_size < stored
    grid = F.interpolate(grid, (side, side), mode="bicubic", antialias=antialias)
    return torch.cat([positions[:1], grid[0].flatten(1).T])


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    if query.requires_grad and query.is_cpu:  # the fused kernel's backward pass is up to six times slower there
        scores = query.float() @ key.float().mT  # BF16 would keep too few digits of a large score
        return (scores if mask is None else scores + mask).softmax(dim=-1).to(value.dtype) @ value
    return F.scaled_dot_product_attention(query, key, value, None if mask is None else mask.to(query.dtype), scale=1.0)


def _aligned(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy whose every row starts at an aligned address. CUDA's FP16 attention kernels fault on any other."""
    columns = mask.shape[-1]
    padded = mask.new_zeros((*mask.shape[:-1], columns + -columns % MASK_ALIGNMENT), dtype=dtype)
    return padded[..., :columns].copy_(mask)


class Tower:
    """Matrix products run in `dtype`; the residual stream, normalisation and output stay in FP32.

    Its inputs are an `image` or packed texts, with `prompts` and `gates`. All texts are one sequence, so their B is 1.
    """

    def __init__(self, shape: TowerShape, weights: Weights, device: str, dtype: torch.dtype) -> None:
        self.shape, self.device, self.dtype = shape, device, dtype
        self.seen: dict[str, tuple[Tensor, Tensor]] | None = None  # filled for calibration.py
        self.weights = {name: tensor.to(device, self._dtype_of(name)) for name, tensor in weights.items()}
        if isinstance(shape, ImageTowerShape):
            self._mean, self._std = (255 * torch.tensor(part, device=device) for part in (shape.mean, shape.std))

    def _dtype_of(self, name: str) -> torch.dtype:
        layer, _, part = name.partition(".")
        if not part.startswith(_BLOCK_LINEARS):
            return torch.float32
        # CLIP's early layers pick the patches that become scratch tokens. BF16 tips that choice, and the gradients.
        is_early = 3 * int(layer) < self.shape.layers
        return torch.float32 if is_early and self.dtype == torch.bfloat16 else self.dtype

    def __call__(self, inputs: Inputs, hides_slots: bool = True) -> Tensor:
        """Unit embeddings [B·R, embedding].

        A caller who knows that the first layer writes every slot says so, and attention then needs no mask for them.
        """
        return self._embedding(self._layers(inputs, self.shape.layers, (), hides_slots)[0])

    def tapped(
        self, inputs: Inputs, depth: int, taps: Sequence[int], hides_slots: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """Each tap's patches within `depth` layers, after the final norm, and the embedding if those are all."""
        rows, at_taps = self._layers(inputs, depth, taps, hides_slots)
        tapped = [self._norm(self._patches(x), "final_norm") for x in at_taps]
        return tapped, self._embedding(rows) if depth == self.shape.layers else None

    def tokens(self, inputs: Inputs) -> Tensor:
        """[B, T, W] after the last layer and the final norm."""
        _, (last,) = self._layers(inputs, self.shape.layers, [self.shape.layers], hides_slots=True)
        return self._norm(last, "final_norm")

    def _layers(
        self, inputs: Inputs, depth: int, taps: Sequence[int], hides_slots: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The rows [B, R, W] that are read out after `depth` layers, and all [B, T, W] after each number in `taps`."""
        prompts, gates = inputs["prompts"].unbind(1), inputs["gates"]  # layers of [B, S, W]; [B, layers, S]
        x, slots = self._embed(inputs, prompts[0])
        count, at_taps = x.shape[1], []
        x = torch.cat([x, slots], dim=1)
        for layer, mask in enumerate(self._masks(inputs, count, hides_slots)[:depth]):
            if layer > 0 and slots.shape[1]:
                x[:, count:] = torch.lerp(x[:, count:].clone(), prompts[layer], gates[:, layer, :, None])
            x = self._block(x, layer, mask, inputs, is_cut=layer + 1 == depth and depth not in taps)
            if layer + 1 in taps:
                at_taps.append(x)
        return self._read(x, inputs) if depth in taps else x, at_taps

    def _embed(self, inputs: Inputs, first_prompts: Tensor) -> tuple[Tensor, Tensor]:
        """The input's tokens [B, T−S, W] and the first layer's slots [B, S, W]."""
        positions = self.weights["positions"]
        if not isinstance(self.shape, ImageTowerShape):
            x = F.embedding(inputs["tokens"], self.weights["vocabulary"]) + F.embedding(inputs["positions"], positions)
            return x[None], first_prompts + positions[1 : 1 + first_prompts.shape[1]]
        pixels, patch = (inputs["image"].float() - self._mean) / self._std, self.shape.patch_size
        patches = pixels.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3).flatten(3).flatten(1, 2)
        class_token = self.weights["class_token"].expand(len(pixels), 1, -1)
        x = torch.cat([class_token, self._linear(patches, "patch")], dim=1) + positions
        if "pre_norm.weight" in self.weights:
            return self._norm(x, "pre_norm"), self._norm(first_prompts, "pre_norm")
        return x, first_prompts

    def _masks(self, inputs: Inputs, count: int, hides_slots: bool) -> Sequence[Tensor | None]:
        """For each layer, what is added to its attention scores: [B, 1, T or 1, T]."""
        causal = inputs.get("attention")
        if not hides_slots:
            return [None if causal is None else _aligned(causal[None, None], self.dtype)] * self.shape.layers
        written = inputs["gates"].cummax(dim=1).values  # a slot draws no attention until it is first written
        hidden = F.pad((1 - written) * HIDDEN, (count, 0)).transpose(0, 1)[:, :, None, None]
        return _aligned(hidden if causal is None else hidden + causal, self.dtype).unbind()

    def _block(self, x: Tensor, layer: int, mask: Tensor | None, inputs: Inputs, is_cut: bool) -> Tensor:
        """One that is cut computes only the rows that are read out."""

        def heads(rows: Tensor, name: str) -> Tensor:
            return self._linear(rows, f"{layer}.{name}").unflatten(-1, (self.shape.heads, -1)).transpose(1, 2)

        normed = self._norm(x, f"{layer}.norm1").to(self.weights[f"{layer}.key.weight"].dtype)
        key, value = heads(normed, "key"), heads(normed, "value")
        if is_cut:
            x, normed = self._read(x, inputs), self._read(normed, inputs)
            if mask is not None and mask.shape[-2] > 1:
                mask = _aligned(self._read(mask[:, 0], inputs)[:, None], self.dtype)
        attended = _attend(heads(normed, "query"), key, value, mask)
        x = x + self._linear(attended.transpose(1, 2).flatten(2), f"{layer}.out")
        inner = self._linear(self._norm(x, f"{layer}.norm2"), f"{layer}.fc1")
        return x + self._linear(_ACTIVATIONS[self.shape.activation](inner), f"{layer}.fc2")

    def _read(self, x: Tensor, inputs: Inputs) -> Tensor:
        """[B, T, ·] → [B, R, ·]: each text's end token, an image's class token, or its patches."""
        if not isinstance(self.shape, ImageTowerShape):
            return inputs["readout"].to(x.dtype) @ x
        return x[:, :1] if self.shape.pooling == "class" else self._patches(x)

    def _patches(self, x: Tensor) -> Tensor:
        return x[:, 1 : len(self.weights["positions"])]

    def _embedding(self, rows: Tensor) -> Tensor:
        x = self._norm(rows.mean(dim=1) if isinstance(self.shape, ImageTowerShape) else rows[0], "final_norm")
        if "projection.weight" in self.weights:
            x = self._linear(x, "projection")
        return F.normalize(x, dim=-1)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        return F.linear(x.to(weight.dtype), weight, self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        normed = F.layer_norm(x, weight.shape, weight, bias, self.shape.norm_eps)
        if self.seen is not None:
            self.seen.setdefault(name, (x, normed))
        return normed


def make_tower(
    backbone: Backbone, weights: Weights, tower: str, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Tower:
    return Tower(backbone.shape_of(tower), tower_weights(backbone, weights, tower), device, dtype)


def tensors(arrays: Arrays, device: str | torch.device = "cpu") -> Inputs:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def slot_inputs(tokens: Tensor, layers: int) -> Inputs:
    """As `prompt_inputs`, for tokens [batch, depth, slots, width] on any device, to which gradients can pass."""
    prompts = F.pad(tokens, (0, 0, 0, 0, 0, layers - tokens.shape[1]))
    gates = prompts.new_zeros(prompts.shape[:-1])
    gates[:, : tokens.shape[1]].fill_(1)
    return {"prompts": prompts, "gates": gates}
