"""Elastic weight consolidation (Kirkpatrick et al.), online: a spring on each parameter, as stiff as its Fisher."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.learning.method import Task, Trained
from edge_fsdil.learning.prompt_model import Parameters, PromptModel
from edge_fsdil.measure.comparisons.finetune import Finetune

PENALTY = 100.0
_FISHER, _FISHER_IMAGES = "fisher.", 32
_STIFFEST = 250.0  # past about 1 / learning rate, a spring makes SGD diverge


class Ewc(Finetune):
    def direction(self, gradients: list[Parameters]) -> Parameters:
        weight = PENALTY if self.settings.penalty is None else self.settings.penalty
        direction = dict(gradients[0])
        for name, parameter in self.model.parameters.items():
            if _FISHER + name in self.start:
                stiffness = (weight * torch.from_numpy(self.start[_FISHER + name])).clamp(max=_STIFFEST)
                direction[name] = direction[name] + stiffness * (
                    parameter.detach() - torch.from_numpy(self.start[name])
                )
        return direction


def with_fisher(task: Task, trained: Trained) -> Trained:
    """Add this lesson's Fisher information, from labels drawn from the model itself, to the earlier lessons'."""
    model = PromptModel(task.parent, trained.state, task.bench.towers)
    random, generator = np.random.default_rng(task.settings.seed), torch.Generator().manual_seed(task.settings.seed)
    indices = random.permutation(len(task.lesson))[:_FISHER_IMAGES]

    def losses(logits: Tensor, part: slice) -> list[Tensor]:
        return [F.cross_entropy(logits, torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0])]

    fisher = {name: task.parent.state.get(_FISHER + name, 0 * trained.state[name]) for name in model.parameters}
    for index in indices:
        (gradients,) = model.gradients(task.lesson.batch([index]), losses)
        fisher = {name: total + gradients[name].numpy() ** 2 / len(indices) for name, total in fisher.items()}
    return replace(trained, state=trained.state | {_FISHER + name: value for name, value in fisher.items()})
