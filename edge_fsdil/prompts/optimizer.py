"""How parameters move: the order of the steps, PGO's projection, clipping, SGD and the Beta moving average.

Each row along a tensor's first axis is one of the paper's parameters. Nothing here reads a value back from the device.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.workbench import Progress

Parameters = dict[str, Tensor]

_NOISE = 1e-4  # a knowledge gradient this much shorter than the task's is rounding error, and has no direction


class Schedule:
    def __init__(self, pictures: int, epochs: int, batch: int, settings: Settings, progress: Progress) -> None:
        self._pictures, self._epochs, self._batch = pictures, epochs, batch
        self._settings, self._progress = settings, progress
        self.steps = epochs * math.ceil(pictures / batch)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        """Each step's view, and the indices of its pictures."""
        random, done = np.random.default_rng(self._settings.seed), 0
        for epoch in range(self._epochs):
            order = random.permutation(self._pictures)
            for part in chunks(len(order), self._batch):
                self._progress("Learning", done, self.steps)
                yield epoch % self._settings.views, order[part]
                done += 1
        self._progress("Learning", done, self.steps)

    def rate_factor(self, step: int) -> float:
        """A linear warm-up over the first twentieth of the steps, times a cosine."""
        return min(1, (step + 1) / math.ceil(self.steps / 20)) * (1 + math.cos(math.pi * step / self.steps)) / 2


def project(task: Tensor, knowledge: Tensor, angle: float = 90.0) -> Tensor:
    """Proxy-guided orthogonalisation: g ← g − (g·k / ‖k‖²) k where they are more than `angle` degrees apart."""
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
    longest, length = clip * tokens.detach().norm(dim=(1, 2), keepdim=True), direction.norm(dim=(1, 2), keepdim=True)
    return direction * torch.where((longest > 0) & (length > longest), longest / length, 1)


class Sgd:
    """With momentum and weight decay. torch.optim would import the compiler, which takes seconds."""

    def __init__(self, parameters: Parameters, settings: Settings) -> None:
        self._parameters, self._settings = parameters, settings
        self._velocities = {name: torch.zeros_like(tensor) for name, tensor in parameters.items()}

    @torch.no_grad()
    def step(self, direction: Parameters, rate: float) -> None:
        for name, tensor in self._parameters.items():
            velocity = self._velocities[name].mul_(self._settings.momentum).add_(direction[name])
            tensor.sub_(velocity.add_(tensor, alpha=self._settings.weight_decay), alpha=rate)


def beta_shares(steps: int, beta: float) -> list[float]:
    """Equation 4: α_t / (α_0 + … + α_t) for t = 1…T, with α_t = Beta(β, β).pdf((t + 0.5) / (T + 1)).

    α_0 is the start's.
    """
    shares, total = [], 0.0
    for step in range(steps + 1):
        x = (step + 0.5) / (steps + 1)
        alpha = (4 * x * (1 - x)) ** (beta - 1)  # the density's constant cancels
        total += alpha
        shares.append(alpha / total if total else 1.0)
    return shares[1:]


def average_shares(steps: int, settings: Settings) -> list[float]:
    """The Beta average's, or those of one of the paper's two ablations."""
    if settings.average == "beta":
        return beta_shares(steps, settings.beta)
    return [1 - settings.ema_decay if settings.average == "ema" else 1.0] * steps


class MovingAverage:
    def __init__(self, start: Parameters, shares: list[float]) -> None:
        self.values = {name: tensor.detach().clone() for name, tensor in start.items()}
        self._shares = iter(shares)

    def add(self, parameters: Parameters) -> None:
        share = next(self._shares)
        for name, value in self.values.items():
            value.lerp_(parameters[name].detach(), share)
