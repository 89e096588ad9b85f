"""config.toml: this site's settings. Flags override EDGE_FSDIL_* variables, which override the file."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomlkit
from msgspec import Meta

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.region import Region
from edge_fsdil.store.files import locked, write_atomically

Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    camera: str | int | None = None
    roi: str | list[float] | None = None
    engine: Literal["auto", "tensorrt", "onnxruntime", "torch"] = "auto"
    precision: Literal["auto", "fp32", "fp16", "bf16", "int8"] = "auto"
    device_config: str | None = None
    camera_warmup: Seconds = 2.0
    camera_timeout: Annotated[float, Meta(gt=0, le=86_400)] = 3.0
    hold: Seconds | None = None  # None: none for `infer`, 2 seconds for `serve`
    skip_unchanged: Seconds = 0.0
    unknown_threshold: Annotated[float, Meta(gt=0)] = 1.0
    drift_after: Seconds = 300.0
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8321
    token: str | None = None
    allowed_hosts: str = ""
    unsure_frames: Annotated[int, Meta(ge=0, le=500)] = 0
    name: str | None = None
    mqtt: str | None = None
    mqtt_password: str | None = None
    mqtt_ca: str | None = None
    fleet: str | None = None
    adopt: bool = False

    def __post_init__(self) -> None:
        _ = self.region

    @property
    def region(self) -> Region | None:
        return Region.parse(self.roi) if self.roi else None


def config_path(home: Path) -> Path:
    return home / "config.toml"


def read_config(home: Path, **flags: Any) -> Config:
    stored = _document(home).unwrap()
    variables = {key: os.environ.get(f"EDGE_FSDIL_{key.upper()}") for key in Config.__struct_fields__}
    layers = {
        str(config_path(home)): stored,
        "the EDGE_FSDIL_* variables": {key: value for key, value in variables.items() if value},
        "the options": {key: value for key, value in flags.items() if value is not None},
    }
    values: dict[str, Any] = {}
    for place, layer in layers.items():
        values |= {key: str(value).strip() if isinstance(value, str | Path) else value for key, value in layer.items()}
        try:
            config = msgspec.convert(values, Config, strict=False)
        except (msgspec.ValidationError, EdgeFsdilError) as error:
            raise EdgeFsdilError(
                f"A setting in {place} is wrong: {summarize(error)}.",
                f"Correct it. The settings are {', '.join(Config.__struct_fields__)}.",
            ) from error
    return config


def update_config(home: Path, key: str, value: Any) -> None:
    """Set one key, or remove it with None, and leave the owner's comments and other keys as they are."""
    with locked(home):
        document = _document(home)
        if value is None:
            document.pop(key, None)
        else:
            document[key] = value
        write_atomically(config_path(home), tomlkit.dumps(document).encode())


def _document(home: Path) -> tomlkit.TOMLDocument:
    path = config_path(home)
    try:
        return tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return tomlkit.document()
    except (OSError, ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise EdgeFsdilError(
            f"Cannot read {path}: {summarize(error)}.", "Correct the file, and save it as TOML in UTF-8."
        ) from error
