import json
import math
import re
from contextlib import closing

import pytest
import tomlkit
from PIL import Image

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError, Reading
from edge_fsdil.meters import meters as meters_module
from edge_fsdil.meters.digits import number_of
from edge_fsdil.meters.meters import Meters
from edge_fsdil.meters.odometer import FALLS, TOO_FAST
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.rules import Meter
from edge_fsdil.watching.states import State, StateTable
from pictures import CLASSES
from services import Receiver, Running
from sites import record, two_bays, write_site
from staged import write_site as write_staged_site
from wheels import answer


def test_numbers_as_people_type_them():
    meter = Meter(tuple("abcde"), 2)
    assert {number_of(text, meter) for text in ("012.30", "12,3", "01230", " 12.3000 ", "0 12.3")} == {1230}
    assert {number_of(text, meter) for text in ("-12.3", "−12,30", "-1230")} == {-1230}
    for text in ("", ".", "-", "-123.45", "1e2", "1234.5", "1.234", "1,000", "１２", "9" * 1_000):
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
    assert after_start("553", -1e5) == [("water", 15.3, TOO_FAST)]
    assert after_start("154", -1e5) == [("water", 15.4, None)]
    assert after_start("123", 1e5) == [("water", 15.4, FALLS)]

    def rename(site):
        site.change_view("c", "d", {})
        site.change_reading("water", "main", {})
        with pytest.raises(EdgeFsdilError, match="'a' is a digit of the reading 'main'"):
            site.remove_view("a")

    assert after_start("123", 0, rename) == after_start("123", 0) == [("main", 15.4, FALLS)]
    meter = {"views": list("abd"), "decimals": 1, "unit": "", "most_per_hour": 1.0, "device_class": None}
    (folder / "readings.json").write_text(json.dumps({"main": {"number": 207, "time": 1e9, "meter": meter}}))  # of 0.3
    assert after_start("123", 0) == [("main", 20.7, FALLS)]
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
    for index, number in enumerate(("00", "12", "00")):
        Image.fromarray(two_bays([CLASSES[int(digit)] for digit in number])).save(tmp_path / f"{index}.png")
    files = sorted(tmp_path.glob("*.png"))
    lines = [line for line in run("infer", "--site", site, "--json", *files).lines if "reading" in line]
    assert [(line["value"], line.get("reason")) for line in lines] == [(0, None), (12, None), (12, FALLS)]
    assert re.search(
        rf"gas  12  \(held since \d{{4}}-.*: {FALLS}; it reads 00\)", run("infer", "--site", site, *files).out
    )
    assert lines[2]["held_since"] == lines[1]["time"] and "held_since" not in lines[1]
    assert not (site / "readings.json").exists()

    video = record(tmp_path / "meter.mkv", [two_bays(["red", "red"])] * 2)
    document = tomlkit.parse((site / "site.toml").read_text())
    document["cameras"]["yard"]["source"] = str(video)
    (site / "site.toml").write_text(tomlkit.dumps(document))
    run("infer", "--site", site)
    assert json.loads((site / "readings.json").read_text())["gas"]["number"] == 0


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
            assert meter == Meter(("left", "right"), 1, "m³", None, "gas")
            served.wait_for_scene(camera, "red")
            assert "its 2 digits" in http.post("/api/readings/teach", json={"number": "123"}).json()["next_step"]
            taught = served.post("readings/teach", number="1.1", frozen=served.post("frozen")["id"])
            assert taught["state"]["value"] == 1.1 and taught["results"]["bays"]["images"] == 2

            served.wait_for_scene(camera, "blue")
            wait_for(lambda: "never taught" in (served.get("readings")[0]["reason"] or ""))
            metrics, since = http.get("/metrics").text, served.get("readings")[0]["held_since"]
            assert 'edge_fsdil_reading{reading="gas",unit="m³"} 1.1' in metrics
            assert float(re.search(r'reading_held_since{reading="gas"} (.*)', metrics)[1]) == since
            assert served.post("readings/teach", number="22")["state"]["value"] == 2.2
            wait_for(lambda: 2.2 in [change.get("value") for change in receiver.taken])

            lower = [http.put("/api/readings/value", json={"value": 0.2, "force": False}) for _ in range(2)]
            assert "lower than the last value, 2.2" in lower[0].json()["error"] and lower[1].json()["value"] == 0.2
            assert http.put("/api/readings/value", json={"value": 9}).json()["value"] == 9
            assert http.put("/api/readings/value", json={"value": 1e300}).status_code == 400
            assert http.patch("/api/readings", json={"name": "boiler"}).json() == {"name": "boiler"}
            assert served.get("site")["readings"]["boiler"].items() >= {"value": 9, "unit": "m³"}.items()
            assert "reading 'boiler'" in http.delete("/api/cameras").json()["error"]
            assert http.delete("/api/readings").status_code == 204 and served.get("readings") == []
