"""What `status` tells of a classifier and of a site."""

from dataclasses import dataclass, field
from typing import Any

from edge_fsdil.classifier.classifier import ClassifierStore
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.region import Area
from edge_fsdil.site.config import DEFAULT_NAME, Setup, Sight
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.store import Home


@dataclass(frozen=True)
class Status:
    version: int
    classes: list[str]
    domains: list[str]
    backbone: str
    image_size: int
    method: str | None
    camera: str | None  # without its password
    roi: list[Any] | None
    home: str
    damaged_version: int | None  # the pointer names it, but `version` runs in its place
    stepped_down: str | None = None  # why it runs in FP32, if a lesson showed that it must
    old_readout: bool = False  # it began in format 1, and reads only the embedding until `learn --afresh`
    stale_domains: list[str] = field(default_factory=list)  # taught through regions that are no longer watched
    untaught: list[str] = field(default_factory=list)  # the classes of which no picture was learned
    found_region: list[float] | None = None  # the part of `roi` that it reads, if a lesson found that better


@dataclass(frozen=True)
class CameraStatus:
    name: str
    source: str  # without its password
    fps: float | None
    views: list[str]


@dataclass(frozen=True)
class ViewStatus:
    name: str
    camera: str
    classifier: str
    region: Area | None
    hold: float | None
    unknown_threshold: float
    rules: dict[str, Any]  # `paused`, `least_confidence` and the others of site.toml


@dataclass(frozen=True)
class ClassifierStatus:
    name: str
    home: str
    views: list[str]
    status: Status | None  # None while its home is empty or cannot be opened
    problem: str | None


@dataclass(frozen=True)
class SiteStatus:
    site: str
    cameras: dict[str, CameraStatus]
    views: dict[str, ViewStatus]
    classifiers: dict[str, ClassifierStatus]


def status_of(store: ClassifierStore, setup: Setup, sight: Sight) -> Status:
    version, home, framing, view = store.version(), store.home, sight.framing, sight.view
    named = home.pointer().version if home.exists() else None
    is_damaged = named not in (None, version.number) and store.describe(named or 0).damaged
    is_assumed = setup.is_flat and setup.config.camera is None
    has_camera = view and not (is_assumed and view.camera == DEFAULT_NAME)
    return Status(
        version=version.number,
        classes=list(version.class_names),
        domains=version.domains,
        backbone=version.backbone.name,
        image_size=version.backbone.image_size,
        method=version.method,
        camera=str(setup.cameras[view.camera].address) if view and has_camera else None,
        roi=list(framing.region) if framing.region else None,
        home=str(home.path),
        damaged_version=named if is_damaged else None,
        stepped_down=store.step_down_reason(),
        old_readout=version.has_old_readout,
        stale_domains=version.stale_domains(framing.watched, framing.known_rotation),
        untaught=list(version.untaught),
        found_region=list(version.found_region) if version.found_region else None,
    )


def site_status(site: SiteFolder) -> SiteStatus:
    setup, found = site.setup(), SiteStatus(str(site.path), {}, {}, {})
    for name, camera in setup.cameras.items():
        views = [view.name for view in setup.views_of(name)]
        found.cameras[name] = CameraStatus(name, str(camera.address), camera.fps, views)
    for name, view in setup.views.items():
        threshold, rules = view.unknown_threshold, view.rules()
        found.views[name] = ViewStatus(name, view.camera, view.classifier, view.region, view.hold, threshold, rules)
    for name, home in site.homes().items():
        views, status, problem = [view.name for view in setup.views_using(home)], None, None
        try:
            status = status_of(site.store(home), setup, setup.sight(home)) if Home(home).exists() else None
        except EdgeFsdilError as error:
            problem = str(error)
        found.classifiers[name] = ClassifierStatus(name, str(home), views, status, problem)
    return found
