"""The History screen, of a site whose cameras have gone."""

import csv
from itertools import pairwise

from playwright.sync_api import expect

from recorded import HOUR, at, history

pytest_plugins = ["browsing"]


def test_a_day_of_25_hours_with_no_camera_and_after_a_reload(owner, start, tmp_path):
    midnight = at("2025-10-26 00:00")
    edges = pairwise([("shut", -2), ("open", 10), ("shut", 13), ("ajar", 20), ("shut", 20.01), ("", 31)])
    history(tmp_path, [("gate", state, midnight + HOUR * a, midnight + HOUR * b) for (state, a), (_, b) in edges])
    (tmp_path / "site.toml").write_text("# empty\n")
    owner.open(start(tmp_path))
    owner.press("The history of earlier views", "link")
    owner.type("Up to", "2025-10-26")
    owner.sees("shut 21 h 59 min", ".legend")
    expect(owner.page.get_by_label("Up to")).to_be_focused()
    owner.page.reload()
    expect(owner.page.get_by_label("Up to")).to_have_value("2025-10-26")
    owner.sees("Oct 26, 12:00 AM", ".axis span >> nth=0")

    bar = owner.page.locator(".spans")
    for hour, told in [(9.7, "shut, Oct 26, 12:00:00 AM to Oct 26, 9:00:00 AM"), (10.3, "open, "), (19.7, "ajar, ")]:
        bar.tap(position={"x": bar.bounding_box()["width"] * hour / 25, "y": 5})
        owner.sees(told)

    owner.press("Later")
    expect(owner.page.get_by_label("Up to")).to_have_value("2025-10-27")
    owner.press("By the day")
    owner.sees("6 h 0 min recorded", "table")
    owner.look("part-of-a-day")
    owner.press("Earlier")
    expect(owner.page.get_by_label("Up to")).to_have_value("2025-10-26")
    owner.press("Hour")
    owner.sees("Oct 26, 11:00 PM", ".axis span >> nth=0")
    with owner.page.expect_download() as download:
        owner.press("Download these totals")
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert sum(float(row["seconds"]) for row in rows) == 25 * HOUR and rows[0]["unrecorded"] == "0.0"
