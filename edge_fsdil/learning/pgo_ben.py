"""PGO-BEn's training loop (Mukherjee et al., Algorithm 1)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array
from edge_fsdil.learning.augment import view_of
from edge_fsdil.learning.averaging import MovingAverage, average_shares
from edge_fsdil.learning.method import Task, Trained
from edge_fsdil.learning.pgo import project
from edge_fsdil.learning.prompt_model import MASKED, Parameters, PromptModel
from edge_fsdil.learning.schedule import Schedule
from edge_fsdil.learning.starting_state import CLASS_MATRIX, starting_state

EPOCHS, LEARNING_RATE = 20, 0.002
FEW_SHOTS = 8


def has_teacher(task: Task) -> bool:
    """A first domain has only cross-entropy, unless it is few-shot and zero-shot CLIP can teach it."""
    if task.parent.statistics:
        return True
    is_few_shot = np.bincount(task.lesson.labels).max() <= FEW_SHOTS
    return bool(task.parent.backbone.has_text and task.settings.zero_shot_teacher and is_few_shot)


class PgoBen:
    """Comparisons change `consults_teacher`, `losses` and `direction`."""

    def __init__(self, task: Task) -> None:
        self.task, self.settings, self.lesson = task, task.settings, task.lesson
        self.has_teacher = has_teacher(task)
        self.start = starting_state(task)
        self.model = PromptModel(task.parent, self.start, task.bench.towers)
        # A class that did not appear is no evidence against itself; with one class, only the others can be.
        self._absent = torch.full(
            (len(task.parent.classes),), self.settings.mask_absent and len(self.lesson.present) > 1
        )
        self._absent[self.lesson.present] = False
        self._teacher_logits: dict[tuple[int, int], Tensor] = {}
        if self.has_teacher and self.consults_teacher():
            self._teacher = self._previous_model().frozen()

    def train(self) -> Trained:
        settings, theta = self.settings, self.model.parameters
        schedule = Schedule(self.task, EPOCHS, batch=4 if len(self.lesson) <= 32 else 8)
        rate = settings.learning_rate or LEARNING_RATE
        velocities = {name: torch.zeros_like(tensor) for name, tensor in theta.items()}
        average = MovingAverage(
            theta, average_shares(schedule.steps, settings) if self.has_teacher else [1.0] * schedule.steps
        )
        for step, (view, indices) in enumerate(schedule):
            direction = self._clipped(self.direction(self._gradients(view, indices)))
            with torch.no_grad():  # SGD with momentum; torch.optim would import the compiler, which takes seconds
                for name, tensor in theta.items():
                    velocities[name].mul_(settings.momentum).add_(direction[name]).add_(
                        tensor, alpha=settings.weight_decay
                    )
                    tensor.sub_(velocities[name], alpha=rate * schedule.rate_factor(step))
            average.add(theta)
        self.model.parameters = average.values
        return self.model.deploy()

    def untrained(self) -> Trained:
        return self._previous_model().deploy()

    def consults_teacher(self) -> bool:
        return self.settings.projection

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        """Cross-entropy, and KL(previous ‖ current), each summed over the images. They are never added together."""
        task_loss = F.cross_entropy(logits.masked_fill(self._absent, MASKED), labels, reduction="sum")
        return [task_loss] if teacher is None else [task_loss, divergence(teacher, logits)]

    def direction(self, gradients: list[Parameters]) -> Parameters:
        if len(gradients) == 1:
            return gradients[0]
        task, knowledge = gradients
        return {name: project(task[name], knowledge[name]) for name in task}

    def _clipped(self, direction: Parameters) -> Parameters:
        """Now and then a token's gradient is tens of times its usual length, and one such step can ruin a run."""
        for name, tokens in self.model.parameters.items():
            longest = self.settings.clip * float(tokens.detach().norm())
            if name.startswith(("vision.", "text.")) and 0 < longest < (length := float(direction[name].norm())):
                direction[name] = direction[name] * (longest / length)
        return direction

    def _previous_model(self) -> PromptModel:
        """The parent's prompts, if it has any, with a row for each class that appears for the first time."""
        rows = {name: self.start[name] for name in self.start.keys() & {CLASS_MATRIX}}
        return PromptModel(self.task.parent, self.task.parent.state | rows, self.task.bench.towers)

    def _gradients(self, view: int, indices: Array) -> list[Parameters]:
        images, labels = (
            view_of(self.lesson, indices, view, self.settings),
            torch.from_numpy(self.lesson.labels[indices]),
        )
        teacher = self._ask_teacher(view, indices, images) if self.has_teacher and self.consults_teacher() else None

        def losses(logits: Tensor, part: slice) -> list[Tensor]:
            summed = self.losses(logits, labels[part], None if teacher is None else teacher[part])
            return [loss / len(indices) for loss in summed]

        return self.model.gradients(images, losses)

    def _ask_teacher(self, view: int, indices: Array, images: Array) -> Tensor:
        keys = [(view * self.settings.augment, int(index)) for index in indices]
        if keys[0] not in self._teacher_logits:  # an epoch shows one view of every picture
            self._teacher_logits.update(zip(keys, self._teacher(images), strict=True))
        return torch.stack([self._teacher_logits[key] for key in keys])


def divergence(teacher: Tensor, logits: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum")
