"""The papers' own models with the classic guards against forgetting, or with none. These make versions."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.prompts.pgo_ben import PgoBen, divergence
from edge_fsdil.prompts.prompt_model import Parameters, PromptModel, stacked, stored
from edge_fsdil.prompts.task import Task, Trained
from edge_fsdil.prompts.vprompt import VPrompt

_TEMPERATURE = 2.0
_FISHER = ".fisher"  # a suffix, so that the class matrix's gains a row with each class, as the matrix does
_FISHER_IMAGES = 32
_STIFFEST = 250.0  # past about 1 / learning rate, a spring makes SGD diverge


class Finetune(PgoBen):
    """Cross-entropy over every class."""

    fixed = {"projection": False, "average": "none", "mask_absent": False}


class FinetuneTasks(VPrompt):
    """The same for new classes: one prompt and a linear head."""

    fixed = {"pool": 1, "mask_absent": False}


class Lwf(Finetune):
    """Learning without forgetting (Li and Hoiem): cross-entropy plus distillation from the previous model."""

    defaults = Finetune.defaults | {"penalty": 1.0}

    def consults_teacher(self) -> bool:
        return True

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        (loss,) = super().losses(logits, labels, None)
        if teacher is not None:
            weight = self.used["penalty"] * _TEMPERATURE**2
            loss = loss + weight * divergence(teacher / _TEMPERATURE, logits / _TEMPERATURE)
        return [loss]


class Ewc(Finetune):
    """Elastic weight consolidation (Kirkpatrick et al.), online: a spring on each parameter, as stiff as its Fisher."""

    defaults = Finetune.defaults | {"penalty": 100.0}

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._fisher = stacked(_fisher_in(self.start), self.model.device)
        self._anchors = stacked(self.start, self.model.device)

    def direction(self, gradients: list[Parameters]) -> Parameters:
        (direction,) = gradients
        for kind, fisher in self._fisher.items():
            stiffness = (self.used["penalty"] * fisher).clamp(max=_STIFFEST)
            direction[kind] = direction[kind] + stiffness * (self.model.parameters[kind].detach() - self._anchors[kind])
        return direction


def _fisher_in(state: Arrays) -> Arrays:
    return {name.removesuffix(_FISHER): array for name, array in state.items() if name.endswith(_FISHER)}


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
    return replace(trained, state=trained.state | {name + _FISHER: value for name, value in fisher.items()})
