"""A site's file, and what it says at one moment: settings, cameras and views.

The file is site.toml, or a config.toml. One that names no view is flat: the settings `camera`, `roi` and the like
then stand for a camera and a view named `default`, whose classifier lives in the site's own folder.
Flags override EDGE_FSDIL_* variables, and those the file.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import httpx
import msgspec
from msgspec import Meta

from edge_fsdil.answering import Demands
from edge_fsdil.cameras.address import CameraAddress, CameraSettings, HomeAssistant
from edge_fsdil.cameras.scene import Scene, landmarks_file
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_CAMERAS, MAX_VIEWS
from edge_fsdil.core.names import find_name, name_key, quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE, expanded
from edge_fsdil.pictures.crops import Crop, Cut, fine_jpeg
from edge_fsdil.pictures.frame import TORN, WAY_OUT, Frame
from edge_fsdil.pictures.region import Area, parse_area, within
from edge_fsdil.site import rules
from edge_fsdil.site.rules import VIEW_RULES, Meter, Rate, Rotation, Seconds, Text, Threshold, Timeout, ViewRules
from edge_fsdil.site.toml_text import SINGLE_TABLE, TABLES, read_toml
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import outline
from edge_fsdil.workbench.framing import Framing

DEFAULT_NAME = "default"  # of a flat file's camera and view, and of the classifier in the site's own folder
# A flat file's settings, and the table and key that each stands for.
FLAT_KEYS = {
    "camera": ("cameras", "source"),
    "camera_user": ("cameras", "user"),
    "camera_password": ("cameras", "password"),
    "camera_token": ("cameras", "token"),
    "roi": ("views", "region"),
    **{key: ("views", key) for key in VIEW_RULES},
}
_DETAIL_SIZE = 640

EngineName = Literal["auto", "tensorrt", "openvino", "onnxruntime", "torch"]
Precision = Literal["auto", "fp32", "fp16", "bf16", "int8"]


class Config(ViewRules, frozen=True):
    camera: str | int | None = None
    camera_user: Text | None = None
    camera_password: Text | None = None
    camera_token: Text | None = None
    camera_size: str | list[int] | None = None
    camera_rate: Rate | None = None
    rotation: Rotation = 0
    fps: Rate | None = None
    roi: str | list[Any] | None = None
    engine: EngineName = "auto"
    precision: Precision = "auto"
    device_config: str | None = None
    camera_warmup: Seconds = 2.0
    camera_timeout: Timeout = 3.0
    hold: Seconds | None = None  # None: as in states.py
    skip_unchanged: Seconds = 30.0  # for which an unchanged view keeps its answer
    unknown_threshold: Threshold = 1.0
    drift_after: Seconds = 300.0
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8321
    token: str | None = None
    allowed_hosts: str = ""
    allowed_frames: str = ""
    plain_http: bool = False
    unsure_frames: Annotated[int, Meta(ge=0, le=500)] = 8
    name: str | None = None
    mqtt: str | None = None
    mqtt_password: str | None = None
    mqtt_ca: str | None = None
    mqtt_teach: bool = False  # whether commands over MQTT may correct a view or set a reading
    fleet: str | None = None
    adopt: bool = False
    discovery_prefix: str = "homeassistant"
    webhook: str | list[str] | None = None
    history_days: Annotated[float, Meta(ge=0, le=3_650)] = 30.0
    history_mb: Annotated[float, Meta(ge=1, le=100_000)] = 50.0

    def __post_init__(self) -> None:
        if self.roi:
            parse_area(self.roi)
        _parse_size(self.camera_size)
        self.framers()

    def framers(self) -> list[str]:
        """The sites that may show the page in a frame."""
        origins = [each.rstrip("/") for each in self.allowed_frames.replace(",", " ").split()]
        if not all(re.fullmatch(r"(?a)https?://[\w.-]+(:\d+)?", origin) for origin in origins):
            raise ValueError("`allowed_frames` takes addresses with no path, such as https://dashboard.local:8123")
        return origins

    def webhooks(self) -> list[httpx.URL]:
        addresses = []
        for number, text in enumerate([self.webhook] if isinstance(self.webhook, str) else self.webhook or [], 1):
            if address := _web_address(text):
                addresses.append(address)
            elif text.strip():  # not quoted, since it may hold a secret anywhere
                raise EdgeFsdilError(
                    f"The address of webhook {number} is not understood.",
                    "Write http[s]://[user:password@]host[:port]/path, with # / ? in a password as %23 %2F %3F.",
                )
        return list(dict.fromkeys(addresses))


class UnknownNameError(EdgeFsdilError):
    pass


class View(ViewRules, frozen=True, kw_only=True):
    name: str
    camera: str
    classifier: str
    home: Path
    rotation: int  # its camera's
    region: Area | None
    hold: float | None  # None: as in states.py
    unknown_threshold: float
    on_class: str | None = None
    first_region: Area | None = None  # where its region lay before it moved along with the camera

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def demands(self) -> Demands:
        return Demands(self.unknown_threshold, self.least_confidence)

    @property
    def taught_region(self) -> Area | None:
        """By which lessons and shots know it."""
        return self.first_region or self.region

    def crop(self, frame: Frame, cut: Cut) -> Crop:
        """The camera has turned the frame already."""
        pixels = frame.pixels.crop(within(self.region, cut.part), cut.size)
        return Crop(pixels, self.name, self.taught_region, frame.time, cut.part)

    def doubt_about(self, frame: Frame, cut: Cut) -> str | None:
        return frame.doubt_about(within(self.region, cut.part))

    def shot(self, frame: Frame, cut: Cut, with_detail: bool = False, source: str | None = None) -> Crop:
        """A crop to learn from."""
        if doubt := self.doubt_about(frame, cut):
            raise EdgeFsdilError(
                f"Nothing can be learned from {source or 'this picture'}, since {doubt}.",
                "Use another picture." if doubt == TORN else WAY_OUT,
            )
        size = min(_DETAIL_SIZE, max(frame.pixels.size))
        detail = fine_jpeg(frame.pixels.crop(self.region, size)) if with_detail else None
        return self.crop(frame, cut)._replace(detail=detail)


class Sight(NamedTuple):
    """How a classifier sees the pictures that it is handed."""

    framing: Framing
    demands: Demands
    view: View | None  # None if several views cut their pictures differently, and none was named


@dataclass(frozen=True, eq=False)
class Setup:
    file: Path
    config: Config
    cameras: dict[str, CameraSettings]
    views: dict[str, View]
    is_flat: bool  # the file names no view
    readings: dict[str, Meter]
    home_assistant: HomeAssistant
    _sights: dict[tuple[Path, str | None], Sight] = field(default_factory=dict, init=False)
    _scenes: dict[str, Scene] = field(default_factory=dict, init=False)  # by camera, for all of its views' sights

    @cached_property
    def homes(self) -> dict[str, Path]:
        """By classifier."""
        return {view.classifier: view.home for view in self.views.values()}

    def views_of(self, camera: str) -> list[View]:
        return [view for view in self.views.values() if view.camera == camera]

    def views_using(self, home: Path) -> list[View]:
        return [view for view in self.views.values() if view.home == home]

    def is_only_view(self, view: View) -> bool:
        return len(self.views_using(view.home)) == 1

    def scene(self, camera: str) -> Scene:
        regions = [view.region for view in self.views_of(camera) if view.region]
        return Scene(landmarks_file(self.file.parent, camera), self.cameras[camera], regions)

    def view(self, name: str | None) -> View:
        return self.views[choose_name(name, self.views, "view")]

    def sight(self, home: Path, view: str | None = None) -> Sight:
        """That of the view named, or what all of the classifier's have in common."""
        if (home, view) not in self._sights:
            self._sights[home, view] = self._sight(home, self.views_using(home) if view is None else [self.view(view)])
        return self._sights[home, view]

    def _sight(self, home: Path, views: list[View]) -> Sight:
        watched = frozenset(outline(each.taught_region) for each in self.views_using(home))
        usual = Demands(self.config.unknown_threshold)
        if len({(each.region, each.rotation) for each in views}) != 1:  # pictures then come cut out already
            return Sight(Framing(watched=watched if len(watched) > 1 else watched | {()}), usual, None)
        view, demands = views[0], views[0].demands
        if any(each.unknown_threshold != view.unknown_threshold for each in views):
            demands = demands._replace(unknown_threshold=usual.unknown_threshold)
        if any(each.least_confidence != view.least_confidence for each in views):
            demands = demands._replace(least_confidence={})
        scene = self._scenes.get(view.camera) or self._scenes.setdefault(view.camera, self.scene(view.camera))
        return Sight(Framing(view.region, view.rotation, watched, scene, view.first_region), demands, view)


def choose_name(name: str | None, known: Collection[str], kind: str) -> str:
    """The name may be left out when there is only one."""
    if name is not None:
        try:
            return name if name in known else find_name(name, known, kind)
        except EdgeFsdilError as error:
            raise UnknownNameError(error.cause, error.next_step) from None
    if not known:
        raise EdgeFsdilError(
            f"This site has no {kind} yet.", "Add one on the page of `edge-fsdil serve`, or in site.toml."
        )
    if len(known) > 1:
        raise EdgeFsdilError(
            f"This site has {len(known)} {kind}s.", f"Name the {kind} (--{kind}): one of {quoted(known)}."
        )
    return next(iter(known))


def read_setup(folder: Path, flags: dict[str, Any], needs_view: bool = False) -> Setup:
    """With `needs_view`, the file is taken for a flat one even though the folder has no classifier yet."""
    has_classifier, file, older = Home(folder).exists(), folder / SITE_FILE, folder / CONFIG_FILE
    stored, needs_view = read_toml(file), needs_view or has_classifier
    is_older = has_classifier and older.exists() if file.exists() else needs_view or older.exists()
    if is_older and not stored.get("views"):
        file, stored = older, read_toml(older)
    return parse_setup(stored, file, flags, needs_view)


def parse_setup(stored: dict[str, Any], file: Path, flags: dict[str, Any], needs_view: bool) -> Setup:
    settings = {key: value for key, value in stored.items() if key not in TABLES}
    for key in FLAT_KEYS.keys() & settings.keys() if stored.get("views") else ():
        table, own_key = FLAT_KEYS[key]
        raise EdgeFsdilError(f"`{key}` in {file} is no setting of a site.", f"Write `{own_key}` under [{table}.NAME].")
    config = _layered(settings, file, flags)
    config.webhooks()  # a wrong one makes the file wrong now, and not only at the next start
    with rules.blaming("table", SINGLE_TABLE, file):
        home_assistant = _home_assistant(rules.converted(stored.get(SINGLE_TABLE, {}), HomeAssistant))
    camera_tables = rules.named_tables(stored, "camera", MAX_CAMERAS, file)
    view_tables = rules.named_tables(stored, "view", MAX_VIEWS, file)
    if is_flat := needs_view and not view_tables:
        own_cameras = camera_tables if config.camera is None else {}
        camera_tables, view_tables = as_tables(msgspec.structs.asdict(config), own_cameras)

    cameras, views, meters = {}, {}, {}
    for name, written in camera_tables.items():
        with rules.blaming("camera", name, file):
            own = rules.converted(written, rules.CameraTable)
            cameras[name] = _camera_settings(own, config, file.parent, home_assistant)
    moved = {name: Scene(landmarks_file(file.parent, name), own).moved_regions for name, own in cameras.items()}
    classifiers = {file.parent.resolve(): DEFAULT_NAME}  # however a home's path is spelled, it is one classifier
    spellings: dict[str, Path] = {}
    for name, written in view_tables.items():
        with rules.blaming("view", name, file):
            view = rules.converted(written, rules.ViewTable)
            if not (classifier := str(view.classifier).strip()) or "\0" in classifier:
                raise EdgeFsdilError("`classifier` must name a folder.", 'Write its name, such as "gate".')
            home = (file.parent / expanded(classifier)).resolve()
            alike = spellings.setdefault(name_key(str(home)), home)
            if alike != home and not (alike.exists() and home.exists()):
                raise EdgeFsdilError(
                    f"Its classifier {classifier!r} is another than {classifiers[alike]!r} only by its spelling.",
                    "Spell them alike, or give one another name.",
                )
            camera = choose_name(str(view.camera), cameras, "camera")
            region = None if view.region is None else parse_area(view.region)
            views[name] = View(
                name=name,
                camera=camera,
                classifier=classifiers.setdefault(home, classifier),
                home=home,
                rotation=cameras[camera].rotation,
                region=region,
                hold=config.hold if view.hold is None else view.hold,
                unknown_threshold=view.unknown_threshold or config.unknown_threshold,
                first_region=region and moved[camera].get(region),
                **view.rules(),
            )
    for name, written in rules.named_tables(stored, "reading", MAX_VIEWS, file).items():
        with rules.blaming("reading", name, file):
            meter = rules.converted(written, Meter)
            meters[name] = meter.checked(name, [choose_name(view, views, "view") for view in meter.views])
    return Setup(file, config, cameras, views, is_flat, meters, home_assistant)


def as_tables(settings: dict[str, Any], cameras: rules.Tables) -> tuple[rules.Tables, rules.Tables]:
    """The cameras and views of a flat file. Its view watches the setting `camera`, or else the first of `cameras`."""
    camera, view = dict[str, Any](), dict[str, Any]()
    for key, (kind, own_key) in FLAT_KEYS.items():
        if settings.get(key) is not None:
            (camera if kind == "cameras" else view)[own_key] = settings[key]
    if region := view.pop("region", None):
        view["region"] = list(parse_area(region))
    if "source" in camera or not cameras:
        cameras = cameras | {DEFAULT_NAME: camera | {"source": CameraAddress.parse(camera.get("source") or 0).target}}
    watched = DEFAULT_NAME if "source" in camera else next(iter(cameras))
    return cameras, {DEFAULT_NAME: {"camera": watched, "classifier": "."} | view}


def _home_assistant(table: HomeAssistant) -> HomeAssistant:
    url, token = ((text or "").strip() or None for text in (table.url, table.token))
    if url and not _web_address(url):
        raise EdgeFsdilError("Its `url` is not understood.", "Write it as http://homeassistant.local:8123.")
    return HomeAssistant(url and url.rstrip("/"), token)


def _web_address(text: str) -> httpx.URL | None:
    try:
        address = httpx.URL(text.strip())
        is_usable = address.scheme in ("http", "https") and address.host and (address.port or 0) < 65_536
    except (httpx.InvalidURL, UnicodeError):
        return None
    return address if is_usable else None


def _camera_settings(
    camera: rules.CameraTable, config: Config, folder: Path, home_assistant: HomeAssistant
) -> CameraSettings:
    if (address := CameraAddress.parse(camera.source)).kind == "file":  # its path counts from the site's folder
        address = CameraAddress.parse(str(folder / expanded(str(camera.source).strip())))
    return CameraSettings(
        address,
        user=None if camera.user is None else str(camera.user),
        password=None if camera.password is None else str(camera.password),
        token=None if camera.token is None else str(camera.token),
        fps=camera.fps or config.fps,
        size=_parse_size(camera.size or config.camera_size),
        rate=camera.rate or config.camera_rate,
        rotation=config.rotation if camera.rotation is None else camera.rotation,
        warmup=config.camera_warmup if camera.warmup is None else camera.warmup,
        timeout=camera.timeout or config.camera_timeout,
        home_assistant=home_assistant if address.scheme == "homeassistant" else None,
    )


def _layered(stored: dict[str, Any], file: Path, flags: dict[str, Any]) -> Config:
    variables = {key: os.environ.get(f"EDGE_FSDIL_{key.upper()}") for key in Config.__struct_fields__}
    layers = {
        str(file): stored,
        "the EDGE_FSDIL_* variables": {key: value for key, value in variables.items() if value},
        "the options": {key: value for key, value in flags.items() if value is not None},
    }
    values: dict[str, Any] = {}
    for origin, layer in layers.items():
        values |= {
            key: str(value).strip() if isinstance(value, str | Path) and key != "camera_password" else value
            for key, value in layer.items()
        }
        try:
            config = msgspec.convert(values, Config, strict=False)
        except (msgspec.ValidationError, EdgeFsdilError) as error:
            raise EdgeFsdilError(
                f"A setting in {origin} is wrong: {summarize(error)}.",
                f"Correct it. The settings are {', '.join(Config.__struct_fields__)}.",
            ) from error
    return config


def _parse_size(size: str | list[int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    text = size if isinstance(size, str) else "x".join(map(str, size))
    if not (match := re.fullmatch(r"\s*([1-9][0-9]{1,4})\s*[xX×*]\s*([1-9][0-9]{1,4})\s*", text)):
        raise EdgeFsdilError(f"The size {size!r} is not a width and a height.", 'Write it as "1280x720".')
    return int(match[1]), int(match[2])
