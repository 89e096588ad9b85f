"""Nothing is lost: not to a power cut, a full disk, a race, damage or the years."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.classifier import classifier as following
from edge_fsdil.core import files
from edge_fsdil.learning.edits import child_of
from edge_fsdil.versions import file as version_file
from edge_fsdil.versions.file import encode_in_parts, encode_version, is_coherent, read_summary, read_version
from edge_fsdil.versions.store import KEPT_VERSIONS, Home
from edge_fsdil.versions.version import Origin
from pictures import contents, picture, shots

FIXTURES = Path(__file__).parent / "fixtures"
FIXTURE = FIXTURES / "format-1"


def add_child(home, activate=True, action="test", **origin):
    with home.changing():
        version = home.store(replace(child_of(home.active(), action), origin=Origin(action, **origin)))
        return (home.point_at(version) if activate else version).number


def ranked(probabilities):
    return sorted(probabilities, key=probabilities.get)


def flip_format(path):
    data = path.read_bytes()
    flipped = re.sub(rb'"format":"(\d)"', lambda found: b'"format":"%d"' % (int(found[1]) ^ 1), data, count=1)
    assert flipped != data
    path.write_bytes(flipped)


def killed_at(line, work):
    """Run `work` in a child that gets SIGKILL at the store's `line`-th executed line; False if it got through."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside other threads
        child = os.fork()
    if child == 0:
        lines, seen = itertools.count(1), set()

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("core/files.py", "versions/store.py")):
                return None
            # Files are written in files.py, so the store's own lines, many of them in loops, count once each.
            is_new = frame.f_code.co_filename.endswith("files.py") or frame.f_lineno not in seen
            if event == "line" and frame.f_code.co_filename.endswith("store.py"):
                seen.add(frame.f_lineno)
            if event == "line" and is_new and next(lines) == line:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        try:
            sys.settrace(trace)
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("is_first", [False, True])
def test_kill_9_at_every_line_of_a_write(home, tmp_path, is_first):
    version, seen = Home(home).active(), set()
    for line in itertools.count(1):
        copy = Home(tmp_path / "copy" if is_first else shutil.copytree(home, tmp_path / "copy"))
        was_killed = killed_at(line, lambda copy=copy: copy.start(version) if is_first else add_child(copy))
        seen.add(copy.active().number if copy.exists() else None)
        if not copy.exists():
            copy.start(version)
        assert add_child(copy) == copy.active().number, "a stale lock or leftover blocks the next write"
        assert not list(copy.path.rglob(".partial*"))
        shutil.rmtree(copy.path)
        if not was_killed:
            break
    assert line > 40 and seen == ({None, 1} if is_first else {1, 2})


def test_the_version_and_its_folder_are_synced_before_the_pointer_moves(home, monkeypatch):
    events, replace_file = [], Path.replace
    monkeypatch.setattr(files, "sync", lambda path: events.append(f"sync {'file' if path.is_file() else path.name}"))
    monkeypatch.setattr(
        Path, "replace", lambda self, target: events.append(f"move {target.name}") or replace_file(self, target)
    )
    add_child(Home(home))
    assert events == [
        "sync file",
        "move 000002.safetensors",
        "sync versions",
        "sync file",
        "move active.json",
        "sync home",
        "sync file",
        "move active.json.copy",
        "sync home",
    ]


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_full_disk(home, monkeypatch, failing_write):
    writes, write = itertools.count(1), Path.write_bytes

    def fill_up(path, content):
        if next(writes) < failing_write:
            return write(path, content)
        write(path, content[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(EdgeFsdilError, match=r"No space left.*Free some space"):
        Classifier(home).learn("night", shots("night", 2), method="lda")
    assert Classifier(home).status().version == 1 and not list(home.rglob(".partial*"))
    assert Home(home).numbers() == [0, 1]


def test_a_read_only_home_classifies_and_refuses_to_learn_before_training(home, monkeypatch):
    """Permissions do not bind root, so the file system's refusal is played here."""
    open_file, before = os.open, contents(home)

    def read_only(path, flags, *rest, **options):
        if str(path).startswith(str(home)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_file(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only)
    assert Classifier(home).predict(picture("red")).label == "red"
    with pytest.raises(EdgeFsdilError, match="Read-only"):
        Classifier(home).learn("night", shots("night", 2), progress=lambda *_: pytest.fail("it began"))
    assert contents(home) == before


@pytest.mark.parametrize("rival", ["learn", "rollback"])
def test_a_learn_that_was_overtaken_is_stored_but_not_activated(home, rival):
    pending = [
        lambda: (
            Classifier(home).rollback()
            if rival == "rollback"
            else Classifier(home).learn("fog", shots("night", 2), method="lda")
        )
    ]
    result = Classifier(home).learn(
        "night", shots("night", 2), method="lda", force=True, progress=lambda *_: pending and pending.pop()()
    )
    assert not result.activated and "no longer the active" in result.objections[-1]
    assert Classifier(home).status().domains == ([] if rival == "rollback" else ["day", "fog"])
    assert Classifier(home).rollback(result.version).domains == ["day", "night"]


def test_processes_that_write_at_once_lose_no_version(home, spawn):
    writers = [spawn("classes", "rename", name, name.upper(), "--home", home) for name in ("red", "green", "blue")]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert Home(home).numbers() == [0, 1, 2, 3, 4] and Home(home).active().class_names == ["RED", "GREEN", "BLUE"]


def test_the_clock_orders_nothing(home):
    store = Home(home)
    for created in ("2099-01-01T00:00:00+00:00", "1970-01-01T00:00:00+00:00"):
        number = add_child(store, created=created)
    os.utime(store.version_path(number), (0, 0))
    assert Classifier(home).status().version == 3 and Classifier(home).rollback().version == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"green", b"greed"),
    ],
)
def test_a_damaged_newest_version_is_reported_and_the_last_good_one_runs(home, run, folders, damage):
    path = Home(home).version_path(add_child(Home(home)))
    path.write_bytes(damage(path.read_bytes()))
    outcome = run("infer", folders / "day/test/red/0.png", "--home", home, "--json")
    assert (outcome.json["version"], outcome.json["label"]) == (1, "red") and "Version 2 is damaged" in outcome.err
    assert run("status", "--home", home, "--json").json["damaged_version"] == 2
    assert [row["damaged"] for row in run("history", "--home", home, "--json").json["versions"]] == [False, False, True]
    assert Classifier(home).learn("night", shots("night", 2), method="lda").activated


@pytest.mark.parametrize("foreign_number", [0, 62])
def test_a_version_copied_in_under_another_number_is_refused(home, run, foreign_number):
    store = Home(home)
    store.version_path(3).write_bytes(encode_version(replace(store.active(), number=foreign_number)))
    assert f"holds version {foreign_number}" in run("rollback", 3, "--home", home, expect=1).err
    assert [(info.version, info.damaged) for info in Classifier(home).history()] == [(0, False), (1, False), (3, True)]
    store.pointer_path.unlink()
    assert Classifier(home).status().version == 1 and Classifier(home).rename_class("red", "rot").version == 4


@pytest.mark.parametrize("way_back", [[], [0], [61, 60]])
def test_with_a_pointer_to_nothing_the_newest_good_version_runs(home, way_back):
    store = Home(home)
    add_child(store)
    add_child(store, activate=False, objections=("It looks swapped.",))
    store.pointer_path.write_bytes(msgspec.json.encode({"format": 1, "version": 62, "way_back": way_back}))
    status = Classifier(home).status()
    assert (status.version, status.damaged_version) == (2, 62)
    assert Classifier(home).rollback().version == 1


@pytest.mark.parametrize("flipped", [0, 1])
def test_a_flipped_format_bit_damages_that_version_alone(home, tmp_path, flipped):
    classifier = Classifier(home)
    classifier.save(tmp_path / "saved")
    add_child(Home(home))
    flip_format(Home(home).version_path(flipped))
    assert classifier.rename_class("red", "rot").version == 3
    assert Classifier.load(home, tmp_path / "saved").status().version == 4
    assert [info.version for info in classifier.history() if info.damaged] == [flipped]
    assert [classifier.rollback().version for _ in range(3)] == [3, 2, 1 - flipped]


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_passing_read_error_is_tried_again(home, monkeypatch, notices, failures):
    monkeypatch.setattr(following, "RETRY_SECONDS", 0)
    classifier, open_file, left = Classifier(home), version_file.safe_open, [failures]
    newest = Home(home).version_path(add_child(Home(home)))

    def unsteady(path, *rest):
        left[0] -= path == newest
        if path == newest and left[0] >= 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open_file(path, *rest)

    monkeypatch.setattr(version_file, "safe_open", unsteady)
    assert classifier.predict(picture("red")).version == (2 if failures == 1 else 1)
    left[0] = 0
    assert classifier.predict(picture("red")).version == 2 and "damaged" not in notices.text


def test_pruning_keeps_lessons_before_corrections(home):
    store = Home(home)
    lessons = [add_child(store, action="learn", images=8) for _ in range(KEPT_VERSIONS + 1)]
    before_last = add_child(store, action="correct", images=1)
    lessons.append(add_child(store, action="learn", images=8))
    small = [
        add_child(store, action=action, images=1 - index)
        for _ in range(12)
        for index, action in enumerate(("correct", "rename class"))
    ]
    assert store.numbers() == sorted([0, 1, before_last, *lessons[-KEPT_VERSIONS:], *small[-KEPT_VERSIONS - 1 :]])
    way_back = [Classifier(home).rollback().version for _ in range(KEPT_VERSIONS + 2)]
    assert way_back[-2:] == [lessons[-1], before_last]


@pytest.mark.parametrize(
    "target",
    [
        "config.toml",
        "active.json",
        "versions/000001.safetensors",
        "versions/000007.safetensors",
        "../site.toml",
        "../events",
    ],
)
def test_save_never_writes_over_a_home_or_a_site(home, tmp_path, run, target):
    (tmp_path / "site.toml").write_text("# mine")
    (tmp_path / "events").write_text("a history")
    (tmp_path / "link").symlink_to(home)
    before = contents(tmp_path)
    for path in (home / target, tmp_path / "link" / target):
        assert "keeps its own files" in run("save", path, "--home", home, expect=1).err
    assert contents(tmp_path) == before
    for _ in ("new", "over the earlier one"):
        assert "leaves out the settings" in run("save", home / "backup.fsdil", "--home", home).out


def test_a_home_in_a_shared_folder_leaves_the_rest_alone(tmp_path):
    theirs = tmp_path / "downloads" / ".partial-film"
    theirs.parent.mkdir()
    theirs.touch()
    tmp_path.chmod(0o755)
    Home(tmp_path).start(read_version(FIXTURE / "versions/000000.safetensors"))
    assert theirs.exists() and tmp_path.stat().st_mode & 0o777 == 0o755
    assert (tmp_path / "versions").stat().st_mode & 0o777 == 0o700


def test_a_change_leaves_the_scratch_file_of_another_writer_alone(home):
    with files.replacing(home / "backup.fsdil") as partial:
        partial.write_bytes(b"whole")
        add_child(Home(home))
    assert (home / "backup.fsdil").read_bytes() == b"whole"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\0" * 30)])
def test_a_damaged_pointer_undoes_no_rollback_and_the_next_change_mends_it(home, run, damage):
    add_child(Home(home))
    Classifier(home).rollback()
    damage(home / "active.json")
    status = run("status", "--home", home, "--json")
    assert status.json["version"] == 1 and status.err.count("active.json is missing or damaged") == 1
    Classifier(home).pin(2, True)
    assert json.loads((home / "active.json").read_text())["version"] == 1
    for path in home.glob("active.json*"):
        damage(path)
    status = run("status", "--home", home, "--json")
    assert status.json["version"] == 2 and "even if you had rolled it back" in status.err
    assert Classifier(home).rollback().version == 1


@pytest.mark.parametrize(
    "command",
    [
        ("status",),
        ("rollback",),
        ("roi", "clear"),
        ("classes", "remove", "red"),
        ("load", FIXTURE / "versions/000001.safetensors"),
    ],
)
def test_a_home_from_a_newer_format_is_refused_by_name_and_untouched(home, run, command):
    (home / "active.json").write_text('{"format": 9, "something": "else"}')
    before = contents(home)
    assert "format 9" in run(*command, "--home", home, expect=1).err
    assert contents(home) == before


def test_a_month_of_daily_learning_stores_each_lesson_once(home):
    classifier = Classifier(home)
    for day in range(31):
        classifier.learn(f"day {day}", shots("day", 2, first_seed=2 * day), method="lda", force=True)
    classifier.save(home.parent / "saved")
    assert sum(map(len, contents(home).values())) < 1.3 * (home.parent / "saved").stat().st_size
    assert len(classifier.status().domains) == 32
    for _ in range(KEPT_VERSIONS):
        classifier.rollback()
    assert classifier.status().version == 32 - KEPT_VERSIONS


class Operations(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.home = Home(self.folder.name)
        self.home.start(read_version(FIXTURE / "versions/000000.safetensors"))
        self.active, self.parents = 0, {0: None}

    @rule(count=st.integers(1, 8), activate=st.booleans())
    def learn(self, count, activate):
        for _ in range(count):
            way_back = self.home.pointer().way_back[: KEPT_VERSIONS - 1]
            number = add_child(self.home, activate)
            assert number not in self.parents and set(way_back) <= set(self.home.numbers())
            self.parents[number] = self.active
            self.active = number if activate else self.active

    @rule()
    def go_back(self):
        if self.parents[self.active] in self.home.numbers():
            self.home.activate(self.home.previous)
            self.active = self.parents[self.active]

    @rule(choice=st.integers(0, 100))
    def jump(self, choice):
        self.active = self.home.numbers()[choice % len(self.home.numbers())]
        self.home.activate(lambda: self.active)

    @invariant()
    def opens_on_the_right_version_and_stays_small(self):
        assert self.home.active().number == self.active
        assert len(self.home.numbers()) <= 2 * KEPT_VERSIONS + 2

    def teardown(self):
        self.folder.cleanup()


TestOperations = Operations.TestCase
TestOperations.settings = settings(
    max_examples=12, stateful_step_count=12, deadline=None, derandomize=True, database=None
)


@pytest.mark.parametrize(
    ("format", "edits"), [(1, ["rename class"]), *((each, ["correct", "rename class"]) for each in (2, 3, 4))]
)
def test_a_home_of_each_format_opens_whole(tmp_path, monkeypatch, run, format, edits):
    """Every later release must pass this without a fixture being rewritten."""
    fixture, actions = FIXTURES / f"format-{format}", ["init", "learn", "learn", *edits]
    home = shutil.copytree(fixture, tmp_path / "home")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    loaded = Classifier.load(tmp_path / "from file", fixture / "saved.fsdil")  # also brings the backbone
    classifier = Classifier(home)
    status = classifier.status()
    assert (status.version, status.classes) == (len(actions) - 1, ["red", "green", "夜/#"])
    assert (status.domains, status.roi) == (["day", "night"], [0, 0, 1, 0.9])
    assert [(info.action, info.damaged) for info in classifier.history()] == [(action, False) for action in actions]
    expected = msgspec.json.decode((fixture / "expected.json").read_bytes())
    for opened in (classifier, loaded):
        assert ranked(opened.predict(fixture / "probe.png").probabilities) == ranked(expected)
    assert contents(home).keys() == {home / path.relative_to(fixture) for path in contents(fixture)}, "it was only read"
    assert classifier.learn("dusk", shots("night", 2, ["red", "green"]), epochs=1, force=True).activated
    assert classifier.correct(fixture / "probe.png", "red").fixed
    assert ("--afresh" in run("status", "--home", home).out) == classifier.status().old_readout == (format == 1)
    assert classifier.learn("day", shots("day", 2, ["red", "green"]), method="lda", afresh=True).activated
    assert not classifier.status().old_readout
    classifier.rollback(status.version)
    assert (
        classifier.predict(fixture / "probe.png").probabilities == loaded.predict(fixture / "probe.png").probabilities
    )


def test_a_home_of_format_4_loses_no_field_and_answers_as_it_did(tmp_path, monkeypatch):
    """A field under another name would silently get its default, so each version must be written back as it is."""

    def manifest(content):
        return json.loads(json.loads(content[8:])["__metadata__"]["manifest"])

    home = Home(shutil.copytree(fixture := FIXTURES / "format-4", tmp_path / "home"))
    for number in home.numbers():
        written, _ = encode_in_parts(home.read(number))
        assert manifest(written) == manifest(home.version_path(number).read_bytes())
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    loaded = Classifier.load(tmp_path / "from file", fixture / "saved.fsdil", precision="fp32")
    expected = json.loads((fixture / "expected.json").read_bytes())
    for opened in (Classifier(home.path, precision="fp32"), loaded):
        assert opened.predict(fixture / "probe.png").probabilities == pytest.approx(expected, rel=0.01)
        assert opened.predict(picture("yellow")).label == "red" and len(opened.corrections()) == 1


@pytest.mark.parametrize("format", [1, 2, 3])
def test_the_first_change_takes_the_telling_axes_out_of_every_older_version(tmp_path, format):
    home = Home(shutil.copytree(FIXTURES / f"format-{format}", tmp_path / "home"))
    home.pin(0, True)
    assert home.pointer().format == 4
    for number in home.numbers():
        assert not safetensors.numpy.load_file(home.version_path(number)) and is_coherent(version := home.read(number))
        assert all(len(lesson.axes) <= (lesson.counts - 1).sum() / 3 for lesson in version.lessons)


def test_a_correction_of_format_3_holds_and_can_be_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    loaded = Classifier.load(tmp_path / "from file", FIXTURES / "format-3/saved.fsdil")
    classifier = Classifier(shutil.copytree(FIXTURES / "format-3", tmp_path / "home"))
    for opened in (classifier, loaded):
        assert opened.predict(picture("yellow")).label == "red"
        assert opened.learn("day", shots("day", 2, ["red", "green"], 9), force=True).activated
        assert opened.predict(picture("yellow")).label == "red"
        [correction], near = opened.corrections(), opened.predict(picture("yellow")).novelty
        opened.drop_correction(correction.version)
        assert opened.predict(picture("yellow")).novelty > 2 * near and (correction.version == 3 or opened is loaded)


def test_a_damaged_part_damages_the_versions_that_share_it_until_a_backup_brings_it_back(home, tmp_path):
    (classifier := Classifier(home)).learn("night", shots("night", 3), method="lda")
    classifier.save(tmp_path / "backup")
    part = home / "versions" / f"{read_summary(Home(home).version_path(2)).parts['lessons.1']}.part"
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    assert (Classifier(home).status().version, Classifier(home).status().damaged_version) == (1, 2)
    assert not any(info.damaged for info in Classifier.load(home, tmp_path / "backup").history())


def test_the_parts_of_pruned_versions_go(home):
    (classifier := Classifier(home)).correct(picture("yellow"), "red")
    part = home / "versions" / f"{read_summary(Home(home).version_path(2)).parts['corrections.0']}.part"
    classifier.rollback(1)
    assert [add_child(Home(home)) and part.exists() for _ in range(KEPT_VERSIONS)][-2:] == [True, False]


def test_save_and_load_move_a_version_and_can_be_undone(home, tmp_path, run):
    classifier, file = Classifier(home), tmp_path / "gate.fsdil"
    classifier.set_region("0,0,1,0.9")
    classifier.learn("night", shots("night", 2), method="lda")
    run("save", file, "--home", home)
    assert file.stat().st_mode & 0o777 == 0o600
    assert run("load", file, "--home", tmp_path / "other", "--json").json["roi"] == [0, 0, 1, 0.9]
    assert Classifier(tmp_path / "other").predict(picture("red")) == classifier.predict(picture("red"))
    classifier.rollback(1)
    assert run("load", file, "--home", home, "--json").json["version"] == 3
    assert classifier.rollback().version == 1


def test_a_backup_rescues_a_home_with_no_good_version(home, tmp_path):
    Classifier(home).save(tmp_path / "backup")
    for path in (home / "versions").iterdir():
        path.write_bytes(b"")
    assert Classifier.load(home, tmp_path / "backup").predict(picture("red")).label == "red"


def test_load_refuses_what_does_not_fit(home, tmp_path):
    version, file = Home(home).active(), tmp_path / "file"
    tensors = {"x": np.zeros(1, np.float32)}
    cases = {
        "do not fit": encode_version(replace(version, own_head=replace(version.own_head, bias=np.zeros(9)))),
        "other weights": (FIXTURE / "saved.fsdil").read_bytes(),
        r"backbone in .* is damaged": encode_version(version, tensors),
        "format 7": safetensors.numpy.save(tensors, {"format": "7"}),
    }
    before = contents(home)
    for cause, content in cases.items():
        file.write_bytes(content)
        with pytest.raises(EdgeFsdilError, match=cause):
            Classifier.load(home, file)
    assert contents(home) == before
