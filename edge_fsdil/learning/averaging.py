"""The Beta moving average of the parameters (Equation 4), and the paper's two ablations of it."""

from torch import Tensor

from edge_fsdil.learning.settings import Settings


def beta_shares(steps: int, beta: float) -> list[float]:
    """α_t / (α_0 + … + α_t) for t = 1…T, with α_t = Beta(β, β).pdf((t + 0.5) / (T + 1)). α_0 is the start's."""
    shares, total = [], 0.0
    for step in range(steps + 1):
        x = (step + 0.5) / (steps + 1)
        alpha = (4 * x * (1 - x)) ** (beta - 1)  # the density's constant cancels
        total += alpha
        shares.append(alpha / total if total else 1.0)
    return shares[1:]


def average_shares(steps: int, settings: Settings) -> list[float]:
    if settings.average == "beta":
        return beta_shares(steps, settings.beta)
    return [1 - settings.ema_decay if settings.average == "ema" else 1.0] * steps


class MovingAverage:
    def __init__(self, start: dict[str, Tensor], shares: list[float]) -> None:
        self.values = {name: tensor.detach().clone() for name, tensor in start.items()}
        self._shares = iter(shares)

    def add(self, parameters: dict[str, Tensor]) -> None:
        share = next(self._shares)
        for name, value in self.values.items():
            value.lerp_(parameters[name].detach(), share)
