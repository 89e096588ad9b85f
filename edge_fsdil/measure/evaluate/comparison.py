"""The way to add a method to `evaluate`. docs/evaluate.md shows it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.measure.evaluate.towers import FrozenTowers
from edge_fsdil.pictures.crops import Picture, prepare
from edge_fsdil.prompts.batches import Batches
from edge_fsdil.prompts.prompt_model import MASKED
from edge_fsdil.prompts.task import Trainer
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress

_READ_AT_ONCE = 16
_KEPT_QUERIES = 100_000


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
