"""PGO-BEn's training loop (Mukherjee et al., Algorithm 1)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.model.inputs import PROMPT_LENGTH
from edge_fsdil.prompts.augment import Views
from edge_fsdil.prompts.methods import Task, Trained
from edge_fsdil.prompts.optimizer import MovingAverage, Parameters, Schedule, Sgd, average_shares, clipped, project
from edge_fsdil.prompts.prompt_model import CLASS_MATRIX, MASKED, SIDES, PromptModel, starting_state

FEW_SHOTS = 8


def usual_schedule(pictures: int) -> dict[str, float]:
    """The paper has 20 epochs, which take two cores minutes for a dozen shots."""
    return {"epochs": 6, "batch": 4 if pictures <= 32 else 8, "learning_rate": 0.002}


def has_teacher(task: Task) -> bool:
    """A first domain has only cross-entropy, unless it is few-shot and zero-shot CLIP can teach it."""
    if task.parent.lessons:
        return True
    is_few_shot = np.bincount(task.lesson.labels).max() <= FEW_SHOTS
    return bool(task.parent.backbone.has_text and task.settings.zero_shot_teacher and is_few_shot)


class PgoBen:
    """Comparisons change `defaults`, `consults_teacher`, `losses` and `direction`."""

    model_class = PromptModel

    def __init__(self, task: Task) -> None:
        self.task, self.settings, self.lesson = task, task.settings, task.lesson
        self.used, self.has_teacher = task.settings.filled(self.defaults(len(task.lesson))), has_teacher(task)
        self.start = self.starting_state()
        self._towers = task.bench.towers(self.model_class.reads_images)
        self.model = self.model_class(task.parent, self.start, self._towers)
        self._views = self.views()
        # A class that did not appear is no evidence against itself; with one class, only the others can be.
        absent = np.full(len(task.parent.classes), self.settings.mask_absent and len(self.lesson.present) > 1)
        absent[self.lesson.present] = False
        self._absent = torch.tensor(absent, device=self.model.device)
        self._teacher_logits: dict[tuple[int, int], Tensor] = {}
        if self.has_teacher and self.consults_teacher():
            self._teacher = self._previous_model().frozen()

    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        return usual_schedule(pictures) | {"prompt_length": PROMPT_LENGTH}

    def train(self) -> Trained:
        settings, theta = self.settings, self.model.parameters
        epochs, batch, rate = (self.used[key] for key in ("epochs", "batch", "learning_rate"))
        schedule = Schedule(len(self.lesson), epochs, batch, settings, self.task.bench.progress)
        optimizer = Sgd(theta, settings)
        shares = average_shares(schedule.steps, settings) if self.has_teacher else [1.0] * schedule.steps
        average = MovingAverage(theta, shares)
        for step, (view, indices) in enumerate(schedule):
            direction = self.direction(self._gradients(view, indices))
            direction |= {side: clipped(direction[side], theta[side], settings.clip) for side in SIDES if side in theta}
            optimizer.step(direction, rate * schedule.rate_factor(step))
            average.add(theta)
        self.model.parameters = average.values
        return self.model.deploy()

    def starting_state(self) -> Arrays:
        return starting_state(self.task)

    def views(self) -> Views:
        return Views(self.lesson, self.settings, self.model.device)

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
        return {name: project(task[name], knowledge[name], self.settings.conflict_angle) for name in task}

    def _previous_model(self) -> PromptModel:
        """The parent's prompts, if it has any, with a row for each class that appears for the first time."""
        rows = {name: self.start[name] for name in self.start.keys() & {CLASS_MATRIX}}
        return self.model_class(self.task.parent, self.task.parent.state | rows, self._towers)

    def _gradients(self, view: int, indices: Array) -> list[Parameters]:
        images, labels = self._views.batch(view, indices)
        teacher = self._ask_teacher(view, indices, images) if self.has_teacher and self.consults_teacher() else None

        def losses(logits: Tensor, part: slice) -> list[Tensor]:
            summed = self.losses(logits, labels[part], None if teacher is None else teacher[part])
            return [loss / len(indices) for loss in summed]

        return self.model.gradients(images, losses)

    def _ask_teacher(self, view: int, indices: Array, images: Tensor) -> Tensor:
        keys = self._views.keys(view, indices)
        if keys[0] not in self._teacher_logits:  # an epoch shows one view of every picture
            self._teacher_logits.update(zip(keys, self._teacher(images), strict=True))
        return torch.stack([self._teacher_logits[key] for key in keys])


def divergence(teacher: Tensor, logits: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum")
