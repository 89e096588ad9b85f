"""Options that several commands share, singly and in groups."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from edge_fsdil import Classifier
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.site.folder import SiteFolder


class EngineName(str, Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    openvino = "openvino"
    onnxruntime = "onnxruntime"
    torch = "torch"


class PrecisionName(str, Enum):
    auto = "auto"
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"
    int8 = "int8"


Home = Annotated[
    Path | None,
    Option("--home", help="A classifier's or a site's folder. Default: EDGE_FSDIL_HOME, else your data directory."),
]
Site = Annotated[Path | None, Option("--site", help="A site's folder, which must exist. Default: EDGE_FSDIL_SITE.")]
View = Annotated[str | None, Option("--view", help="A view of the site. Not needed where there is one.")]
ClassifierName = Annotated[str | None, Option("--classifier", help="One of the site's. Not needed where there is one.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Engine = Annotated[EngineName | None, Option("--engine", help="Default: auto, the best that passes its check.")]
Precision = Annotated[PrecisionName | None, Option("--precision", help="Default: auto. Learning never uses int8.")]
DeviceConfig = Annotated[
    str | None, Option("--device-config", help="A name from device_configs/, or a TOML file. Default: detected.")
]
Camera = Annotated[
    str | None,
    Option(
        "--camera",
        help="An index, /dev/videoN, csi://N, rtsp://…, http://…, homeassistant://…, frigate://…, a video; "
        "or a site's name for it.",
    ),
]
Backbone = Annotated[
    str | None,
    Option(
        "--backbone", help=f"An open_clip NAME/TAG, DINOv2, an ImageNet ViT or a folder. Default: {DEFAULT_BACKBONE}."
    ),
]
ImageSize = Annotated[
    int | None, Option("--image-size", help="The engine's input in pixels. Default: what suits the backbone.")
]
From = Annotated[Path | None, Option("--from", help="A folder or zip with one folder of pictures or videos per class.")]
Labels = Annotated[
    Path | None,
    Option(
        help="A CSV table: of frame, view and label for whole frames in --from, or of start, end and label for a video."
    ),
]
Check = Annotated[Path | None, Option(help="Labelled pictures for the accuracy before and after.")]
Epochs = Annotated[int | None, Option("--epochs", min=1, help="Default: 6, or VPrompt's own.")]
Fleet = Annotated[str | None, Option("--fleet", help="The group of devices that share versions through the broker.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A learning setting from docs/method.md; may be repeated."),
]


@dataclass
class Where:
    """The folder that a command runs on, and how it prints."""

    home: Home = None
    site: Site = None
    as_json: Json = False

    @property
    def folder(self) -> Path | None:
        at_most_one(home=self.home, site=self.site)
        site = self.site or (None if self.home else os.environ.get("EDGE_FSDIL_SITE"))
        return Path(site) if site else self.home

    def open_site(self, **flags: Any) -> SiteFolder:
        (site := SiteFolder(self.folder, flags)).require_started()
        return site


@dataclass
class Which(Where):
    """One classifier there."""

    classifier: ClassifierName = None

    def find(self, **flags: Any) -> tuple[SiteFolder, str | None]:
        """The site, and the classifier's name if the flags give it. Only a home may be new."""
        site, own = SiteFolder.of_classifier(self.folder, flags)
        if self.folder != self.home and own is None:
            site.require_started()
        return site, self.classifier or own

    def open(self, view: str | None = None, **flags: Any) -> Classifier:
        site, name = self.find(**flags)
        return Classifier(site, classifier=name, view=view)

    def rollback_command(self, classifier: Classifier, *arguments: str) -> str:
        flags = [*(("--home", self.home) if self.home else ()), *(("--site", self.site) if self.site else ())]
        named = ("--classifier", classifier.name) if len(classifier.site.homes()) > 1 else ()
        return shlex.join(["edge-fsdil", "rollback", *arguments, *map(str, flags), *named])


@dataclass
class Engines:
    engine: Engine = None
    precision: Precision = None
    device_config: DeviceConfig = None

    @property
    def flags(self) -> dict[str, Any]:
        return engine_flags(self.engine, self.precision, self.device_config)


@dataclass
class BrokerFlags:
    mqtt: Annotated[str | None, Option(help="mqtt://[user:password@]host[:port], or mqtts:// for TLS.")] = None
    mqtt_ca: Annotated[str | None, Option(help="A PEM file to trust for mqtts://. Default: the system's.")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer: a parameter whose type is a dataclass stands for that class's fields, as options."""
    parameters, groups = [], {}
    for name, own in inspect.signature(command).parameters.items():
        if isinstance(own.annotation, type) and is_dataclass(own.annotation):
            groups[name] = own.annotation, inspect.signature(own.annotation).parameters
        else:
            parameters.append(own)
    parameters += [each for _, fields in groups.values() for each in fields.values()]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        made = {name: kind(**{key: given.pop(key) for key in fields}) for name, (kind, fields) in groups.items()}
        command(**given, **made)

    call.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(call)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    return call


def engine_flags(
    engine: EngineName | None, precision: PrecisionName | None, device_config: str | None
) -> dict[str, Any]:
    return {
        "engine": engine and engine.value,
        "precision": precision and precision.value,
        "device_config": device_config,
    }


def words(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]


def numbers(text: str, flag: str, least: int) -> list[int]:
    if not words(text) or not all(word.isdecimal() and int(word) >= least for word in words(text)):
        raise BadParameter(f"{flag} takes whole numbers from {least} up, separated by commas.")
    return list(dict.fromkeys(map(int, words(text))))


def pairs(assignments: list[str] | None) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments or []):
        raise BadParameter("--set takes KEY=VALUE.")
    return {
        key.strip(): value.strip() for key, _, value in (assignment.partition("=") for assignment in assignments or [])
    }


def at_most_one(**given: object) -> None:
    used = [f"--{name.strip('_').replace('_', '-')}" for name, value in given.items() if value is not None]
    if len(used) > 1:
        raise BadParameter(f"{' and '.join(used)} cannot be used together.")
