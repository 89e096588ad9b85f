"""A site's or a home's files. No camera is opened, so these checks can run beside `serve`."""

import os
import shutil
from functools import partial
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE
from edge_fsdil.measure.doctor import Checks, Notes, ok, warning
from edge_fsdil.model.weights import read_weights
from edge_fsdil.site.config import Setup
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import Home

_LEAST_FREE_BYTES = 1 << 28


def site_checks(site: SiteFolder) -> Checks:
    if site.setup().is_flat and not site.has_site_file:
        return {"home": partial(_home, Home(site.path))}
    homes = {f"classifier {name}": partial(_home, Home(path)) for name, path in site.homes().items()}
    return {"site": partial(_site, site.path, site.setup()), **homes}


def _site(folder: Path, setup: Setup) -> Notes:
    yield ok(f"Cameras: {len(setup.cameras)}; views: {len(setup.views)}; classifiers: {len(setup.homes)}")
    if unused := [name for name in setup.cameras if not setup.views_of(name)]:
        yield warning(f"No view looks through {quoted(unused)}.", "Add a view on the page, or in site.toml.")
    if _is_open_to_others(folder / SITE_FILE):
        yield warning("Other users may read the token and passwords in site.toml.", "Run `chmod 600` on it.")
    if _is_cramped(folder):
        yield warning(
            "The site is read-only or its disk is nearly full, so edits and the history may be lost.",
            "Free some space, or correct the permissions.",
        )


def _home(home: Home) -> Notes:
    if not home.exists():
        yield ok("No classifier yet.")
        return
    version = home.active()
    yield ok(f"Version {version.number} on {version.backbone}")
    for number in home.numbers():
        try:
            home.read(number)
        except EdgeFsdilError as error:
            state = "is damaged" if isinstance(error, DamagedError) else "cannot be read"
            yield warning(f"Version {number} {state}.", "Check the disk, and keep a copy with `edge-fsdil save`.")
    if read_weights(version.backbone) is None:
        yield warning(
            "The backbone's weights are missing or damaged.",
            "They are fetched when next needed; offline, load a file from `save --with-backbone`.",
        )
    if any(map(_is_open_to_others, (home.version_path(version.number), home.path / CONFIG_FILE))):
        yield warning("Other users may read the versions, or the passwords in config.toml.", "Run `chmod 600` on them.")
    if _is_cramped(home.path):
        yield warning(
            "The home is read-only or its disk is nearly full, so learning may fail.",
            "Free some space, or correct the permissions.",
        )


def _is_open_to_others(file: Path) -> bool:
    return file.exists() and bool(file.stat().st_mode & 0o077)


def _is_cramped(folder: Path) -> bool:
    return not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES
