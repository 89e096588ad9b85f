import random

import msgspec
import pytest

from edge_fsdil.meters.odometer import FALLS, TOO_FAST, UNCLEAR, Odometer, Record
from edge_fsdil.site.rules import Meter
from wheels import answer


class Watched:
    """A meter of four digits that is looked at once a minute."""

    def __init__(self, last=None, seconds=60, **keys):
        self.odometer, self.seconds, self.now = Odometer(Record(Meter(tuple("abcd"), **keys))), seconds, 1e9
        if last is not None:
            self.odometer.set(last, (), self.now)

    def sees(self, *looks, **answers):
        for wheels in looks:
            self.now += self.seconds
            wheels = f"{wheels:04d}" if isinstance(wheels, int) else wheels
            self.odometer.look([answer(wheel, **answers) for wheel in wheels], self.now, self.now)
        return self.odometer.record.number, self.odometer.reason

    def restart(self):
        self.odometer = Odometer(msgspec.json.decode(msgspec.json.encode(self.odometer.record), type=Record))

    def questions(self, number, wheels="", ago=0):
        return " ".join(self.odometer.questions(number, list(map(answer, wheels)), self.now - ago))


@pytest.mark.parametrize(
    ("last", "looks", "expected"),
    [
        (None, ["0123"], (123, None)),
        (None, ["01?3"], (None, UNCLEAR)),
        (None, ["  42"], (42, None)),
        (None, [" -42"], (-42, None)),
        (None, ["-042"], (-42, None)),
        (None, ["1 42"], (None, UNCLEAR)),
        (123, ["    "], (123, UNCLEAR)),  # a display that is off
        (123, ["0125"], (125, None)),
        (123, ["0120"], (123, FALLS)),
        (123, ["0122"], (123, FALLS)),
        (123, ["0923"], (123, TOO_FAST)),
        (123, ["0923", "0124"], (124, None)),
        (123, ["0150"] * 3, (150, None)),
        (123, ["0?24"], (124, None)),
        (123, ["012?"], (123, UNCLEAR)),
        (123, ["???4"], (123, UNCLEAR)),  # it may as well be at 0454
        (123, [["0", "1", "2", "34"]] * 50, (123, None)),  # a wheel between two is at the one that it is leaving
        (123, [["0", "1", "2", "37"]] * 50, (123, UNCLEAR)),  # no proof, however often it is seen
        (198, [["0", "12", "90", "9"]], (199, None)),
        (198, ["0299"], (198, TOO_FAST)),  # an early wheel, or a display's jump
        (198, ["0299", "0200"], (200, None)),
        (199, ["0100"], (199, FALLS)),
        (9998, ["0001"], (1, None)),
        (-1, ["   1"], (1, None)),
    ],
)
def test_a_look_is_checked_against_the_last_value(last, looks, expected):
    assert Watched(last, most_per_hour=300).sees(*looks) == expected


@pytest.mark.parametrize("most_per_hour", [200, None])
def test_a_display_that_jumps_reads_as_it_is_shown(most_per_hour):
    meter, numbers = Watched(seconds=3_600, most_per_hour=most_per_hour), [1228, 1239, 1239, 1250, 1285, 1395, 1396]
    assert [meter.sees(number) for number in numbers] == [(number, None) for number in numbers]


def test_decimals_alone_pass_zero():
    meter, numbers = Watched(seconds=3_600, decimals=4, most_per_hour=0.25), [8520, 9340, 640, 2240]
    assert [meter.sees(number) for number in numbers] == [(number, None) for number in numbers]


@pytest.mark.parametrize(("seconds", "most_per_hour"), [(60, None), (3_600, None), (3_600, 300)])
def test_an_early_wheel_is_held_once_and_then_understood(seconds, most_per_hour):
    def shown(number):
        return number + 100 * (number % 100 >= 76)

    meter = Watched(seconds=seconds, most_per_hour=most_per_hour)
    found = {number: meter.sees(shown(number)) for number in range(4460, 4620, 2)}
    assert found[4476] == (4474, TOO_FAST)
    assert [number for number in found if found[number] != (number, None)] == [*range(4476, 4500, 2)]


def test_an_early_wheel_is_no_leap_on_a_meter_that_has_never_moved():
    meter = Watched(5889)
    assert meter.sees(*[5889] * 20, 5899, 5899)[0] == 5889 and meter.sees(5890) == (5890, None)


def test_a_digit_that_disputed_the_value_must_bear_it_out_again():
    meter = Watched(123, most_per_hour=300)
    assert meter.sees("0153", "01?3") == (123, UNCLEAR) and meter.sees("0123", "01?3") == (123, None)


def test_a_run_must_last_as_long_as_the_value_has():
    meter = Watched()
    assert meter.sees(9123, 123, 123) == (9123, TOO_FAST) and meter.sees(123) == (123, None)  # a wrong first value
    meter.sees(*[123] * 600)
    assert meter.sees(*[923] * 300) == (123, TOO_FAST) and meter.sees(124) == (124, None)  # five hours of glare
    meter.restart()
    assert meter.sees(*[4607] * 20) == (124, TOO_FAST) and meter.sees(*[4607] * 25) == (4607, None)  # a new meter


def test_a_doubtful_digit_never_wins():
    meter = Watched(123)
    for confidence in [0.3, 0.2] * 500:
        meter.now += 60
        meter.odometer.look([answer("0"), answer("7", confidence=confidence), *map(answer, "23")], meter.now, meter.now)
    assert meter.odometer.record.number == 123


def test_the_rate_is_learned_and_outlasts_a_restart():
    slow, fast = Watched(), Watched()
    slow.sees(*range(100, 130))
    fast.sees(*range(100, 1300, 40))
    for meter in (slow, fast):
        meter.restart()
    assert slow.sees(169) == (129, TOO_FAST) and fast.sees(1300) == (1300, None)
    slow.now += 3_600
    assert slow.sees(189) == (189, None)


def test_a_digit_that_was_never_taught_is_asked_for():
    assert Watched(123, most_per_hour=300).sees("0123", untaught=("9",)) == (123, None)
    for last, look in ((None, "0123"), (123, "012?"), (123, ["0", "1", "2", "17"])):
        value, reason = Watched(last).sees(look, untaught=("4",))
        assert value == last and "never taught (4)" in reason


def test_a_typo_is_questioned_and_an_old_picture_lowers_nothing():
    meter = Watched()
    meter.sees(*range(3060, 3078))
    assert not meter.questions(3077, "3077") and not meter.questions(3078, "307?")
    assert meter.questions(3071, "3077") == ("The picture seems to show 3077. That is lower than the last value, 3077.")
    assert meter.questions(7077, "?077") == "That is far from the last value, 3077."
    assert not meter.questions(3074, "3074", ago=180)
    meter.odometer.set(3074, list(map(answer, "3074")), meter.now - 180)
    assert meter.sees() == (3077, None)
    meter.odometer.set(3074, (), meter.now)
    assert meter.sees() == (3074, None)


def _wheels(number, early=False, late=False):
    """Each wheel but the last turns a step early or late."""
    return [str((number + (early - late) * (place > 0)) // 10**place % 10) for place in (3, 2, 1, 0)]


KINDS = {  # the first number, a step, what it shows, and its keys
    "wheels": (1234, lambda draw: draw.choice([0, 1, 1]), _wheels, {}),
    "early wheels": (1234, lambda draw: draw.choice([0, 1, 1]), lambda number: _wheels(number, early=True), {}),
    "late wheels": (1234, lambda draw: draw.choice([0, 1, 1]), lambda number: _wheels(number, late=True), {}),
    "limited": (1234, lambda draw: draw.randint(0, 4), _wheels, {"most_per_hour": 300}),
    "passing zero": (9900, lambda draw: draw.randint(0, 3), _wheels, {"decimals": 4}),
    "blanks": (0, lambda draw: draw.randint(0, 2), "{:4d}".format, {}),
    "jumping": (1000, lambda draw: draw.choice([0, 11, 20, 35]), "{:04d}".format, {}),
    "falling": (40, lambda draw: draw.randint(-2, 1), "{:4d}".format, {"may_fall": True}),
}


@pytest.mark.parametrize("seed", [*range(8), 27])
@pytest.mark.parametrize("kind", KINDS)
def test_no_value_is_wrong_through_misreads_gaps_and_restarts(kind, seed):
    """A clear misread of the last digits can be a number that the meter might have reached, so those are doubtful."""
    (number, step, shown, keys), draw, values = KINDS[kind], random.Random(seed), []
    meter = Watched(number, **keys)
    for look in range(200):
        event = draw.choices(["none", "misread", "doubt", "hidden", "gap", "restart"], [80, 5, 5, 4, 3, 3])[0]
        event = event if look > 10 else "none"
        for _ in range(draw.randint(2, 15) if event == "gap" else 1):
            number, meter.now = number + step(draw), meter.now + 60
        number -= 10_000 * (number > 9999)
        wheels, place, other = list(shown(number)), draw.randrange(4), str(draw.randrange(10))
        if event == "misread":
            wheels[0] = other
        elif event in ("doubt", "hidden"):
            wheels[place] = wheels[place] + other if event == "doubt" else "?"
        elif event == "restart":
            meter.restart()
        meter.now -= 60
        value, reason = meter.sees(wheels)
        assert reason or (value - number + 1) % 10_000 <= 2, (look, event, wheels)
        values += [] if reason else [value]
    assert len(values) > 160
    assert kind in ("passing zero", "falling") or values == sorted(values)
