"""Options that several commands share, singly and in groups."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from edge_fsdil import Classifier
from edge_fsdil.cli.terminal import emit, note, say
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.site.config import Config, EngineName, Precision
from edge_fsdil.site.folder import SiteFolder

NOT_ACTIVATED = 3  # the exit code

_CAMERAS = "An index, /dev/videoN, csi://N, rtsp://…, http://…, homeassistant://…, frigate://…, a video"
_BACKBONES = "An open_clip NAME/TAG, DINOv2, an ImageNet ViT or a folder"
_TABLES = "of frame, view and label for whole frames in --from, or of start, end and label for a video"

Home = Annotated[
    Path | None, Option(help="A classifier's or a site's folder. Default: EDGE_FSDIL_HOME, else your data directory.")
]
View = Annotated[str | None, Option(help="A view of the site. Not needed where there is one.")]
Camera = Annotated[str | None, Option(help=f"{_CAMERAS}; or a site's name for it.")]
ClassName = Annotated[str, Argument(help="The class.")]
Backbone = Annotated[str | None, Option(help=f"{_BACKBONES}. Default: {DEFAULT_BACKBONE}.")]
ImageSize = Annotated[int | None, Option(help="The engine's input in pixels. Default: what suits the backbone.")]
From = Annotated[Path | None, Option("--from", help="A folder or zip with one folder of pictures or videos per class.")]
Labels = Annotated[Path | None, Option(help=f"A CSV table: {_TABLES}.")]
Check = Annotated[Path | None, Option(help="Labelled pictures for the accuracy before and after.")]
Epochs = Annotated[int | None, Option(min=1, help="Default: 6, or VPrompt's own.")]
Csv = Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")]


@dataclass
class Group:
    """Options that go together. A command takes them as one parameter."""

    @property
    def settings(self) -> dict[str, Any]:
        """Those that have a setting's name, and so override it."""
        return {name: value for name, value in vars(self).items() if name in Config.__struct_fields__}


@dataclass
class Engines(Group):
    engine: Annotated[EngineName | None, Option(help="Default: auto, the best that passes its check.")] = None
    precision: Annotated[Precision | None, Option(help="Default: auto. Learning never uses int8.")] = None
    device_config: Annotated[
        str | None, Option(help="A name from device_configs/, or a TOML file. Default: detected.")
    ] = None


@dataclass
class Broker(Group):
    mqtt: Annotated[str | None, Option(help="mqtt://[user:password@]host[:port], or mqtts:// for TLS.")] = None
    mqtt_ca: Annotated[str | None, Option(help="A PEM file to trust for mqtts://. Default: the system's.")] = None


@dataclass
class Fleet(Broker):
    name: Annotated[
        str | None, Option(help="This device in topics and Home Assistant. Default: its host and folder.")
    ] = None
    fleet: Annotated[str | None, Option(help="The group of devices that share versions through the broker.")] = None


@dataclass
class Output(Group):
    as_json: Annotated[bool, Option("--json", help="Print only JSON on standard output.")] = False

    def report(self, result: Any, *lines: str) -> None:
        """The result for programs, or the lines for people."""
        emit(result) if self.as_json else say(*lines)

    def tell(self, line: str) -> None:
        """For people, who get it beside any JSON."""
        note(line) if self.as_json else say(line)


@dataclass
class Where(Output):
    """The folder that a command runs on."""

    home: Home = None
    site: Annotated[Path | None, Option(help="A site's folder, which must exist. Default: EDGE_FSDIL_SITE.")] = None

    @property
    def folder(self) -> Path | None:
        at_most_one(home=self.home, site=self.site)
        site = self.site or (None if self.home else os.environ.get("EDGE_FSDIL_SITE"))
        return Path(site) if site else self.home

    def open_site(self, settings: dict[str, Any]) -> SiteFolder:
        site = SiteFolder(self.folder, settings)
        site.require_started()
        return site


@dataclass
class Which(Where):
    """One classifier there."""

    classifier: Annotated[str | None, Option(help="One of the site's. Not needed where there is one.")] = None

    def find(self, **settings: Any) -> tuple[SiteFolder, str | None]:
        """The site, and the classifier's name if the flags give it. Only a home may be new."""
        site, own = SiteFolder.of_classifier(self.folder, self.settings | settings)
        if self.folder != self.home and own is None:
            site.require_started()
        return site, self.classifier or own

    def open(self, view: str | None = None) -> Classifier:
        site, name = self.find()
        return Classifier(site, classifier=name, view=view)

    def rollback_command(self, classifier: Classifier, version: int | None = None) -> str:
        command = ["edge-fsdil", "rollback"] if version is None else ["edge-fsdil", "rollback", str(version)]
        if self.home or self.site:
            command += ["--home" if self.home else "--site", str(self.folder)]
        if len(classifier.site.homes()) > 1:
            command += ["--classifier", classifier.name]
        return shlex.join(command)


@dataclass
class Running(Engines, Which):
    """One classifier, and what it runs on."""


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer: a parameter whose type is a `Group` stands for that group's fields, as options."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    parameters = [each for each in own if each.name not in groups]
    parameters += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    call.__annotations__ = {each.name: each.annotation for each in parameters}
    vars(call)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    return call


def has_recordings(site: SiteFolder) -> bool:
    """If so, --labels needs no --from."""
    return any(camera.address.scheme == "frigate" for camera in site.setup().cameras.values())


def words(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]


def pairs(assignments: list[str] | None) -> dict[str, str]:
    parts = [assignment.partition("=") for assignment in assignments or []]
    if not all(sign for _, sign, _ in parts):
        raise BadParameter("--set takes KEY=VALUE.")
    return {key.strip(): value.strip() for key, _, value in parts}


def at_most_one(**given: object) -> None:
    used = [f"--{name.strip('_').replace('_', '-')}" for name, value in given.items() if value not in (None, False)]
    if len(used) > 1:
        raise BadParameter(f"{' and '.join(used)} cannot be used together.")
