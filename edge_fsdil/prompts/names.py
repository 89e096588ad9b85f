"""The default's PGO-BEn, whose prompts only the text tower sees.

No picture's features move. So the sums never go stale and add up across devices, a frame costs no more, and a step
needs only the embeddings that the lesson has already. A tower without text trains its class matrix in the same way.
"""

import math

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.prompts.augment import Views
from edge_fsdil.prompts.optimizer import Parameters
from edge_fsdil.prompts.pgo_ben import PgoBen, usual_schedule
from edge_fsdil.prompts.prompt_model import Losses, PromptModel, starting_state

_MOST_BATCHES = 4  # in an epoch: a step costs the same for any number of pictures


class _NamesModel(PromptModel):
    """Its images are embeddings already."""

    reads_images = False

    def _embed(self, images: Tensor, tokens: Tensor) -> Tensor:
        return images

    def gradients(self, images: Tensor, losses: Losses) -> list[Parameters]:
        classes = self._class_matrix(source := self._class_source()).requires_grad_()
        values = losses(self._logits(images, classes), slice(None))
        d_classes = torch.stack([torch.autograd.grad(loss, classes, retain_graph=True)[0] for loss in values])
        return [self._by_parameter([source], [each]) for each in self._source_gradients(d_classes)]


class _Embeddings(Views):
    embeddings: Array  # [shots, views, embedding]

    def _picture(self, view: int, index: int) -> Tensor:
        return torch.tensor(self.embeddings[index, view % self.embeddings.shape[1]], device=self._device)


class PgoNames(PgoBen):
    model_class = _NamesModel

    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        return usual_schedule(pictures) | {"batch": max(8, math.ceil(pictures / _MOST_BATCHES))}

    def starting_state(self) -> Arrays:
        return starting_state(self.task, sides=("text",))

    def views(self) -> Views:
        views = _Embeddings(self.lesson, self.settings, self.model.device)
        views.embeddings = self.task.embeddings.astype(np.float32)
        return views
