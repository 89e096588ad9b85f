"""PGO-BEn (Mukherjee et al., Algorithm 1), and the default's form of it.

Each row along a tensor's first axis is one of the paper's parameters. No step reads a value back from the device.
"""

import math
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.model.inputs import PROMPT_LENGTH
from edge_fsdil.prompts.batches import Batch, Batches, once_for_each_view
from edge_fsdil.prompts.prompt_model import CLASS_MATRIX, MASKED, SIDES, Parameters, PromptModel, starting_state
from edge_fsdil.prompts.task import Task, Trained, Trainer
from edge_fsdil.workbench.settings import Settings

FEW_SHOTS = 8
_MOST_BATCHES = 4  # in an epoch of the default, whose step costs the same for any number of pictures
_NOISE = 1e-4  # a knowledge gradient this much shorter than the task's is rounding error, and has no direction


class PgoBen(Trainer):
    """Comparisons change `consults_teacher`, `losses` and `direction`."""

    defaults = {"prompt_length": PROMPT_LENGTH}
    reads_images = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.start = starting_state(task, SIDES if self.reads_images else ("text",))
        parent, towers = task.parent, task.bench.towers(self.reads_images)
        self.model = PromptModel(parent, self.start, towers, self.reads_images)
        # A class that did not appear is no evidence against itself; with one class, only the others can be.
        absent = np.full(len(parent.classes), self.settings.mask_absent and len(self.lesson.present) > 1)
        absent[self.lesson.present] = False
        self._absent = torch.tensor(absent, device=self.model.device)
        self._teacher = None
        if has_teacher(task) and self.consults_teacher():  # the parent, with a row for each class that is new
            rows = {name: self.start[name] for name in self.start.keys() & {CLASS_MATRIX}}
            previous = PromptModel(parent, parent.state | rows, towers, self.reads_images)
            self._teacher = once_for_each_view(previous.frozen())

    def train(self) -> Trained:
        task, settings, theta = self.task, self.settings, self.model.parameters
        embeddings = None if self.reads_images else task.embeddings
        batches = Batches(self.lesson, settings, self.used, self.model.device, task.bench.progress, embeddings)
        shares = average_shares(len(batches), settings) if has_teacher(task) else [1.0] * len(batches)
        average = {name: tensor.detach().clone() for name, tensor in theta.items()}
        velocities = {name: torch.zeros_like(tensor) for name, tensor in theta.items()}
        for batch, share in zip(batches, shares, strict=True):
            for name, direction in self.direction(self._gradients(batch)).items():
                parameter, velocity = theta[name].detach(), velocities[name]
                if name in SIDES:
                    direction = clipped(direction, parameter, settings.clip)
                # SGD by hand: torch.optim would import the compiler, which takes seconds.
                velocity.mul_(settings.momentum).add_(direction).add_(parameter, alpha=settings.weight_decay)
                parameter.sub_(velocity, alpha=self.used["learning_rate"] * batch.decay)
                average[name].lerp_(parameter, share)  # equation 5
        self.model.parameters = average
        return self.model.deploy()

    def consults_teacher(self) -> bool:
        return self.settings.projection

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        """Cross-entropy and the divergence, each summed over the images. They are never added together."""
        task_loss = F.cross_entropy(logits.masked_fill(self._absent, MASKED), labels, reduction="sum")
        return [task_loss] if teacher is None else [task_loss, divergence(teacher, logits)]

    def direction(self, gradients: list[Parameters]) -> Parameters:
        if len(gradients) == 1:
            return gradients[0]
        task, knowledge = gradients
        return {name: project(task[name], knowledge[name], self.settings.conflict_angle) for name in task}

    def _gradients(self, batch: Batch) -> list[Parameters]:
        teacher = self._teacher(batch) if self._teacher else None

        def losses(logits: Tensor, part: slice) -> list[Tensor]:
            summed = self.losses(logits, batch.labels[part], None if teacher is None else teacher[part])
            return [loss / len(batch.labels) for loss in summed]

        return self.model.gradients(batch.images, losses)


class PgoNames(PgoBen):
    """The default, whose prompts only the text tower sees. A tower without text trains its class matrix instead.

    No picture's features move. So the sums never go stale and add up across devices, a frame costs no more, and a step
    needs only the embeddings that the lesson has already.
    """

    defaults = {}
    reads_images = False

    @staticmethod
    def schedule(pictures: int) -> dict[str, float]:
        return PgoBen.schedule(pictures) | {"batch": max(8, math.ceil(pictures / _MOST_BATCHES))}


def has_teacher(task: Task) -> bool:
    """A first domain has only cross-entropy, unless it is few-shot and zero-shot CLIP can teach it."""
    if task.parent.lessons:
        return True
    is_few_shot = np.bincount(task.lesson.labels).max() <= FEW_SHOTS
    return bool(task.parent.backbone.has_text and task.settings.zero_shot_teacher and is_few_shot)


def divergence(teacher: Tensor, logits: Tensor) -> Tensor:
    """Equation 1: KL(previous ‖ current)."""
    return F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum")


def project(task: Tensor, knowledge: Tensor, angle: float = 90.0) -> Tensor:
    """Equations 2 and 3: g ← g − (g·k / ‖k‖²) k where they are more than `angle` degrees apart."""
    g, k = task.flatten(1), knowledge.flatten(1)
    agreement, g_length, k_length = torch.linalg.vecdot(g, k), g.norm(dim=1), k.norm(dim=1)
    has_direction = (k_length > _NOISE * g_length) & (k_length.square() >= torch.finfo(k.dtype).tiny)
    conflicts = agreement < math.sin(math.radians(90 - angle)) * g_length * k_length  # the cosine, and exactly 0 at 90°
    shares = torch.where(conflicts & has_direction, agreement / k_length.square(), 0)
    return torch.addcmul(g, shares[:, None], k, value=-1).view_as(task)


def clipped(direction: Tensor, tokens: Tensor, clip: float) -> Tensor:
    """No longer than `clip` times each layer's tokens [depth, slots, width]; 0 is no limit.

    Now and then a token's gradient is tens of times its usual length, and one such step can ruin a run.
    """
    longest, length = clip * tokens.norm(dim=(1, 2), keepdim=True), direction.norm(dim=(1, 2), keepdim=True)
    return direction * torch.where((longest > 0) & (length > longest), longest / length, 1)


def average_shares(steps: int, settings: Settings) -> list[float]:
    """Equation 4: α_t / (α_0 + … + α_t) for t = 1…T, with α_t = Beta(β, β).pdf((t + 0.5) / (T + 1)).

    α_0 is the start's. The other averages are the paper's ablations.
    """
    if settings.average != "beta":
        return [1 - settings.ema_decay if settings.average == "ema" else 1.0] * steps
    places = [(step + 0.5) / (steps + 1) for step in range(steps + 1)]
    alphas = [(4 * x * (1 - x)) ** (settings.beta - 1) for x in places]  # the density's constant cancels
    return [alpha / total if total else 1.0 for alpha, total in zip(alphas, accumulate(alphas), strict=True)][1:]
