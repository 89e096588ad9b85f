"""site.toml as people write it."""

import itertools

import numpy as np
import pytest

from edge_fsdil import EdgeFsdilError, Site
from edge_fsdil.pictures.region import Quad, Region
from edge_fsdil.site.config import read_setup
from edge_fsdil.site.folder import SiteFolder
from services import Running

SITE = """\
# the yard
hold = 1
fps = 5

[cameras.yard]
source = "rtsp://127.0.0.1:9/sub"
user = "admin"
password = " p#ss/word"
fps = 2

[cameras.film]
source = "clips/a.mp4"
password = 1234
size = "1280 X 720"
rotation = 180

[views.gate]
camera = "Yard"
classifier = "gate"
region = [0.25, 0.1, 0.5, 0.8]
hold = 5

[views.bay-01]
camera = "film"
classifier = "./gate/"
region = [[0.47, 0.85], [0.58, 0.91], [0.61, 0.81], [0.47, 0.73]]
unknown_threshold = 2
"""


def setup_of(folder, text, encoding="utf-8"):
    (folder / "site.toml").write_bytes(text.encode(encoding))
    return read_setup(folder, {})


def test_every_key_arrives_and_what_is_left_out_comes_from_the_top(tmp_path):
    setup = setup_of(tmp_path, SITE)
    (yard, film), (gate, bay) = setup.cameras.values(), setup.views.values()
    assert (yard.user, yard.password, yard.fps, yard.rotation) == ("admin", " p#ss/word", 2, 0)
    assert (film.password, film.fps, film.size, film.rotation) == ("1234", 5, (1280, 720), 180)
    assert film.address.target == str(tmp_path / "clips/a.mp4")
    assert (gate.camera, gate.region, gate.hold, gate.unknown_threshold) == ("yard", Region(0.25, 0.1, 0.5, 0.8), 5, 1)
    assert (bay.region.top_left, bay.hold, bay.unknown_threshold) == ((0.47, 0.73), 1, 2)
    assert setup.homes == {"gate": tmp_path / "gate"} and setup.config.skip_unchanged == 30
    windows = setup_of(tmp_path, SITE.replace("\n", "\r\n"), "utf-8-sig")
    assert (windows.cameras, windows.views) == (setup.cameras, setup.views)


@pytest.mark.parametrize(
    "corners",
    [
        [(0.1, 0.2), (0.8, 0.1), (0.9, 0.7), (0.2, 0.9)],
        [(0.4, 0.1), (0.5, 0.1), (0.9, 0.9), (0.1, 0.9)],
        [(0.1, 0.5), (0.9, 0.2), (0.9, 0.3), (0.1, 0.6)],
    ],
)
def test_corners_in_any_order_give_one_upright_picture(corners):
    assert {Quad.parse(order) for order in itertools.permutations(corners)} == {Quad(*corners)}


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ('camera = "Yard"', 'camera = "garden"', "view 'gate'.*no camera 'garden'.*'yard', 'film'"),
        ("hold = 5", "hodl = 5", "view 'gate'.*hodl.*keys are camera"),
        ("unknown_threshold = 2", 'mqtt = "mqtt://x"', "mqtt.*above every table"),
        ("fps = 2", "fps = 0", "camera 'yard'.*fps"),
        ("rotation = 180", "rotation = 45", "camera 'film'.*rotation"),
        ("0.25, 0.1, 0.5, 0.8", "250, 100, 500, 800", "view 'gate'.*fractions"),
        ("[0.58, 0.91], ", "", "view 'bay-01'.*four corners"),
        ("[0.58, 0.91]", "[0.5, 0.8]", "view 'bay-01'.*four-sided"),
        ("[views.bay-01]", "[views.GATE]", "Another view has that name"),
        ("[views.gate]", "[[views.gate]]", "views.*have no names"),
        ("rtsp://", "ftp://", "camera 'yard'.*not a camera"),
        ("hold = 1", "roi = '0,0,1,1'", "`roi`.*under .views"),
        ('classifier = "gate"', 'classifier = ""', "view 'gate'.*name a folder"),
        ('classifier = "gate"', 'classifier = "~no-such-user/x"', "view 'gate'.*home folder that is not known"),
        ("clips/a.mp4", "~no-such-user/a.mp4", "camera 'film'.*home folder that is not known"),
        ("./gate/", "Gate", "view 'bay-01'.*'Gate'.*'gate' only by its spelling"),
        ("fps = 5", "[home_assistant]\nurl = 'p#ss'", "home_assistant.*`url`"),
        ("fps = 5", "[home_assistant]\npassword = 'p#ss'", "home_assistant.*keys are url, token"),
        ("hold = 1", "webhook = 'ftp://p#ss'", "webhook 1"),
        ('user = "admin"', "user = admin", "Cannot read.*line 7"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, told):
    with pytest.raises(EdgeFsdilError, match=told) as refusal:
        setup_of(tmp_path, SITE.replace(old, new))
    assert "p#ss" not in str(refusal.value)


def test_a_running_site_keeps_the_last_good_file(tmp_path, notices):
    setup_of(tmp_path, SITE)
    site = SiteFolder(tmp_path, {})
    good = site.setup()
    for text in ("", SITE + "[views.half"):
        (tmp_path / "site.toml").write_text(text)
        assert site.setup() is good and site.problem
    (tmp_path / "site.toml").write_text("port = 1\n" + SITE.replace("hold = 5", "hold = 7"))
    assert site.setup().views["gate"].hold == 7 and site.problem is None
    assert notices.text.count("Going on with the site") >= 2 and "port takes effect at the next start" in notices.text


def test_an_edit_keeps_comments_and_a_wrong_one_is_not_written(tmp_path):
    setup_of(tmp_path, SITE)
    (site := SiteFolder(tmp_path, {})).set_setting("token", "sesame")
    with pytest.raises(EdgeFsdilError, match="no camera 'Yard'"), site.editing() as (cameras, _):
        del cameras["yard"]
    setup = read_setup(tmp_path, {})
    assert (setup.config.token, list(setup.cameras)) == ("sesame", ["yard", "film"])
    assert "# the yard" in (tmp_path / "site.toml").read_text()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_stay_with_their_tables_and_the_file_stays_itself(tmp_path, newline):
    text = SITE.replace("[views.gate]", "# the gate\n[views.gate] # north").replace("hold = 5", "hold = 5 # slow")
    text = text.replace("[views.bay-01]", "# --- bays ---\n\n# the first\n[views.bay-01]")
    (real := tmp_path / "real.toml").write_bytes(text.replace("\n", newline).encode())
    real.chmod(0o640)
    (tmp_path / "site.toml").symlink_to(real)
    (site := SiteFolder(tmp_path, {})).change_view("gate", 'a "b"', {"hold": 6})
    text = text.replace("views.gate", 'views."a \\"b\\""').replace("hold = 5", "hold = 6")
    assert real.read_bytes().decode() == text.replace("\n", newline)
    site.remove_view('a "b"')
    assert real.read_text() == text[: text.index("# the gate")] + text[text.index("# --- bays") :]
    assert (tmp_path / "site.toml").is_symlink() and real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o600), (0o660, 0o660)])
@pytest.mark.parametrize(
    "edit",
    [
        lambda site: site.set_setting("token", "sesame"),
        lambda site: site.change_camera("yard", None, {"password": "sesame"}),
        lambda site: site.add_camera("roof", {"source": "rtsp://127.0.0.1:9/sesame"}),
    ],
)
def test_no_secret_goes_into_a_file_that_all_can_read(tmp_path, edit, before, after):
    (file := tmp_path / "site.toml").write_text('[cameras.yard]\nsource = "0"\n')
    file.chmod(before)
    (site := SiteFolder(tmp_path, {})).set_setting("hold", 1)
    assert file.stat().st_mode & 0o777 == before
    edit(site)
    assert "sesame" in file.read_text() and file.stat().st_mode & 0o777 == after


def test_serve_hides_the_secrets_that_are_there_already(tmp_path):
    (file := tmp_path / "site.toml").write_text('token = "sesame"\n')
    file.chmod(0o644)
    Running(tmp_path).close()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "text",
    [
        'cameras.yard.source = "0"\nviews.a.camera = "yard" # mine\nviews.a.classifier = "a#"',
        'cameras = {yard = {source = "0"}}\nviews = {a = {camera = "yard", classifier = "a#"}} # mine',
        '[cameras.yard]\nsource = "0"\n[views]\n# mine\na = {camera = "yard", classifier = "a#"}',
    ],
)
def test_dotted_keys_and_inline_tables_can_be_edited(tmp_path, text):
    setup_of(tmp_path, text)
    (site := SiteFolder(tmp_path, {})).change_view("a", "b", {"region": [0, 0, 0.5, 0.5]})
    site.add_views("yard", "a#", [("c", None)])
    assert [(view.name, view.region) for view in site.setup().views.values()] == [("b", (0, 0, 0.5, 0.5)), ("c", None)]
    assert (tmp_path / "site.toml").read_text().count("#") == 3


def test_no_edit_replaces_one_that_it_has_not_seen(tmp_path):
    setup_of(tmp_path, SITE)
    site, file = SiteFolder(tmp_path, {}), tmp_path / "site.toml"
    with pytest.raises(EdgeFsdilError, match="someone else"), site.editing() as (_, views):
        del views["gate"]
        file.write_text(SITE + "# by hand\n")
    assert file.read_text() == SITE + "# by hand\n"
    for spoil in (lambda: file.write_text(""), file.unlink):
        spoil()
        with pytest.raises(EdgeFsdilError, match="missing or empty"):
            site.add_camera("new", {"source": "0"})


def test_regions_turn_with_their_camera(tmp_path):
    before = setup_of(tmp_path, SITE.replace("0.25, 0.1, 0.5, 0.8", "0.1, 0.2, 0.3, 0.4")).views
    (site := SiteFolder(tmp_path, {})).change_camera("yard", None, {"rotation": 90})
    pixels = np.random.default_rng(0).integers(0, 255, (20, 40, 3), np.uint8)
    left, top, right, bottom = site.setup().views["gate"].region.box(20, 40)
    assert (np.rot90(pixels, -1)[top:bottom, left:right] == np.rot90(pixels[4:12, 4:16], -1)).all()
    for camera, rotation in (("yard", None), ("film", 90), ("film", 180)):
        site.change_camera(camera, None, {"rotation": rotation})
    assert site.setup().views == before


def test_an_empty_home_hands_its_settings_to_the_site(tmp_path):
    (tmp_path / "config.toml").write_text('token = "sesame"\ncamera = 2\nroi = "0,0,0.5,0.5"\n')
    with SiteFolder(tmp_path, {}).editing():
        pass
    setup = read_setup(tmp_path, {})
    assert (setup.config.token, [camera.address.target for camera in setup.cameras.values()]) == ("sesame", ["2"])


def test_status_names_everything_and_no_password(tmp_path, run):
    with pytest.raises(EdgeFsdilError, match=r"no site\.toml"):
        Site(tmp_path)
    setup_of(tmp_path, SITE.replace("rtsp://", "rtsp://me:hunter2@"))
    told = run("status", "--site", tmp_path, "--json")
    assert told.json["cameras"]["yard"]["views"] == ["gate"]
    assert told.json["views"]["gate"]["region"] == [0.25, 0.1, 0.5, 0.8]
    assert told.json["classifiers"]["gate"].items() >= {"views": ["gate", "bay-01"], "status": None}.items()
    shown = run("status", "--site", tmp_path).out
    assert "bay-01" in shown and "hunter2" not in shown + told.out and "p#ss" not in shown + told.out
