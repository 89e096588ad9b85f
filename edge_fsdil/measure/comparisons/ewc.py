"""Elastic weight consolidation (Kirkpatrick et al.), online: a spring on each parameter, as stiff as its Fisher."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.measure.comparisons.finetune import Finetune
from edge_fsdil.prompts.methods import Task, Trained
from edge_fsdil.prompts.optimizer import Parameters
from edge_fsdil.prompts.prompt_model import PromptModel, stacked, stored

_FISHER, _FISHER_IMAGES = "fisher.", 32
_STIFFEST = 250.0  # past about 1 / learning rate, a spring makes SGD diverge


class Ewc(Finetune):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        weight = self.used["penalty"]
        fisher = stacked(_fisher_in(self.start), self.model.device)
        self._stiffness = {kind: (weight * tensor).clamp(max=_STIFFEST) for kind, tensor in fisher.items()}
        self._anchors = stacked(self.start, self.model.device)

    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        return super().defaults(pictures) | {"penalty": 100.0}

    def direction(self, gradients: list[Parameters]) -> Parameters:
        return gradients[0] | {
            kind: gradients[0][kind] + stiffness * (self.model.parameters[kind].detach() - self._anchors[kind])
            for kind, stiffness in self._stiffness.items()
        }


def _fisher_in(state: Arrays) -> Arrays:
    return {name.removeprefix(_FISHER): array for name, array in state.items() if name.startswith(_FISHER)}


def with_fisher(task: Task, trained: Trained) -> Trained:
    """Add this lesson's Fisher information, from labels drawn from the model itself, to the earlier lessons'."""
    model = PromptModel(task.parent, trained.state, task.bench.towers())
    random, generator = np.random.default_rng(task.settings.seed), torch.Generator().manual_seed(task.settings.seed)
    indices = random.permutation(len(task.lesson))[:_FISHER_IMAGES]

    def losses(logits: Tensor, part: slice) -> list[Tensor]:
        drawn = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=generator)[:, 0]
        return [F.cross_entropy(logits, drawn.to(model.device))]

    fisher = {name: 0 * array for name, array in stored(model.parameters).items()} | _fisher_in(task.parent.state)
    for index in indices:
        (gradients,) = model.gradients(torch.tensor(task.lesson.batch([index]), device=model.device), losses)
        fisher = {name: fisher[name] + gradient**2 / len(indices) for name, gradient in stored(gradients).items()}
    return replace(trained, state=trained.state | {_FISHER + name: value for name, value in fisher.items()})
