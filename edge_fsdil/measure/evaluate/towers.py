"""The frozen towers in plain PyTorch. An engine takes only prompts; most published methods reach into attention."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import pack_texts, text_chunks
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.tower import DTYPES, Inputs, Tower, make_tower, tower_weights
from edge_fsdil.versions.version import Version

_SIDES = ("key", "value")

Adapter = Callable[[int, int, Tensor], Tensor]  # (layer, 0 for keys or 1 for values, tokens) → what is added to them


class OpenTower(Tower):
    """Its attention takes prefixes and an adapter."""

    prefixes: Sequence[Tensor] = ()
    adapter: Adapter | None = None

    def as_attention_sees(self, tokens: Tensor) -> Tensor:
        """For each layer's tokens [layers, slots, width]."""
        first = self._norm(tokens[0], "pre_norm") if "pre_norm.weight" in self.weights else tokens[0]
        return torch.stack([self._norm(own, f"{layer}.norm1") for layer, own in enumerate([first, *tokens[1:]])])

    def _linear(self, x: Tensor, name: str) -> Tensor:
        place, _, kind = name.partition(".")
        if kind not in _SIDES:
            return super()._linear(x, name)
        layer, side = int(place), _SIDES.index(kind)
        if layer < len(self.prefixes):
            x = torch.cat([self.prefixes[layer][..., side, :, :].to(x.dtype).expand(len(x), -1, -1), x], dim=1)
        projected = super()._linear(x, name)
        return projected + self.adapter(layer, side, x.float()).to(projected.dtype) if self.adapter else projected


class FrozenTowers:
    """Images are [images, size, size, 3] in 8 bits. Every result is FP32, and passes gradients to the arguments."""

    def __init__(self, version: Version, recipe: Recipe) -> None:
        backbone, self.choice, self.image_size = version.backbone, recipe.choice, version.backbone.image_size
        architecture, weights = backbone.architecture, load_weights(backbone)
        place = recipe.choice.device, DTYPES[recipe.choice.precision]
        self.device, self.has_text = torch.device(recipe.choice.device), backbone.has_text
        self.layers, self.width = architecture.image.layers, architecture.image.width
        self.embedding_width, self.logit_scale = architecture.embedding_width, architecture.logit_scale
        self._image = OpenTower(architecture.image, tower_weights(backbone, weights, "image"), *place)
        start = self._tensors(version.state | {"neutral.vision": neutral_vision_tokens(backbone)})
        # Tokens that leave the tower's output nearly as it is: [slots, width], and [layers, slots, width].
        self.neutral_prompt = start["neutral.vision"][0]
        self.neutral_prefixes = self._image.as_attention_sees(start["neutral.vision"])
        if architecture.text:
            self.context = start["context"]  # "a photo of a"
            self._text, texts = make_tower(backbone, weights, "text", *place), [own.tokens for own in version.classes]
            parts = text_chunks(texts, recipe.config.text_chunk_tokens)
            self._texts = [self._tensors(pack_texts(architecture.text, texts[part])) for part in parts]

    def embed(
        self,
        images: Tensor,
        prompt: Tensor | None = None,
        prefixes: Sequence[Tensor] = (),
        adapter: Adapter | None = None,
    ) -> Tensor:
        """Unit embeddings [images, embedding].

        `prompt` [images?, length, width] joins the input tokens. `prefixes` has one [images?, 2, length, width] for
        each of the first layers, which joins the tokens from which attention makes its keys and its values.
        """
        self._image.prefixes, self._image.adapter = prefixes, adapter
        try:
            tokens = self.neutral_prompt[:0] if prompt is None else prompt
            return self._image({"image": images} | _at_input(tokens, len(images), self.layers), hides_slots=False)
        finally:
            self._image.prefixes, self._image.adapter = (), None

    def patches(self, images: Tensor) -> Tensor:
        """[images, patches, width] after the last layer."""
        idle = _at_input(self.neutral_prompt, len(images), self.layers)
        idle["gates"].zero_()
        return self._image.tokens({"image": images} | idle)[:, 1 : -len(self.neutral_prompt)]

    def attention_inputs(self, images: Tensor, adapter: Adapter | None = None) -> Tensor:
        """[layers, images·tokens, width]"""
        self._image.seen = seen = dict[str, tuple[Tensor, Tensor]]()
        try:
            self.embed(images, adapter=adapter)
        finally:
            self._image.seen = None
        return torch.stack([seen[f"{layer}.norm1"][1].flatten(0, 1) for layer in range(self.layers)])

    def texts(self, context: Tensor) -> Tensor:
        """Unit embeddings [classes, embedding] of each class's name after `context` [4, text width]."""
        inputs = _at_input(context, 1, self._text.shape.layers)
        return torch.cat([self._text(packed | inputs, hides_slots=False) for packed in self._texts])

    @cached_property
    def zero_shot(self) -> Tensor:
        return self.texts(self.context)

    def _tensors(self, arrays: Arrays) -> Inputs:
        return {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}


def _at_input(tokens: Tensor, batch: int, layers: int) -> Inputs:
    prompts = F.pad(tokens.expand(batch, -1, -1)[:, None], (0, 0, 0, 0, 0, layers - 1))
    gates = prompts.new_zeros(prompts.shape[:-1])
    gates[:, 0] = 1
    return {"prompts": prompts, "gates": gates}
