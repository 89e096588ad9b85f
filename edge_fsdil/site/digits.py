"""From what each digit's view answers to the number on a meter, which is given only if no other is at all likely.

Numbers count in steps of the last digit. `shares` is [digits, 10], the most significant first.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from edge_fsdil.classifier.classifier import Prediction
from edge_fsdil.core.arrays import Array
from edge_fsdil.head.head import TOO_CLOSE

FALLS, TOO_FAST, UNCLEAR = "lower than the last value", "rising faster than most_per_hour", "a digit is not clear"
_SURE = 0.98  # the probability of a number, among all that the meter can have reached
_SURE_ALONE = 0.8  # of each digit, where the last value says little
_IMPLAUSIBLE = 200  # so many times likelier than any plausible number, what is seen is no misreading
_USUAL_SHARE, _DECAY = 0.25, 4  # how the chance of a rise falls with its share of the greatest: meters mostly creep
_LEAST_SHARE = 1e-4  # no digit is ever ruled out
_EVEN_SHARE = 0.9  # of the doubt that a classifier spreads over all classes, which tells no digit from another
_UNTAUGHT_SHARE, _ABSENT_SHARE = 0.05, 0.005  # a digit that was never taught, or is no class, may look like any other
_SPLIT = 0.25  # of the likeliest digit's share: with as much for the next digit, the wheel stands between the two
_WRAP_SHARE = 0.1  # of all numbers; a longer way through zero is a fall
_SAME = 0.02  # between the roots of two looks' shares
_REMEMBERED_LOOKS = 100
_NEAREST, _LIKELIEST, _KEPT = 64, 32, 16  # candidates
_DIGIT = re.compile(r"([0-9])([.,][0-9]+)?")  # a dial's classes may be finer than its digits


class Verdict(NamedTuple):
    number: int
    reason: str | None  # why the number is not to be used


def digit_of(name: str) -> int | None:
    return int(found[1]) if (found := _DIGIT.fullmatch(name)) else None


def is_legible(prediction: Prediction) -> bool:
    """A wheel between two digits is too close to call, and still tells much."""
    return prediction.reason in (None, TOO_CLOSE)


def shares_of(prediction: Prediction) -> Array:
    """[10]. What speaks for a class that is no digit speaks for every digit."""
    shares, is_taught = np.zeros(10), np.zeros(10, bool)
    for name, share in prediction.probabilities.items():
        if (digit := digit_of(name)) is not None and name not in prediction.untaught:
            shares[digit], is_taught[digit] = shares[digit] + share, True
    rest = max(1 - shares.sum(), 0) / 10
    shares += rest - (_EVEN_SHARE * min(prediction.probabilities.values()) if is_legible(prediction) else 0)
    untaught = (_UNTAUGHT_SHARE if prediction.untaught else _ABSENT_SHARE) if is_legible(prediction) else 1
    return np.where(is_taught, shares.clip(_LEAST_SHARE), untaught * shares.max())


def first_number(shares: Array) -> Verdict:
    shares = _settled(shares, None)
    return Verdict(int(_likeliest(shares)[0]), None if _is_clear(shares) else UNCLEAR)


class Belief:
    """The numbers that a meter may be at, and their probabilities. Each look that shows something new revises them."""

    def __init__(self, number: int) -> None:
        self._numbers, self._weights, self._shares = np.array([number]), np.ones(1), np.zeros(0)
        self._verdict = Verdict(number, None)
        self._restlessness = 0.3  # the share of looks that differ from the one before

    def revise(self, shares: Array, most_steps: float) -> Verdict:
        """`most_steps` is how far it can have gone since the last look that was not implausible; it may be infinite."""
        is_same = self._shares.shape == shares.shape and np.abs(shares**0.5 - self._shares**0.5).max() < _SAME
        self._restlessness += ((not is_same) - self._restlessness) / _REMEMBERED_LOOKS
        if is_same:
            return self._verdict  # the same picture again is no further proof
        count, size, last = len(shares), 10 ** len(shares), int(self._numbers[0])
        seen = _likeliest(settled := _settled(shares, last))
        numbers = np.union1d(np.r_[seen, self._numbers], (last + np.arange(-_KEPT, _NEAREST)) % size)
        steps = (numbers - self._numbers[:, None]) % size
        has_risen = ~has_fallen(numbers, self._numbers[:, None], count)
        is_plausible = has_risen & (steps <= most_steps + 1)  # it may have been about to take a step
        moves = is_plausible / (1 + steps / (_USUAL_SHARE * (most_steps + 1))) ** _DECAY
        chances = self._weights @ np.where(steps, moves, self._restlessness)  # a steady picture changes for a reason
        fits = settled[np.arange(count), _digits(numbers, count)].prod(axis=1)
        odds, plain = chances * fits / (chances @ fits), fits.argmax()
        is_sure, is_clear, is_wide = odds.max() >= _SURE, _is_clear(settled), most_steps >= _NEAREST
        may_be_misread = not is_clear or (is_sure and not is_wide)
        if not chances[plain] and not (may_be_misread and fits[plain] < _IMPLAUSIBLE * fits[chances > 0].max()):
            return Verdict(int(numbers[plain]), TOO_FAST if has_risen[0, plain] else FALLS)
        kept = np.argsort(-odds)[: min(_KEPT, np.count_nonzero(odds))]
        self._numbers, self._weights, self._shares = numbers[kept], odds[kept], shares
        is_taken = is_sure or (is_wide and is_clear and kept[0] == plain)
        self._verdict = Verdict(int(self._numbers[0]), None if is_taken else UNCLEAR)
        return self._verdict


def has_fallen(number: Array | int, last: Array | int, count: int) -> Any:
    return (number < last) & (number + 10**count - last > max(_WRAP_SHARE * 10**count, 3))


def _is_clear(shares: Array) -> bool:
    return bool((shares.max(axis=1) >= _SURE_ALONE * shares.sum(axis=1)).all())


def _digits(numbers: Array, count: int) -> Array:
    """[numbers, count]"""
    digits: Array = numbers[:, None] // 10 ** np.arange(count - 1, -1, -1) % 10
    return digits


def _likeliest(shares: Array) -> Array:
    numbers, fits = np.zeros(1, np.int64), np.ones(1)
    for own in shares:
        numbers, fits = (10 * numbers[:, None] + np.arange(10)).ravel(), np.outer(fits, own).ravel()
        kept = np.argsort(-fits, kind="stable")[:_LIKELIEST]
        numbers, fits = numbers[kept], fits[kept]
    return numbers


def _settled(shares: Array, last: int | None) -> Array:
    """A wheel or a pointer between two digits is at the lower until the next one has passed from 9 to 0."""
    shares = shares.copy()
    before = None if last is None else _digits(np.array([last]), len(shares))[0]
    for place in reversed(range(len(shares) - 1)):
        own, neighbour = shares[place], shares[place + 1] / shares[place + 1].sum()
        best = int(own.argmax())
        is_split = max(own[best - 1], own[(best + 1) % 10]) >= _SPLIT * own[best]
        if before is not None and before[place + 1] in (8, 9, 0, 1):  # it was about to roll, or just had
            lower = int(before[place] - (before[place + 1] < 5)) % 10
        elif is_split:
            lower = (best - int(own[best - 1] > own[(best + 1) % 10])) % 10
        else:
            continue
        upper, reach = (lower + 1) % 10, 2 if is_split else 1  # a clear digit is overruled only right at the roll
        moved = neighbour[:reach].sum() * own[lower] - neighbour[-reach:].sum() * own[upper]
        own[lower], own[upper] = own[lower] - moved, own[upper] + moved
    return shares
