"""Proxy-guided orthogonalisation: learn only in directions that do not fight what the previous model knew."""

import torch
from torch import Tensor

_NOISE = 1e-4  # a knowledge gradient this much shorter than the task's is rounding error, and has no direction


def project(task: Tensor, knowledge: Tensor) -> Tensor:
    """g ← g − (g·k / ‖k‖²) k where g·k < 0, for one parameter."""
    g, k = task.flatten(), knowledge.flatten()
    agreement, k_squared = torch.dot(g, k), torch.dot(k, k)
    if agreement >= 0 or k_squared <= _NOISE**2 * torch.dot(g, g) or k_squared < torch.finfo(k.dtype).tiny:
        return task
    return task - agreement / k_squared * knowledge
