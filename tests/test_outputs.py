"""Webhooks, metrics and the history, as a running site feeds them."""

import csv

import pytest
from prometheus_client.parser import text_string_to_metric_families

from camera import wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.outputs import webhooks
from services import Receiver
from staged import Staged, write_site


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(webhooks, "_FIRST_WAIT", 0.01)
    monkeypatch.setattr(webhooks, "_LONGEST_WAIT", 0.05)


def samples(staged):
    families = text_string_to_metric_families(staged.outputs.metrics().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_webhooks_get_each_change_in_order_however_late(home, tmp_path, notices):
    late = Receiver(503, 429)
    with Receiver() as prompt:
        site = write_site(tmp_path / "site", {"gate": "gate"}, home, name="yard", webhook=[late.url, prompt.url])
        with Staged(site) as yard:
            for label in ("red", "red", "blue", None):
                yard.show(label)
            wait_for(lambda: len(prompt.taken) == 3 and "no connection" in notices.text)
            with late:
                wait_for(lambda: len(late.taken) == 3)
    steps = [(change["previous"], change["state"]) for change in late.taken]
    assert late.taken == prompt.taken and steps == [(None, "red"), ("red", "blue"), ("blue", "unknown")]
    assert late.taken[0].items() >= {"device": "yard", "view": "gate", "camera": "yard", "confidence": 0.9}.items()
    assert late.posts[:3] == [("/api/webhook/s3cret?key=s3cret", "Basic bWU6aHVudGVyMg==", late.taken[0])] * 3
    assert "s3cret" not in notices.text and "hunter2" not in notices.text


@pytest.mark.parametrize("days", [30, 0])
def test_what_a_webhook_is_owed_outlasts_a_stop(home, days):
    with Receiver(*[503] * 10_000) as receiver:
        with Staged(home, webhook=receiver.url, history_days=days) as gate:
            for label in ("red", "blue"):
                gate.show(label)
            wait_for(lambda: receiver.posts)
        assert b"s3cret" not in (path := gate.outputs.history.path).read_bytes()
        receiver.statuses = []
        for label in ("green", "red"):
            with Staged(home, webhook=receiver.url, history_days=days) as gate:
                gate.show(label)
    assert [change["state"] for change in receiver.taken] == ["red", "blue", "green", "red"]
    assert receiver.taken[0] == receiver.posts[0][2] and path.exists() == bool(days)


def test_an_answer_that_trickles_is_given_up(home, monkeypatch, notices):
    monkeypatch.setattr(webhooks, "_ANSWER_SECONDS", 0.3)
    with Receiver("trickle") as receiver, Staged(home, webhook=receiver.url) as gate:
        gate.show("red")
        wait_for(lambda: receiver.taken)
    assert "no answer" in notices.text


def test_a_change_that_is_refused_holds_up_no_later_one(home):
    with Receiver(404, *[500] * 5) as receiver, Staged(home, webhook=receiver.url) as gate:
        for label in ("red", "green", "blue"):
            gate.show(label)
        assert [change["state"] for change in wait_for(lambda: receiver.taken)] == ["blue"]
        assert samples(gate)["edge_fsdil_webhook_dropped_total",] == 2


def test_a_long_outage_keeps_only_the_newest_changes(home, monkeypatch):
    monkeypatch.setattr(webhooks, "MOST_WAITING", 5)
    receiver = Receiver()
    with Staged(home, webhook=receiver.url) as gate:
        for number in range(100):
            gate.show(str(number))
        with receiver:
            wait_for(lambda: receiver.taken and receiver.taken[-1]["state"] == "99")
    assert len(receiver.taken) <= 6


@pytest.mark.parametrize("address", ["ftp://host/s3cret", "host/s3cret", "http://me:s3cret/x@host", "http:///s3cret"])
def test_a_wrong_webhook_is_refused_without_its_secret(home, address):
    with pytest.raises(EdgeFsdilError, match="webhook 1") as refusal:
        Staged(home, webhook=address).__enter__()
    assert "s3cret" not in str(refusal.value)


def test_metrics_name_the_view(home, tmp_path):
    with Staged(home) as gate:
        gate.show("red")
        alone = samples(gate)
    assert alone["edge_fsdil_state", "default", "default", "red", "default"] == 1
    assert [alone[(f"edge_fsdil_{name}", *["default"] * 3)] for name in ("frames_total", "version")] == [1, 1]
    assert alone["edge_fsdil_answer_age_seconds", "default", "default", "default"] >= 0
    with Staged(write_site(tmp_path / "site", {"a": "bays", "b": "bays"}, home)) as lot:
        lot.show("red", "a")
        lot.show(None, "b")
        site = samples(lot)
    assert [site["edge_fsdil_state", "yard", "bays", "red", view] for view in "ab"] == [1, 0]
    assert [site["edge_fsdil_unknown", "yard", "bays", view] for view in "ab"] == [0, 1]


def test_the_history_follows_the_site_and_the_command_reads_it(home, tmp_path, run):
    site = write_site(tmp_path / "site", {"=gate": "gate", "bin": "bin"}, home)
    assert "No state was recorded" in run("events", "--site", site).err
    with Staged(site) as yard:
        for label in ("red", "red", "blue"):
            yard.show(label)
        write_site(site, {"Door": "gate"})
        yard.show("green")
        wait_for(lambda: [event.view for event in yard.outputs.history.events() if event.ongoing] == ["Door"])

    lines = run("events", "--site", site, "--view", "door", "--since", "1h", "--json").lines
    assert [(line["view"], line["state"]) for line in lines] == [("Door", state) for state in ("red", "blue", "green")]
    assert run("events", "--home", site, "--view", "bin").out.count("  bin  ") == 2
    assert set(run("events", "--site", site, "--totals", "--json").json["Door"]) == {"red", "blue", "green"}
    assert "share" in run("events", "--site", site, "--totals").out
    assert len(list(csv.DictReader(run("events", "--site", site, "--csv").out.splitlines()))) == 5
    assert run("events", "--site", site, "--until", "1h", "--json").out == ""
    assert "'Door'" in run("events", "--site", site, "--view", "dor", expect=1).err
    assert "no classifier and no site.toml" in run("events", "--home", tmp_path / "typo", expect=1).err


def test_a_renamed_class_takes_its_past_along(home):
    with Staged(home) as gate:
        gate.show("red")
        Classifier(home).rename_class("red", "crimson")
        gate.show("crimson")
    assert [event.state for event in gate.outputs.history.events()] == ["crimson"]
