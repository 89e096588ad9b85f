"""A site's folder, followed as it changes: its file, its classifiers, and the edits that commands and the page make.

The page can name no file, and no folder outside the site.
"""

import itertools
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_fsdil.cameras.address import CameraAddress
from edge_fsdil.cameras.scene import landmarks_file
from edge_fsdil.classifier.classifier import ClassifierStore
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import locked, stamp_of, write_edit
from edge_fsdil.core.names import clean_name, name_key, name_order
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE, StrPath, home_path
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.pictures.region import corners_of, parse_area, turned_points, written_area
from edge_fsdil.site.config import DEFAULT_NAME, FLAT_KEYS, Setup, as_tables, choose_name, parse_setup, read_setup
from edge_fsdil.site.rules import VIEW_RULES, class_changes, follow_classes, follow_views
from edge_fsdil.site.toml_text import NAMED_TABLES, rewritten
from edge_fsdil.versions.store import POINTER_FILE, VERSIONS_FOLDER, Home
from edge_fsdil.versions.version import Version

Changes = dict[str, Any]  # by key of a table; None or "" removes the key

_READ_AT_START = ["engine", "precision", "device_config", "host", "port", "token", "allowed_hosts", "name", "mqtt"]
_READ_AT_START += ["mqtt_password", "mqtt_ca", "fleet", "adopt", "discovery_prefix", "plain_http", "allowed_frames"]
_EMPTY_SITE = "# An edge-fsdil site.\n"  # a blank file is taken for one that is still being saved
_PLAIN_FOLDER = re.compile(r"\w([\w -]{0,58}[\w-])?")

log = logging.getLogger(__name__)


class SiteFolder:
    """Safe across threads."""

    def __init__(self, path: StrPath | None, flags: dict[str, Any], needs_view: bool = False) -> None:
        """`flags` override the settings. With `needs_view`, an empty folder has the view `default` already."""
        self.path, self.flags, self._needs_view = home_path(path), flags, needs_view
        if self.path.is_file():
            raise EdgeFsdilError(f"{self.path} is a file, and a site is a folder.", f"Name {self.path.parent}.")
        self.problem: EdgeFsdilError | None = None  # why the latest edit is not being followed
        self.renamed: dict[str, str] = {}  # the view that was last renamed here: its new name, by its old one
        self._lock, self._stores = threading.RLock(), dict[Path, ClassifierStore]()
        self._followed = [self.path / name for name in (SITE_FILE, CONFIG_FILE, POINTER_FILE)]
        self._stamp, self._setup = self._stamps(), read_setup(self.path, flags, needs_view)
        config = self._setup.config
        self.engine = EngineSettings(config.engine, config.precision, config.device_config)

    @classmethod
    def of_classifier(cls, path: StrPath | None, flags: dict[str, Any]) -> tuple["SiteFolder", str | None]:
        """A home with no file of its own belongs to the site around it, if that names it. Returns that name too."""
        home = home_path(path)
        has_own_file = (home / SITE_FILE).exists() or (home / CONFIG_FILE).exists()
        runs_alone = has_own_file or any(flags.get(key) is not None for key in FLAT_KEYS)
        if not runs_alone and (home.parent / SITE_FILE).is_file():
            around = cls(home.parent, flags)
            for name, its_home in around.setup().homes.items():
                if its_home == home.resolve():
                    return around, name
        return cls(home, flags, needs_view=True), None

    @property
    def named_camera(self) -> str | None:
        """The flag `camera` names one of the site's, unless the file is flat: it is then the only one's address."""
        return None if self.setup().is_flat else self.flags.get("camera")

    def require_started(self) -> None:
        if not (self.path / SITE_FILE).exists() and not Home(self.path).exists():
            raise EdgeFsdilError(
                f"There is no classifier and no site.toml in {self.path}.",
                "Check the path, or start with `edge-fsdil serve` or `edge-fsdil init --classes a,b`.",
            )

    def start(self) -> None:
        """Write a first site.toml. A camera given to a new site becomes its first, and may be given at every start."""
        address = None if self.named_camera is None else CameraAddress.parse(self.named_camera)
        if not (self.setup().is_flat or (self.path / SITE_FILE).exists()):
            with self.editing():
                pass
        known = [settings.address for settings in self.setup().cameras.values()]
        if address and not known:
            with self.editing() as (cameras, _):
                cameras["camera"] = {"source": address.target, "fps": 2}
        elif address and address not in known:
            raise EdgeFsdilError(
                f"The site in {self.path} has other cameras than {address}.",
                "Leave --camera out, and add the camera on the page or in site.toml.",
            )

    def setup(self) -> Setup:
        """The same object until something changes. A wrong or half-saved file leaves it as it was."""
        with self._lock:
            if (stamp := self._stamps()) != self._stamp:
                had_file, self._stamp = self._stamp[0] is not None, stamp
                try:
                    self._follow_edit(had_file or self.problem is not None)
                    self.problem = None
                except EdgeFsdilError as error:
                    self.problem = error
                    log.warning("%s Going on with the site as it was. %s", error.cause, error.next_step)
            return self._setup

    def homes(self) -> dict[str, Path]:
        """By classifier. One in the site's own folder counts even if no view uses it."""
        homes = self.setup().homes
        is_unused = DEFAULT_NAME not in homes and Home(self.path).exists()
        return homes | {DEFAULT_NAME: self.path.resolve()} if is_unused else homes

    def choose_classifier(self, name: str | None, view: str | None = None) -> tuple[str, Path]:
        """Its name and its home."""
        setup, homes = self.setup(), self.homes()
        chosen = choose_name(setup.view(view).classifier if name is None and view else name, homes, "classifier")
        if view and setup.view(view).classifier != chosen:
            raise EdgeFsdilError(f"The view {view!r} does not use the classifier {chosen!r}.", "Name only the view.")
        return chosen, homes[chosen]

    def store(self, home: Path, unsaved: Version | None = None) -> ClassifierStore:
        """Raises if the home cannot be opened, or is empty and no version that is `unsaved` stands in."""
        if unsaved:
            return ClassifierStore(Home(home), self.engine, unsaved)
        with self._lock:
            if home not in self._stores:
                self._stores[home] = ClassifierStore(Home(home), self.engine)
            return self._stores[home]

    def version(self, home: Path) -> Version | None:
        """None while the home is empty or broken, which the frame loop reports."""
        with suppress(EdgeFsdilError):
            return self.store(home).version()
        return None

    def spare_classifiers(self) -> list[str]:
        """Homes in the site's folder that no view uses."""
        used, folders = set(self.setup().homes.values()), (file.parent for file in self.path.glob(f"*/{POINTER_FILE}"))
        spare = (own.name for own in folders if own.resolve() not in used and self._is_plain_folder(own.name))
        return sorted(spare, key=name_order)

    def set_setting(self, key: str, value: Any) -> None:
        """None removes it. The owner's comments and other keys stay."""
        with self._document() as document:
            _update(document, {key: value})

    @contextmanager
    def editing(self) -> Iterator[tuple[Any, Any]]:
        """The tables of cameras and of views. Comments stay, and an edit that leaves the site wrong is not written.

        A config.toml becomes site.toml here, and a flat file's camera and view become tables.
        """
        with self._document(self.path / SITE_FILE) as document:
            flat, setup = {key: document.pop(key) for key in FLAT_KEYS if key in document}, self.setup()
            if setup.is_flat:
                flat.setdefault("camera", setup.config.camera)  # that of a flag
                document["cameras"], document["views"] = as_tables(flat, document["cameras"])
            elif "camera" in flat:  # there is no classifier for a view yet
                document["cameras"], _ = as_tables(flat, document["cameras"])
            yield document["cameras"], document["views"]

    @contextmanager
    def _document(self, file: Path | None = None) -> Iterator[dict[str, Any]]:
        """The very text that the site runs on, to be changed and written, perhaps as `file`. Nothing unseen is lost."""
        with locked(self.path):
            with self._lock:
                source = self.setup().file
                file = file or source
                stamps = dict(zip((SITE_FILE, CONFIG_FILE), self._stamp[:2], strict=True))
                if self.problem:
                    raise self.problem
            text = stamp[0].decode("utf-8-sig") if (stamp := stamps[source.name]) else ""
            document = {kind: {} for kind in NAMED_TABLES} | msgspec.toml.decode(text)
            before = {(kind, name): table for kind in NAMED_TABLES for name, table in document[kind].items()}
            yield document
            names = {id(table): name for kind in NAMED_TABLES for name, table in document[kind].items()}
            views = {old: names.get(id(table)) for (kind, old), table in before.items() if kind == "views"}
            follow_views(document["readings"], views)
            parse_setup(document, file, {}, self.setup().is_flat)
            text = rewritten(text, document, {key: names.get(id(table), key[1]) for key, table in before.items()})
            write_edit(file, (text if text.strip() else _EMPTY_SITE).lstrip().encode(), stamps[file.name])
            if source != file:
                source.unlink(missing_ok=True)

    def add_camera(self, name: str, changes: Changes) -> str:
        with self.editing() as (cameras, _):
            name = _free_name(name, cameras, "camera")
            _update(cameras.setdefault(name, {}), checked_camera_changes(changes))
        return name

    def change_camera(self, camera: str, name: str | None, changes: Changes) -> str:
        with self.editing() as (cameras, views):
            table, usual = cameras[_key(cameras, camera)], self.setup().config.rotation
            turn = -int(table.get("rotation", usual))
            _update(table, checked_camera_changes(changes))
            turn += int(table.get("rotation", usual))
            name = _rename(cameras, camera, name, "camera")
            for key in _views_of(views, camera):
                views[key]["camera"] = name
                if turn and "region" in views[key]:
                    corners = np.array(corners_of(parse_area(views[key]["region"])))
                    views[key]["region"] = written_area(turned_points(corners, turn))
        if name != camera:
            with suppress(OSError):
                landmarks_file(self.path, camera).replace(landmarks_file(self.path, name))
        return name

    def remove_camera(self, camera: str) -> None:
        with self.editing() as (cameras, views):
            del cameras[_key(cameras, camera)]
            for key in _views_of(views, camera):
                del views[key]
        with suppress(OSError):
            landmarks_file(self.path, camera).unlink()

    def add_views(self, camera: str, classifier: str | None, regions: list[tuple[str, Any]]) -> tuple[list[str], str]:
        """Returns their names and their classifier's, which by default is a new one."""
        names, folder = [], self._classifier_folder(classifier, regions[0][0], len(regions))
        with self.editing() as (_, views):
            for name, region in regions:
                names.append(_free_name(name, views, "view"))
                table = {"camera": camera, "classifier": folder, "region": region and parse_area(region) and region}
                _update(views.setdefault(names[-1], {}), table)
        return names, classifier or folder

    def change_view(self, view: str, name: str | None, changes: Changes) -> str:
        if self.setup().is_flat and name in (None, view) and changes.keys() <= {"region", *VIEW_RULES}:
            self.update_views({view: changes})
            return view
        if "classifier" in changes:
            changes = changes | {"classifier": self._classifier_folder(changes["classifier"], name or view, 1)}
        with self.editing() as (_, views):
            _update(views[_key(views, view)], changes)
            self.renamed = {view: (name := _rename(views, view, name, "view"))}
        return name

    def remove_view(self, view: str) -> None:
        with self.editing() as (_, views):
            del views[_key(views, view)]

    def change_reading(self, reading: str | None, name: str | None, changes: Changes) -> str:
        """For None, add one."""
        if changes.get("views"):
            changes = changes | {"views": [self.setup().view(view).name for view in changes["views"]]}
        with self._document() as document:
            tables = document["readings"]
            if reading is None:
                tables[reading := _free_name(name or "", tables, "reading")] = {}
            _update(tables[_key(tables, reading)], changes)
            return _rename(tables, reading, name, "reading")

    def remove_reading(self, reading: str) -> None:
        with self._document() as document:
            del document["readings"][_key(document["readings"], reading)]

    @contextmanager
    def following_classes(self, home: Path) -> Iterator[None]:
        """The settings of its views follow a class that is renamed or removed meanwhile."""
        before = self.version(home)
        yield
        heirs = class_changes(before, self.version(home))
        self.update_views({view.name: follow_classes(view, heirs) for view in self.setup().views_using(home)})

    def update_views(self, changes: dict[str, Changes]) -> None:
        """By view, in one edit that leaves a flat file flat."""
        if not any(changes.values()):
            return
        with self._document() as document:
            for view, own in changes.items():
                if self.setup().is_flat:
                    _update(document, {"roi" if key == "region" else key: value for key, value in own.items()})
                else:
                    _update(document["views"][_key(document["views"], view)], own)

    def _stamps(self) -> tuple[Any, ...]:
        site_file, config_file, pointer = self._followed
        return stamp_of(site_file), stamp_of(config_file), os.access(pointer, os.F_OK)

    def _follow_edit(self, had_file: bool) -> None:
        before, file = self._setup, self.path / SITE_FILE
        if had_file and before.file == file and not (file.is_file() and file.stat().st_size) and not before.is_flat:
            raise EdgeFsdilError(f"{file} is missing or empty.", "Save it again.")  # as editors leave it while saving
        self._setup = after = read_setup(self.path, self.flags, self._needs_view)
        self._stores = {home: store for home, store in self._stores.items() if home in after.homes.values()}
        if keys := [key for key in _READ_AT_START if getattr(before.config, key) != getattr(after.config, key)]:
            log.warning("The change of %s takes effect at the next start.", ", ".join(keys))

    def _classifier_folder(self, given: str | None, first_view: str, views: int) -> str:
        homes = self.setup().homes
        if given is not None and given in homes:
            return "." if homes[given] == self.path.resolve() else given
        if given is not None and (given == DEFAULT_NAME or not self._is_plain_folder(given)):
            raise EdgeFsdilError(
                f"{given!r} cannot be a classifier's folder in this site.", "Use letters, digits, spaces and hyphens."
            )
        stem = re.sub(r"-\d+$", "", first_view) if views > 1 else first_view
        stem = re.sub(r"[^\w ]+", "-", clean_name(stem, "view"))[:50].strip("- ") or "states"
        entries = (entry.name for entry in self.path.glob("*"))
        taken = set(map(name_key, (*homes, DEFAULT_NAME, VERSIONS_FOLDER, *entries)))
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return given or next(name for name in candidates if name_key(name) not in taken)

    def _is_plain_folder(self, name: str) -> bool:
        if not _PLAIN_FOLDER.fullmatch(name) or name_key(name) == VERSIONS_FOLDER or (self.path / name).is_symlink():
            return False
        return not (self.path / name).exists() or Home(self.path / name).exists()


def checked_camera_changes(changes: Changes) -> Changes:
    """A stored password or token is never sent to a new address, where whoever holds the token could read it."""
    if "source" not in changes:
        return changes
    if "***" in str(changes["source"]):
        raise EdgeFsdilError("The stars in that address hide a part of the old one.", "Type the whole address.")
    CameraAddress.parse_live(changes["source"] or "")
    return {"password": None, "token": None} | changes | {"source": changes["source"].strip()}


def _update(table: Any, changes: Changes) -> None:
    for key, value in changes.items():
        if value in (None, ""):
            table.pop(key, None)
        else:
            table[key] = value


def _key(tables: Any, name: str) -> str:
    """As it is spelled in the file."""
    for key in tables:
        if name_key(key) == name_key(name):
            return str(key)
    raise EdgeFsdilError(f"{name!r} is no longer in site.toml.", "Reload the page.")


def _free_name(name: str, tables: Any, kind: str, own: str = "") -> str:
    name = clean_name(name, kind)
    if name_key(name) != name_key(own) and name_key(name) in map(name_key, tables):
        raise EdgeFsdilError(f"There is a {kind} named {name!r} already.", "Choose another name.")
    return name


def _rename(tables: Any, old: str, new: str | None, kind: str) -> str:
    if new is None or (new := _free_name(new, tables, kind, old)) == old:
        return old
    tables[new] = tables.pop(_key(tables, old))
    return new


def _views_of(views: Any, camera: str) -> list[str]:
    return [key for key, view in views.items() if name_key(str(view.get("camera"))) == name_key(camera)]
