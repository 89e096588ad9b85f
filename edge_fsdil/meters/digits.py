"""What a meter's views show, how well a number fits that, and how one is written.

A number counts in steps of the last digit. Shares are [views, symbols], with 1 for each view's likeliest symbol.
"""

import re
from collections.abc import Sequence

import numpy as np

from edge_fsdil.answering import Prediction
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.head.head import TOO_CLOSE
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.likeness import thumbnail
from edge_fsdil.site.rules import Meter

BLANK, MINUS = "blank", "minus"
SYMBOLS = (*"0123456789", BLANK, MINUS)
_SHARPNESS = 2  # a classifier of few shots is right more often than it says
_LEAST_SHARE, _UNTAUGHT_SHARE = 1e-4, 0.03  # no digit is ever ruled out, least of all one that it has never seen
_CLEAR, _SURE = 0.97, 0.99  # of a digit: where the last value agrees, and by itself
_SAME, _NOVELTY_WEIGHT = 0.12, 0.4  # between two answers: the same picture again is no further proof
_FADE, _GAIN = 0.75, 1.5  # a view's pictures err alike, so many prove little more than one
_FAINT = 0.3  # of a digit's contrast, which a blank stays below

Slack = tuple[float, float]  # for what share of half a turn of the next wheel one may be late, and early


class Digits:
    def __init__(self, meter: Meter, predictions: Sequence[Prediction] = ()) -> None:
        self.meter, self.shares = meter, np.ones((len(meter.views), len(SYMBOLS)))
        self.lasting = self.shares.copy()  # over each view's last few pictures
        self._marks = np.full((len(meter.views), len(SYMBOLS) + 1), np.inf)
        if predictions:
            self.take_in(predictions)

    def take_in(self, predictions: Sequence[Prediction]) -> Array:
        """Returns which views show another picture than before."""
        found = np.stack(list(map(_probabilities, predictions)))
        marks = np.c_[np.sqrt(found), _NOVELTY_WEIGHT * np.log([each.novelty or 1 for each in predictions])]
        is_new: Array = np.abs(marks - self._marks).max(axis=1) > _SAME
        legible = np.array([each.reason in (None, TOO_CLOSE) for each in predictions])  # as a wheel between two is
        self.is_legible = bool(legible[-1] and 2 * legible.sum() > len(legible))  # a cover would hide a leap
        self.untaught = sorted({name for each in predictions for name in each.untaught if name in SYMBOLS[:10]})
        if is_new.any():
            shares = (found / found.max(axis=1, keepdims=True)) ** (_SHARPNESS * legible[:, None])
            shares = shares.clip([_UNTAUGHT_SHARE if each in self.untaught else _LEAST_SHARE for each in SYMBOLS])
            lasting = np.r_[self.lasting[:-1] ** _FADE * shares[:-1] ** (_GAIN * (1 - _FADE)), shares[-1:]]
            self._marks[is_new], self.shares[is_new] = marks[is_new], shares[is_new]
            self.lasting[is_new] = (lasting / lasting.max(axis=1, keepdims=True))[is_new]
            signs = self.shares.argmax(axis=1)
            self.number = int("".join(map(str, signs * (signs < 10)))) * (-1 if SYMBOLS.index(MINUS) in signs else 1)
            now = self.fits([self.number])[0] / self.shares.sum(axis=1)
            late = self.fits([self.number], is_lasting=True)[0] / self.lasting.sum(axis=1)
            self.are_clear, self.is_sure = now >= _CLEAR, bool((np.maximum(now, late) >= _SURE).all())
        return is_new

    def fits(self, numbers: Array | list[int], slack: Slack = (0, 0), is_lasting: bool = False) -> Array:
        """[numbers, views]."""
        shares = self.lasting if is_lasting else self.shares
        views, (digits, leans) = np.arange(len(shares)), self.wheels(np.array(numbers)[:, None])
        is_loose = (leans != 0) & (1 - np.abs(leans) <= np.take(slack, leans > 0))
        fits = (shares[views, digits] + shares[views, (digits + is_loose * np.sign(leans).astype(int)) % 10]) / 2
        is_leading = (digits.cumsum(axis=1) == 0) & (views < len(shares) - max(self.meter.decimals, 1))
        fits, minus = fits + is_leading * shares[:, -2], is_leading * shares[:, -1] + _LEAST_SHARE**3
        return np.where(np.less(numbers, 0)[:, None] & (views == (minus / fits).argmax(axis=1)[:, None]), minus, fits)

    def support(self, number: int, slack: Slack = (0, 0)) -> Array:
        """[views]: how well each bears it out, now and of late."""
        return np.minimum(*(self.fits([number], slack, is_lasting)[0] for is_lasting in (False, True)))

    def wheels(self, numbers: Array | int) -> tuple[Array, Array]:
        """[…, views] twice: the digits, and how each wheel leans, from −1 just after it turns to 1 just before."""
        sizes, powers = np.abs(numbers), 10 ** np.arange(len(self.shares))[::-1]
        return sizes // powers % 10, (2 * (sizes % powers) + 1) / powers - 1

    def as_read(self) -> str:
        signs = ("0123456789 -"[own.argmax()] if own.sum() < 2 else "?" for own in self.shares)
        return _with_point("".join(signs), self.meter).strip()


def symbol_of(name: str) -> str:
    """A dial's classes may be finer than its digits."""
    return MINUS if name == "-" else re.sub(r"[.,][0-9]+$", "", name.lower())


def _probabilities(prediction: Prediction) -> Array:
    """[symbols]. Any other class speaks for every digit."""
    found = np.zeros(len(SYMBOLS))
    for symbol, share in zip(map(symbol_of, prediction.probabilities), prediction.probabilities.values(), strict=True):
        found[SYMBOLS.index(symbol) if symbol in SYMBOLS else slice(10)] += share
    return found


def symbols_of(number: int, crops: Sequence[Crop], meter: Meter) -> list[str]:
    """Nobody types what stands before a number, so its pictures tell a blank from a zero or a minus."""
    digits = str(abs(number)).zfill(meter.decimals)
    middles = (thumbnail(crop.pixels)[6:-6, 6:-6].mean(axis=2) for crop in crops)
    contrasts = [np.ptp(np.percentile(each, [2, 98])) for each in middles]
    before = ["0" if own > _FAINT * min(contrasts[-len(digits) :]) else BLANK for own in contrasts[: -len(digits)]]
    if number < 0:
        before[before.index("0") if "0" in before else -1] = MINUS
    return [*before, *digits]


def spelled(number: int, meter: Meter) -> str:
    return _with_point(f"{number:0{len(meter.views)}d}", meter)


def _with_point(signs: str, meter: Meter) -> str:
    point = len(signs) - meter.decimals
    return f"{signs[:point]}.{signs[point:]}".rstrip(".")


def number_of(text: str, meter: Meter, is_whole: bool = False) -> int:
    """As a person types it: a value, or every digit with no point. With `is_whole`, no decimal may be left out."""
    count, decimals = len(meter.views), meter.decimals
    if found := re.fullmatch(r"([-−]?)(?=.*[0-9])([0-9]{0,20})(?:[.,]([0-9]{1,20}))?", "".join(text.split())):
        sign, whole, fraction = -1 if found[1] else 1, found[2], found[3] or ""
        if len(found[0]) == count and not fraction:
            return sign * int(whole)
        if not is_whole and not len(fraction) == 3 > decimals:  # "1,000" may be a thousand
            fraction = fraction.rstrip("0").ljust(decimals, "0")
        if len(fraction) == decimals and len(found[1] + whole.lstrip("0")) <= count - decimals:
            return sign * int(whole + fraction or 0)
    raise EdgeFsdilError(
        f"{text[:40]!r} is no number that this meter shows.",
        f"Type its {count} digits, as in {_with_point('123456789012'[:count], meter)}.",
    )
