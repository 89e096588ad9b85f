"""The way to add a method to `evaluate`, and the towers that it gets. docs/evaluate.md shows it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import pack_texts, text_chunks
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.tower import DTYPES, Inputs, Tower, make_tower, slot_inputs, tensors, tower_weights
from edge_fsdil.pictures.crops import Picture, prepare
from edge_fsdil.prompts.methods import Settings, Trainer
from edge_fsdil.prompts.training import MASKED, Batches
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress

_SIDES = ("key", "value")

Adapter = Callable[[int, int, Tensor], Tensor]  # (layer, 0 for keys or 1 for values, tokens) → what is added to them
_READ_AT_ONCE = 16
_KEPT_QUERIES = 100_000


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
    """In plain PyTorch, since an engine takes only prompts, and most published methods reach into attention.

    Images are [images, size, size, 3] in 8 bits. Every result is FP32, and passes gradients to the arguments.
    """

    def __init__(self, version: Version, recipe: Recipe) -> None:
        backbone, self.choice, self.image_size = version.backbone, recipe.choice, version.backbone.image_size
        architecture, weights = backbone.architecture, load_weights(backbone)
        place = recipe.choice.device, DTYPES[recipe.choice.precision]
        self.device, self.has_text = torch.device(recipe.choice.device), backbone.has_text
        self.layers, self.width = architecture.image.layers, architecture.image.width
        self.embedding_width, self.logit_scale = architecture.embedding_width, architecture.logit_scale
        self._image = OpenTower(architecture.image, tower_weights(backbone, weights, "image"), *place)
        start = tensors(version.state | {"neutral.vision": neutral_vision_tokens(backbone)}, self.device)
        # Tokens that leave the tower's output nearly as it is: [slots, width], and [layers, slots, width].
        self.neutral_prompt = start["neutral.vision"][0]
        self.neutral_prefixes = self._image.as_attention_sees(start["neutral.vision"])
        if architecture.text:
            self.context = start["context"]  # "a photo of a"
            self._text, texts = make_tower(backbone, weights, "text", *place), [own.tokens for own in version.classes]
            parts = text_chunks(texts, recipe.config.text_chunk_tokens)
            self._texts = [tensors(pack_texts(architecture.text, texts[part]), self.device) for part in parts]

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


def _at_input(tokens: Tensor, batch: int, layers: int) -> Inputs:
    return slot_inputs(tokens.expand(batch, -1, -1)[:, None], layers)


class Comparison:
    """One run of a method: `start`, and then for each stage `learn` and the tests' `logits`.

    PyTorch's generator is seeded first. Gradients are off in the tests, and classes that have not arrived do not count.
    """

    description = ""  # set by one that does not run on `towers`
    defaults: dict[str, float] = {}  # its own values for the settings that have none, such as `learning_rate`
    decays = True  # whether the rate in `fit` follows a warm-up and a cosine
    spread = 0.02  # the standard deviation of `new_tokens` with start=random

    def __init__(
        self, towers: Callable[[], FrozenTowers], settings: Settings, names: list[str], stages: int, progress: Progress
    ) -> None:
        self._open_towers, self.settings, self.stages, self._progress = towers, settings, stages, progress
        self.class_names, self.classes = names, len(names)  # of all stages, in the order in which they arrive
        self.used = self.settings.filled(self.defaults)  # `fit` adds the schedule
        self.stage, self.arrived = 0, self.classes  # the stage's index, and how many classes exist by then
        self._queries: dict[bytes, Tensor] = {}

    def start(self) -> None:
        """Make whatever is kept from stage to stage."""

    def learn(self, lesson: Shots) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method learn(self, lesson)")

    def logits(self, images: Tensor) -> Tensor:
        """[images, classes]"""
        raise NotImplementedError(f"{type(self).__name__} needs a method logits(self, images)")

    def predict(self, pictures: Sequence[Picture]) -> list[int]:
        """A method that prepares pictures itself replaces this, and needs no `logits`."""
        images = np.stack([prepare(picture, self.towers.image_size) for picture in pictures])
        logits = self.logits(self._on_device(images))[:, : self.arrived]
        return torch.where(logits.isnan().any(dim=1), -1, logits.argmax(dim=1)).tolist()

    def are_sure(self, pictures: Sequence[Picture]) -> list[bool]:
        """A method that can answer "unknown" replaces this."""
        return [True] * len(pictures)

    @property
    def towers(self) -> FrozenTowers:
        return self._open_towers()

    def batches(self, lesson: Shots) -> Iterator[tuple[Tensor, Tensor]]:
        """Each picture once and unvaried, with its label."""
        for part in chunks(len(lesson), _READ_AT_ONCE):
            yield self._on_device(lesson.batch(range(len(lesson))[part])), self._on_device(lesson.labels[part])

    def query(self, images: Tensor) -> Tensor:
        """The plain tower's unit embeddings. A picture goes through it only once."""
        keys = [hashlib.sha256(pixels).digest() for pixels in images.contiguous().cpu().numpy()]
        if len(self._queries) > _KEPT_QUERIES:
            self._queries.clear()
        if new := {key: index for index, key in enumerate(keys) if key not in self._queries}:
            self._queries.update(zip(new, self.towers.embed(images[list(new.values())]), strict=True))
        return torch.stack([self._queries[key] for key in keys])

    def queries(self, lesson: Shots) -> Tensor:
        return torch.cat([self.query(images) for images, _ in self.batches(lesson)])

    def parameter(self, values: Tensor) -> Tensor:
        return values.detach().to(self.towers.device, copy=True).requires_grad_()

    def new_tokens(self, *shape: int, layer: int | None = None) -> Tensor:
        """A parameter [*shape, width] for a prompt or, with a `layer`, a prefix. The setting `start` decides it."""
        towers, noise = self.towers, torch.randn(*shape, self.towers.width).to(self.towers.device)
        if self.settings.start == "random":
            return self.parameter(self.spread * noise)
        neutral = towers.neutral_prompt if layer is None else towers.neutral_prefixes[layer]
        return self.parameter(neutral[torch.arange(shape[-1]) % len(neutral)] + 0.3 * neutral.std() * noise)

    def fit(
        self, lesson: Shots, parameters: Sequence[Tensor], loss: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> None:
        """Descend on loss(images, labels), with the same views and batches as PGO-BEn. By default, on cross-entropy."""
        self.used = self.settings.filled(Trainer.schedule(len(lesson)) | self.defaults)
        optimizer = self.optimizer(parameters, self.used["learning_rate"])
        rate = optimizer.param_groups[0]["lr"]
        for images, labels, _, decay in Batches(lesson, self.settings, self.used, self.towers.device, self._progress):
            value = loss(images, labels) if loss else self.cross_entropy(self.logits(images), labels, lesson)
            size = value.detach().abs().clamp(min=1e-4)  # a small loss would underflow in an FP16 tower
            gradients = torch.autograd.grad(value / size, parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient * size
            optimizer.param_groups[0]["lr"] = rate * decay if self.decays else rate
            optimizer.step()

    def optimizer(self, parameters: Sequence[Tensor], rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, rate)

    def cross_entropy(self, logits: Tensor, labels: Tensor, lesson: Shots) -> Tensor:
        """With `mask_absent`, among the lesson's own classes."""
        masks_absent = self.settings.mask_absent and len(lesson.present) > 1
        is_out = self.absent(lesson) if masks_absent else self._on_device(np.arange(self.classes) >= self.arrived)
        return F.cross_entropy(logits.masked_fill(is_out, MASKED), labels)

    def absent(self, lesson: Shots) -> Tensor:
        """[classes]"""
        return self._on_device(~np.isin(np.arange(self.classes), lesson.present))

    def _on_device(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.towers.device)
