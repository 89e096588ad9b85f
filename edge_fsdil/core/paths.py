"""Where things are kept."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from edge_fsdil.core.errors import EdgeFsdilError

_APP = "edge-fsdil"
_PACKAGE = Path(__file__).parent.parent

SITE_FILE, CONFIG_FILE, LANDMARKS_FOLDER = "site.toml", "config.toml", ".landmarks"

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise EdgeFsdilError(
            f"{os.fspath(path)!r} names a home folder that is not known.",
            "Write the whole path. One in your own home folder begins with ~/.",
        ) from None


def home_path(given: StrPath | None) -> Path:
    return expanded(given or os.environ.get("EDGE_FSDIL_HOME") or _own(platformdirs.user_data_path) / "home").absolute()


def backbones_path() -> Path:
    return _own(platformdirs.user_data_path) / "backbones"


def pins_path() -> Path:
    return _own(platformdirs.user_data_path) / "cameras"


def engines_path() -> Path:
    return _own(platformdirs.user_cache_path) / "engines"


def downloads_path() -> Path:
    return _own(platformdirs.user_cache_path) / "downloads"


def _own(user_path: Callable[[str], Path]) -> Path:
    with suppress(RuntimeError):
        if (path := user_path(_APP)).is_absolute():  # older releases of platformdirs leave the ~ in it
            return path
    raise EdgeFsdilError(
        "This user has no home folder, in which the backbones and engines would be kept.",
        "Set HOME to a folder that it may write to.",
    )


def shipped(folder: str) -> Path:
    """A top-level folder of the project: inside the package in a wheel, beside it in a checkout."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder
