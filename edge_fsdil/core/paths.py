"""Where things are kept."""

import os
from pathlib import Path

import platformdirs

_APP = "edge-fsdil"
_PACKAGE = Path(__file__).parent.parent

SITE_FILE, CONFIG_FILE, LANDMARKS_FOLDER = "site.toml", "config.toml", ".landmarks"

StrPath = str | os.PathLike[str]


def home_path(given: StrPath | None) -> Path:
    chosen = given or os.environ.get("EDGE_FSDIL_HOME") or platformdirs.user_data_path(_APP) / "home"
    return Path(chosen).expanduser().absolute()


def backbones_path() -> Path:
    return platformdirs.user_data_path(_APP) / "backbones"


def engines_path() -> Path:
    return platformdirs.user_cache_path(_APP) / "engines"


def shipped(folder: str) -> Path:
    """A top-level folder of the project: inside the package in a wheel, beside it in a checkout."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder
