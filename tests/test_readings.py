import json
import math
from contextlib import closing

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError, Prediction, Reading
from edge_fsdil.head.head import UNLIKE
from edge_fsdil.site import meters as meters_module
from edge_fsdil.site.digits import FALLS, TOO_FAST, UNCLEAR
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.meters import Meters, Odometer, number_of
from edge_fsdil.site.rules import Meter
from edge_fsdil.site.states import State, StateTable
from pictures import CLASSES
from services import Receiver, Running
from sites import record, two_bays, write_site
from staged import write_site as write_staged_site


def answer(digits, untaught=()):
    """One digit is read surely, two are a wheel between them, and "?" is hidden."""
    shares = {name: 0.0001 + 0.999 * (name in digits) / len(digits) for name in "0123456789"}
    shares, best = dict.fromkeys(shares, 0.1) if digits == "?" else shares, max(shares, key=shares.get)
    reason = UNLIKE if digits == "?" else None
    return Prediction(None if reason else best, best, shares[best], 1, shares, None, None, reason, untaught)


def looked(last, *looks, most_per_hour=300, untaught=()):
    """The value and the reason after looks that are a minute apart."""
    odometer = Odometer(Meter(tuple("abcd"), most_per_hour=most_per_hour))
    if last is not None:
        odometer.set(last, 0)
    for minute, wheels in enumerate(looks, 1):
        odometer.look([answer(wheel, untaught) for wheel in wheels], 60 * minute, 60 * minute)
    return odometer.state("").value, odometer.reason


@pytest.mark.parametrize(
    ("last", "looks", "expected"),
    [
        (None, ["0123"], (123, None)),
        (None, ["01?3"], (None, UNCLEAR)),
        (123, ["0125"], (125, None)),
        (123, ["0120"], (123, FALLS)),
        (123, ["0923"], (123, TOO_FAST)),
        (123, ["9123"], (123, TOO_FAST)),
        (123, ["0923", "0124"], (124, None)),
        (123, ["0150"] * 6, (150, None)),  # in time, it can have got there
        (123, ["0?24"], (124, None)),
        (123, ["012?"], (123, UNCLEAR)),
        (123, ["???3"], (123, UNCLEAR)),
        (123, [["0", "1", "2", "34"]] * 50, (123, UNCLEAR)),  # no proof, however often it is seen
        (198, ["0299"], (199, None)),  # rolled early
        (199, ["0100"], (200, None)),  # and late
        (199, ["0209"], (199, None)),
        (None, [["0", "12", "9", "9"]], (199, None)),
        (None, [["0", "12", "90", "0"]], (200, None)),
        (9998, ["0001"], (1, None)),
    ],
)
def test_a_look_is_checked_against_the_last_value(last, looks, expected):
    assert looked(last, *looks) == expected


def test_without_a_greatest_rate_any_rise_passes_and_no_fall_is_a_wrap():
    assert looked(123, "0456", "7890", most_per_hour=None) == (7890, None)
    assert looked(7890, "0456", most_per_hour=None) == (7890, FALLS)
    assert looked(9890, "0056", most_per_hour=None) == (56, None)


def test_a_digit_that_was_never_taught_is_not_guessed():
    assert looked(123, "0123", untaught=("9",)) == (123, None)
    for last, look in ((None, "0123"), (123, "012?")):
        value, reason = looked(last, look, untaught=("4",))
        assert value == last and "never taught (4)" in reason


@given(st.integers(0, 9999), st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 1), st.integers(0, 9)), max_size=25))
def test_a_misread_high_wheel_never_gives_a_wrong_value(number, steps):
    odometer = Odometer(Meter(tuple("abcd"), most_per_hour=300))
    odometer.set(number, 0)
    for minute, (step, place, misread) in enumerate(steps[:15], 1):
        wheels = list(f"{(number := (number + step) % 10_000):04d}")
        if place >= 0:
            wheels[place] = str(misread)
        odometer.look(list(map(answer, wheels)), 60 * minute, 60 * minute)
        assert odometer.value.number == number if place < 0 else odometer.reason or odometer.value.number == number


def test_numbers_as_people_type_them():
    meter = Meter(tuple("abcde"), 2)
    assert {number_of(text, meter) for text in ("012.30", "12,3", "01230", " 12.3000 ", "0 12.3")} == {1230}
    for text in ("", ".", "-1", "1e2", "1234.5", "1.234", "1,000", "１２", "9" * 1_000):
        with pytest.raises(EdgeFsdilError, match="is no number"):
            number_of(text, meter)
    with pytest.raises(EdgeFsdilError):
        number_of("12.3", meter, is_whole=True)


def test_a_value_survives_restarts_wrong_clocks_and_edits(tmp_path, notices):
    readings = {"water": {"views": list("abc"), "decimals": 1, "most_per_hour": 1}}
    folder = write_staged_site(tmp_path / "site", dict.fromkeys("abc", "digits"), readings=readings)

    def after_start(digits, hours, edit=lambda site: None):
        table = StateTable(SiteFolder(folder, {}))
        with closing(Meters(table)) as meters:
            edit(table.site)
            table.follow()
            for view, digit in zip(sorted(table.setup.views), digits, strict=False):
                names = view, "yard", "digits", ""
                table.record(Reading(*names, 1e9 + 3_600 * hours, 1, State(digit), prediction=answer(digit)))
            return [(state.reading, state.value, state.reason) for state in meters.states()]

    assert after_start("123", 0) == [("water", 12.3, None)]
    assert after_start("", 0) == [("water", 12.3, "not seen yet")]
    assert after_start("153", 1) == [("water", 12.3, TOO_FAST)]
    assert after_start("153", 30) == [("water", 15.3, None)]
    assert after_start("953", -1e5) == [("water", 15.3, TOO_FAST)]
    assert after_start("154", -1e5) == [("water", 15.4, None)]
    assert after_start("123", 1e5) == [("water", 15.4, FALLS)]

    def rename(site):
        site.change_view("c", "d", {})
        site.change_reading("water", "main", {})
        with pytest.raises(EdgeFsdilError, match="'a' is a digit of the reading 'main'"):
            site.remove_view("a")

    assert after_start("123", 0, rename) == after_start("123", 0) == [("main", 15.4, FALLS)]
    (folder / "readings.json").write_text('{"main": {"number": -')
    assert after_start("123", 0) == [("main", 12.3, None)] and "Cannot read" in notices.text
    assert after_start("", 0, lambda site: site.change_reading("main", None, {"decimals": 2}))[0][1] is None


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"views": ["a", "z"]}, "no view 'z'"),
        ({"views": ["a", "A"]}, "twice"),
        ({"views": []}, "views"),
        ({"views": ["a"], "decimals": 2}, "2 decimals"),
        ({"views": ["a"], "most_per_hour": math.nan}, "most_per_hour"),
        ({"views": ["a"], "unit": "kWh", "device_class": "water"}, "does not measure water"),
    ],
)
def test_a_wrong_reading_is_named(tmp_path, table, cause):
    with pytest.raises(EdgeFsdilError, match=f"The reading 'water' .*{cause}"):
        SiteFolder(write_staged_site(tmp_path / "site", {"a": "digits"}, readings={"water": table}), {})


def test_infer_prints_a_reading_and_leaves_the_stored_value_alone(home, tmp_path, run):
    for digit, name in enumerate(CLASSES):
        Classifier(home).rename_class(name, str(digit))
    site = write_site(tmp_path / "site", "http://127.0.0.1:9/", home, readings={"gas": {"views": ["left", "right"]}})
    for index, number in enumerate(("01", "12", "10")):
        Image.fromarray(two_bays([CLASSES[int(digit)] for digit in number])).save(tmp_path / f"{index}.png")
    files = sorted(tmp_path.glob("*.png"))
    lines = [line for line in run("infer", "--site", site, "--json", *files).lines if "reading" in line]
    assert [(line["value"], line.get("reason")) for line in lines] == [(1, None), (12, None), (12, FALLS)]
    assert f"gas  12  (held back 10: {FALLS})" in run("infer", "--site", site, *files).out
    assert not (site / "readings.json").exists()

    video = record(tmp_path / "meter.mkv", [two_bays(["green", "blue"])] * 2)
    document = tomlkit.parse((site / "site.toml").read_text())
    document["cameras"]["yard"]["source"] = str(video)
    (site / "site.toml").write_text(tomlkit.dumps(document))
    run("infer", "--site", site)
    assert json.loads((site / "readings.json").read_text())["gas"]["number"] == 12


def test_a_reading_is_made_taught_and_set_through_the_api(tiny_dino, tmp_path, camera, monkeypatch):
    monkeypatch.setattr(meters_module, "_GAP_SECONDS", 0.05)
    with Receiver() as receiver:
        site = write_site(tmp_path / "site", camera.url, webhook=receiver.url)
        Classifier.create(site, list("0123456789"), tiny_dino)
        with closing(Running(site)) as served:
            http = served.http
            assert http.post("/api/readings", json={"name": "gas", "views": ["nope"]}).status_code == 404
            served.post("readings", name="gas", views=["Left", "right"], decimals=1, unit="m3")
            meter = served.service.table.site.setup().readings["gas"]
            assert meter == Meter(("left", "right"), 1, "m³", 6, "gas")
            served.wait_for_scene(camera, "red")
            assert "its 2 digits" in http.post("/api/readings/teach", json={"number": "123"}).json()["next_step"]
            taught = served.post("readings/teach", number="1.1", frozen=served.post("frozen")["id"])
            assert taught["state"]["value"] == 1.1 and taught["results"]["bays"]["images"] == 2

            served.wait_for_scene(camera, "blue")
            wait_for(lambda: "never taught" in (served.get("readings")[0]["reason"] or ""))
            assert 'edge_fsdil_reading{reading="gas",unit="m³"} 1.1' in http.get("/metrics").text
            assert served.post("readings/teach", number="22")["state"]["value"] == 2.2
            wait_for(lambda: 2.2 in [change.get("value") for change in receiver.taken])

            assert http.put("/api/readings/value", json={"value": 9}).json()["value"] == 9
            assert http.put("/api/readings/value", json={"value": 1e300}).status_code == 400
            assert http.patch("/api/readings", json={"name": "boiler"}).json() == {"name": "boiler"}
            assert served.get("site")["readings"]["boiler"].items() >= {"value": 9, "unit": "m³"}.items()
            assert "reading 'boiler'" in http.delete("/api/cameras").json()["error"]
            assert http.delete("/api/readings").status_code == 204 and served.get("readings") == []
