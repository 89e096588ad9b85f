"""One meter over time: the numbers that it may be at, by its digits, its last values and the time that has passed.

They follow the meter only as far as it can have gone. Digits that dispute them hold the value, and win if they last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from edge_fsdil.answering import Prediction
from edge_fsdil.core.arrays import Array
from edge_fsdil.meters.digits import Digits, Slack, spelled
from edge_fsdil.site.rules import MOST_DIGITS, Meter

NOT_SEEN, UNCLEAR = "not seen yet", "a digit is not clear"
FALLS, TOO_FAST = "lower than the last value", "changing faster than expected"
_RISK = 1e-3  # that a value is off by more than a step; a digit that fits worse than this disputes it
_PROOF = 0.5  # the fit with which a digit bears out a value that it disputed, or that was reached blind
_RARE = 1e-3  # a step back, a step that leaves the picture as it was, and a loose wheel on a meter that showed none
_LIKELY = 0.95  # that the meter has reached a value, which could not fall again
_AT_CARRY, _LOOSE = 0.15, (1, 1)  # slack
_LEAP = 10  # steps in one look, which an early or late wheel would show too
_LEAP_SECONDS = 600  # between looks, from which a meter may leap although it never has
_KEPT, _MOST_NEAR = 24, 300  # numbers
_RUN_LOOKS, _SHORTEST_RUN, _LONGEST_RUN = 3, 20, 6 * 3_600
_LOOSE_PATIENCE = 20  # times as long, for what an early or late wheel would show too: its carry will tell
_MEMORY, _WEEK = 200, 7 * 86_400  # looks for its usual steps, and seconds for its mean rate
_SURPRISE, _TAIL = 0.15, 3.5  # the share of looks that follow no habit, and how fast a long step grows unlikely

Amount = Annotated[float, Meta(ge=0)]
Tally = tuple[Amount, Amount, Amount, Amount]


class MeterPace(Struct, frozen=True):
    """How far a meter goes between two looks, learned from its own values."""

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


class Record(Struct):
    """What outlasts a restart."""

    meter: Meter
    number: Annotated[int, Meta(gt=-(10**MOST_DIGITS), lt=10**MOST_DIGITS)] | None = None
    time: float = 0  # when the meter was last seen at that number
    age: float = 0  # seconds for which the digits have borne its values out
    slack: Slack = (0, 0)  # once a wheel has turned late, or early
    pace: MeterPace = MeterPace()


@dataclass
class _Run:
    """Of looks that dispute the value and agree with each other."""

    number: int
    looks: int = 0
    seconds: float = 0
    digits: dict[tuple[int, int], float] = field(default_factory=dict)  # by disputed view and what it showed: its slack
    may_be_loose: bool = True


class Odometer:
    def __init__(self, record: Record) -> None:
        self.record, self._digits, self._moved_at = record, Digits(record.meter), 0.0
        self._gap = self._usual_gap = 0.0  # seconds between legible looks
        self.clock: float | None = None  # at the last look
        self.reason: str | None = NOT_SEEN
        self.seen: str | None = None
        self._begin(record.number or 0)

    def _begin(self, number: int) -> None:
        self._numbers, self._weights = np.array([number]), np.ones(1)  # that it may be at, the likeliest first
        self._reached = number  # up to which its pace has been learned
        self._unseen = self._held = self._still = 0.0  # seconds since a legible look, a value, and a step
        self._changes = np.zeros(2)  # of the last digit's picture since that value, as `MeterPace` counts them
        self._run: _Run | None = None
        self._doubted: Array = np.zeros(1, bool)  # by view
        self._changed: Array = np.zeros(1, bool)  # by view, since the last legible look

    def look(self, predictions: Sequence[Prediction], at: float, clock: float) -> None:
        """`at` is in Unix seconds, and `clock` in any that keep pace. The calendar only tells how long a pause was."""
        digits, last, pause = self._digits, self.record.number, max(at - (self.record.time or at), 0)
        seconds = pause if self.clock is None or clock < self.clock else clock - self.clock
        self._unseen, self._held, self._still = (each + seconds for each in (self._unseen, self._held, self._still))
        self._changed, self.clock, self.reason = self._changed | digits.take_in(predictions), clock, UNCLEAR
        if last is None and digits.is_sure:
            self._take(digits.number, at)
        elif last is not None and digits.is_legible:
            if self._changed.any():
                self._revise(last, self._changed)
            self._gap, self._unseen, self._changed = self._unseen, 0.0, np.zeros(1, bool)
            self._usual_gap = min(self._gap, 2 * (self._usual_gap or self._gap))
            self._decide(last, at)
        if self.reason == UNCLEAR and digits.untaught:
            self.reason = f"a digit may be one that was never taught ({', '.join(digits.untaught)})"
        self.seen = digits.as_read() if self.reason else spelled(self.record.number or 0, self.record.meter)

    def questions(self, number: int, predictions: Sequence[Prediction], at: float) -> list[str]:
        """About a number that was typed for a picture from `at`."""
        record, digits, found = self.record, Digits(self.record.meter, predictions), []
        if predictions and (digits.are_clear & (digits.support(number, _LOOSE) < _RISK)).any():
            found.append(f"The picture seems to show {digits.as_read()}.")
        if record.number is not None and not self._is_past(number, at):
            has_fallen, last = self._has_fallen(number, record.number), spelled(record.number, record.meter)
            if has_fallen or abs(self._steps(number, self._numbers[0])) > self._reach(max(at - record.time, 0)):
                found.append(f"That is {'lower than' if has_fallen else 'far from'} the last value, {last}.")
        return found

    def set(self, number: int, predictions: Sequence[Prediction], at: float) -> None:
        """The owner's word, unless it is about an old picture from which the meter has moved on."""
        if not self._is_past(number, at):
            if self.record.number is not None and not self.questions(number, (), at):
                self._learn(number)
            self._take(number, at)
            self._digits, self.clock = Digits(self.record.meter, predictions), None

    def _take(self, number: int, at: float) -> None:
        self._begin(number)
        self.record.number, self.record.time, self.record.age, self._moved_at = number, at, 0, at
        self.reason, self.seen = None, spelled(number, self.record.meter)

    def _revise(self, last: int, is_new: Array) -> None:
        """Weigh the numbers anew: where it may have been, times the chance of the step, times the digits' fit."""
        digits, best = self._digits, self._numbers[0]
        is_new_light = bool(2 * is_new[:-1].sum() >= len(is_new) - 1)  # half of the higher wheels look different
        trust = min(3 * (self._usual_gap + 1) / (self._unseen + 1), 1) ** 3  # a pause follows no habit, and sets none
        reach = self._reach(self._unseen)

        weights = self._weights / self._fit(self._numbers, ~is_new, reach)  # a picture that stays has counted already
        starts = np.r_[self._numbers, last]  # the last value too, in case that it has lost count
        start_weights = np.r_[weights, _RARE * weights[0]]
        numbers = self._worth_weighing(starts, reach)
        steps = self._steps(numbers, starts[:, None])  # [starts, numbers]
        reaches = np.full((len(starts), 1), reach, float)
        reaches[-1] += self._changes.sum() * self.record.pace.largest  # from the last value, it has had longer to go
        chances = self.record.pace.chances(np.abs(steps), reaches, is_new_light, trust)
        odds = (start_weights @ self._discounted(chances, steps, is_new)) * self._fit(numbers, slice(None), reach)
        count = min(_KEPT, (odds > _RISK**2 * odds.max()).sum())
        kept = np.argsort(-odds)[:count]
        self._numbers, self._weights = numbers[kept], odds[kept] / odds[kept].sum()

        if trust < 1:
            self._reached, self._held = int(self._numbers[0]), 0
        elif is_new[-1] or self._numbers[0] != best:
            self._changes[int(is_new_light)] += 1
        has_turned = digits.wheels(best)[0] != digits.wheels(self._numbers[0])[0]
        digits.lasting[has_turned] = 1  # the earlier pictures of those wheels showed another digit

    def _worth_weighing(self, starts: Array, reach: float) -> Array:
        """Those numbers, the ones around the first of them, and what it shows if one digit is misread."""
        places = len(self.record.meter.views)
        misread = self._digits.number + np.outer(10 ** np.arange(places), np.arange(-9, 10)).ravel()
        span = min(int(reach), _MOST_NEAR) + 10
        near = np.r_[starts, misread, starts[0] + np.arange(-span, span)]
        return np.unique(np.r_[near % 10**places, near[np.abs(near) < 10**places]])  # past zero, or with a minus

    def _discounted(self, chances: Array, steps: Array, is_new: Array) -> Array:
        """A step is rare if it goes back, or turns a wheel whose picture has stayed."""
        if not self.record.meter.may_fall:
            chances = chances * np.where(steps >= 0, 1, _RARE * (steps > -4))  # it may have run a little ahead
        must_turn = self._digits.wheels(steps[..., None])[0] % 9 > 0  # with a carry, nine bring a wheel back
        return chances * np.where((must_turn & ~is_new).any(axis=2), _RARE, 1)

    def _fit(self, numbers: Array, views: Array | slice, reach: float) -> Array:
        """[numbers]: how well those views bear each out, with the slack that is likely and, rarely, with any."""
        is_calm = reach < _LEAP or (self.record.pace.largest < _LEAP and self._unseen < _LEAP_SECONDS)
        likely = tuple(np.maximum(self.record.slack, _AT_CARRY if is_calm else 0))
        usual, loose = (self._digits.fits(numbers, slack)[:, views].prod(axis=1) for slack in (likely, _LOOSE))
        return usual + _RARE * loose

    def _decide(self, last: int, at: float) -> None:
        """Take one of the numbers as the value, unless a digit speaks against it or too little for it."""
        record = self.record
        steps = self._steps(self._numbers, last)
        choice, is_safe = self._choose(steps)
        number = int(self._numbers[choice])

        support = self._digits.support(number, record.slack)
        disputed = support < _RISK
        self._doubted = support < np.where(self._doubted, _PROOF, _RISK)
        if disputed.any() or self._has_fallen(number, last):
            return self._dispute(disputed, last, at)
        if self._doubted.any():
            return
        self._end_run(last, number)
        record.age += self._gap
        if not is_safe or self._is_guessed(number, self._weights[choice], last):
            return

        self._learn(int(self._numbers[0]))
        if number != last:
            self._moved_at = at
        record.number, record.time, self.reason = number, at, None
        kept = steps <= steps[choice] + 1  # or a doubtful picture would prove a jump by coming again
        self._numbers, self._weights = self._numbers[kept], self._weights[kept] / self._weights[kept].sum()

    def _choose(self, steps: Array) -> tuple[int, bool]:
        """Which of the numbers, by their `steps` from the last value, and whether it is safe to take."""
        digits, weights = self._digits, self._weights
        are_safe = (np.abs(steps[:, None] - steps) <= 1) @ weights >= 1 - _RISK  # off by one step at most
        nearest_first = np.argsort(np.abs(steps))
        reached = nearest_first[np.searchsorted(weights[nearest_first].cumsum(), 1 - _LIKELY)]
        if are_safe[reached] and not digits.are_clear[-1]:  # a last wheel between two is at the one that it is leaving
            return reached, True
        is_shown_clearly = self._numbers[0] == digits.number and digits.are_clear.all()
        may_mislead = any(self.record.slack) and weights[0] < _LIKELY  # as an early or late wheel does
        return 0, are_safe[0] or (is_shown_clearly and not may_mislead)

    def _is_guessed(self, number: int, weight: float, last: int) -> bool:
        """It may hinge on a digit that was never taught, or it has gone far with no proof from a wheel that turned."""
        digits = self._digits
        if digits.untaught and (weight < _LIKELY or set(str(number)) & set(digits.untaught)):
            return True
        has_turned = digits.wheels(number)[0] != digits.wheels(last)[0]
        is_unproven = (has_turned & (digits.support(number) < _PROOF)).any()
        return bool(abs(self._steps(number, last)) > 2 and self._changes.sum() > 1 and is_unproven)

    def _dispute(self, disputed: Array, last: int, at: float) -> None:
        """A run must last as long as the value has, and far less with each further digit that speaks for it."""
        digits, record = self._digits, self.record
        if not (run := self._run) or (digits.is_sure and run.looks and self._has_fallen(digits.number, run.number)):
            run = self._run = _Run(last)
        run.seconds += self._gap * bool(run.looks)
        run.may_be_loose &= bool(digits.support(self._numbers[0], _LOOSE).min() >= _RISK)
        if digits.is_sure:
            self.reason = FALLS if self._has_fallen(digits.number, last) else TOO_FAST
            run.number, run.looks = digits.number, run.looks + 1
            slacks = 1 - np.abs(digits.wheels(self._numbers[0])[1])
            for view in np.flatnonzero(disputed).tolist():
                key = view, int(digits.shares[view].argmax())
                run.digits[key] = max(run.digits.get(key, 0), float(slacks[view]))
            patience = _LOOSE_PATIENCE if run.may_be_loose and run.digits else 1 / max(len(run.digits), 1) ** 2
            needed = max(patience * min(record.age, _LONGEST_RUN), _SHORTEST_RUN)
            if run.looks >= _RUN_LOOKS and run.seconds >= needed and digits.are_clear[disputed].all():
                jump = np.clip(self._steps(digits.number, self._reached), 0, 3 * self._reach(0)) * self._changes.any()
                self._learn(self._reached + int(jump))  # only in part, since it may be another meter
                self._take(digits.number, at)
                record.slack = 0, 0

    def _end_run(self, last: int, number: int) -> None:
        """A wheel that kept its old digit, or showed its new one, was only late or early. Leaps cannot tell."""
        run, self._run = self._run, None
        if run and run.may_be_loose and self.record.pace.largest < _LEAP and not last <= run.number <= number:
            late, early = self.record.slack
            old, new = (self._digits.wheels(each)[0] for each in (last, number))
            for (view, shown), slack in run.digits.items():
                late = max(late, slack * bool(shown == old[view] != new[view]))
                early = max(early, slack * bool(shown == new[view] != old[view]))
            self.record.slack = late, early

    def _learn(self, number: int) -> None:
        steps = abs(int(self._steps(number, self._reached)))
        self.record.pace = self.record.pace.after(steps, self._held, self._changes)
        self.record.age *= steps < _LEAP  # after a leap, only its digits vouch for it
        self._reached, self._changes, self._held, self._still = number, np.zeros(2), 0, 0 if steps else self._still

    def _reach(self, seconds: float) -> float:
        """The most steps that it can have taken. A display may save them up."""
        meter, pace = self.record.meter, self.record.pace
        if not meter.most_per_hour:
            return pace.reach(max(seconds - self._usual_gap, 0), self._changes.sum())
        rate: float = meter.most_per_hour * 10**meter.decimals / 3_600
        return 1 + max(rate * seconds, min(2 * (pace.largest - 3), rate * self._still))

    def _is_past(self, number: int, at: float) -> bool:
        steps = self._steps(self.record.number or 0, number)
        is_on_the_way = (steps >= 0 or self.record.meter.may_fall) and abs(steps) <= self._reach(self.record.time - at)
        return at < self._moved_at and bool(is_on_the_way)

    def _has_fallen(self, number: int, start: int) -> bool:
        return not self.record.meter.may_fall and self._steps(number, start) < 0

    def _steps(self, numbers: Array | int, start: Array | int) -> Any:
        """The shorter way round, since a meter passes zero."""
        size, steps = 10 ** len(self.record.meter.views), np.subtract(numbers, start)
        return np.where(np.minimum(numbers, start) < 0, steps, (steps + size // 2) % size - size // 2)
