"""How far a meter goes between two looks, learned from its own values."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from edge_fsdil.core.arrays import Array

_MEMORY, _WEEK = 200, 7 * 86_400  # looks for its usual steps, and seconds for its mean rate
_SURPRISE, _TAIL = 0.15, 3.5  # the share of looks that follow no habit, and how fast a long step grows unlikely

Amount = Annotated[float, Meta(ge=0)]
Tally = tuple[Amount, Amount, Amount, Amount]


class MeterPace(Struct, frozen=True):
    # Looks with 0, 1, 2 and more steps: where the last digit's picture changed alone, and where the light did
    tallies: tuple[Tally, Tally] = ((0, 0, 0, 0), (0, 0, 0, 0))
    largest: Amount = 1  # of those steps, of late
    steps: Amount = 0  # in all, and in so many seconds
    seconds: Amount = 0

    def after(self, steps: int, seconds: float, looks: Array) -> "MeterPace":
        """`looks` has a count for each of the tallies."""
        each, fades = steps / max(looks.sum(), 1), (1 - 1 / _MEMORY) ** looks
        tally = (1 - np.abs(np.arange(4) - min(each, 3))).clip(0)
        tallies, kept = self.tallies * fades[:, None] + np.outer(looks, tally), min(_WEEK / (self.seconds + 1), 1)
        largest = float(max(self.largest * fades.prod(), each, 1))
        return MeterPace(tallies.tolist(), largest, kept * self.steps + steps, kept * self.seconds + seconds)

    def reach(self, pause: float, more_looks: float) -> float:
        """The most steps in one look, after so many seconds without any. A meter that it hardly knows may go far."""
        stretch = min(max(self.largest / 2, 1.5), 10)  # long steps vary more
        at_first = (100 + pause) / 3 ** min(float(np.sum(self.tallies)) + more_looks, 20)
        return 2 + self.largest * stretch + 10 * pause * self.steps / (self.seconds + 1) + at_first

    def chances(self, sizes: Array, reach: Array, is_new_light: bool, trust: float) -> Array:
        """Of steps of those sizes, up to a factor. `trust` is how far its habits hold for this look."""
        tally, scale = self.tallies[is_new_light], 1 + reach / 10
        usual = trust * np.take(tally, sizes.clip(max=3)) / np.where(sizes > 2, sizes * np.log(reach + 2), 1)
        return np.where(sizes <= reach, usual + (1 + _SURPRISE * sum(tally)) * (1 + sizes / scale) ** -_TAIL / scale, 0)
