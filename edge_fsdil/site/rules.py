"""The tables in a site's file, their keys, and how they follow a view or a class that is renamed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.names import clean_name, name_key
from edge_fsdil.versions.version import Version

Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Timeout = Annotated[float, Meta(gt=0, le=86_400)]
Rate = Annotated[float, Meta(gt=0, le=1_000)]
Threshold = Annotated[float, Meta(gt=0)]
Rotation = Literal[0, 90, 180, 270]
Text = str | int  # people leave the quotes off a password of digits
Table = TypeVar("Table", bound=msgspec.Struct)
Tables = dict[str, dict[str, Any]]  # by name, as they are written

MOST_DIGITS = 12
# Those of Home Assistant's binary sensors.
DeviceClass = Literal[
    "battery", "battery_charging", "carbon_monoxide", "cold", "connectivity", "door", "garage_door", "gas", "heat",
    "light", "lock", "moisture", "motion", "moving", "occupancy", "opening", "plug", "power", "presence", "problem",
    "running", "safety", "smoke", "sound", "tamper", "update", "vibration", "window",
]  # fmt: skip
Measured = Literal["water", "gas", "energy"]
# The units that Home Assistant's Energy dashboard takes.
UNITS: dict[Measured, tuple[str, ...]] = {
    "water": ("m³", "L", "gal", "ft³", "CCF", "MCF"),
    "gas": ("m³", "L", "ft³", "CCF", "MCF"),
    "energy": ("kWh", "Wh", "MWh", "GWh", "J", "kJ", "MJ", "GJ", "cal", "kcal", "Mcal", "Gcal"),
}


class ViewRules(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Keys of a view's table, and settings of a flat file."""

    paused: bool = False
    look: Literal["always", "asked"] = "always"
    picture: bool = False  # whether the picture of its last change is published
    least_confidence: dict[str, Annotated[float, Meta(ge=0, le=1)]] = {}  # by class
    device_class: DeviceClass | None = None
    on_class: str | int | None = None  # the class for which its binary sensor is on

    def rules(self) -> dict[str, Any]:
        """These keys alone, with their classes' names cleaned."""
        if (self.device_class is None) != (self.on_class is None):
            raise EdgeFsdilError(
                "`device_class` and `on_class` go together.", 'Write both, such as "door" and the class "open".'
            )
        least = {clean_name(name, "class"): share for name, share in self.least_confidence.items()}
        if len(set(map(name_key, least))) < len(self.least_confidence):
            raise EdgeFsdilError("`least_confidence` names a class twice.", "Remove one; capitals make no difference.")
        on_class = None if self.on_class is None else clean_name(str(self.on_class), "class")
        return {key: getattr(self, key) for key in VIEW_RULES} | {"least_confidence": least, "on_class": on_class}


VIEW_RULES = ViewRules.__struct_fields__


class CameraTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is left out comes from the settings."""

    source: Text
    user: Text | None = None
    password: Text | None = None
    token: Text | None = None
    fps: Rate | None = None
    size: str | list[int] | None = None
    rate: Rate | None = None
    rotation: Rotation | None = None
    warmup: Seconds | None = None
    timeout: Timeout | None = None


class ViewTable(ViewRules, frozen=True):
    camera: Text
    classifier: Text
    region: Any = None
    hold: Seconds | None = None
    unknown_threshold: Threshold | None = None


class Meter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table [readings.NAME]."""

    views: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MOST_DIGITS)]  # the most significant first
    decimals: Annotated[int, Meta(ge=0, le=MOST_DIGITS)] = 0
    unit: str = ""
    most_per_hour: Annotated[float, Meta(gt=0, le=1e15)] | None = None
    device_class: Measured | None = None
    may_fall: bool = False

    def checked(self, name: str, views: list[str]) -> "Meter":
        """With its views and its unit as they are spelled elsewhere, and with what the unit measures."""
        if len(set(views)) < len(views):
            raise EdgeFsdilError("It names a view twice.", "List each digit's view once, the most significant first.")
        if self.decimals > len(views):
            raise EdgeFsdilError(
                f"It has {self.decimals} decimals and only {len(views)} views.", "Count the views after the point."
            )
        unit = self.unit.strip() and clean_name(self.unit, "unit")
        known = (each for units in UNITS.values() for each in units if name_key(each) == name_key(unit))
        unit = unit if unit == "mWh" else next(known, unit)  # "m3" is "m³"; only capitals tell milli from mega
        fitting = [measured for measured, units in UNITS.items() if unit in units]
        if self.device_class and self.device_class not in fitting:
            raise EdgeFsdilError(
                f"Home Assistant does not measure {self.device_class} in {unit!r}.",
                f"Set `unit` to one of {', '.join(UNITS[self.device_class])}.",
            )
        usual = "gas" if "gas" in fitting and re.search(r"(?i)ga[sz]", name) else next(iter(fitting), None)
        return msgspec.structs.replace(self, views=tuple(views), unit=unit, device_class=self.device_class or usual)


@contextmanager
def blaming(kind: str, name: str, file: Path) -> Iterator[None]:
    try:
        yield
    except EdgeFsdilError as error:
        raise EdgeFsdilError(f"The {kind} {name!r} in {file} is wrong. {error.cause}", error.next_step) from error
    except (RuntimeError, OSError, ValueError) as error:  # such as a loop of links
        raise EdgeFsdilError(
            f"The {kind} {name!r} in {file} names a path that cannot be followed: {summarize(error)}.", "Correct it."
        ) from error


def named_tables(stored: dict[str, Any], kind: str, most: int, file: Path) -> Tables:
    written = stored.get(f"{kind}s", {})
    if not isinstance(written, dict) or not all(isinstance(table, dict) for table in written.values()):
        raise EdgeFsdilError(f"The {kind}s in {file} have no names.", f"Start each with a line like [{kind}s.yard].")
    if len(written) > most:
        raise EdgeFsdilError(f"{file} has {len(written):,} {kind}s, and {most:,} are allowed.", "Split it into sites.")
    tables: dict[str, tuple[str, Any]] = {}
    for name, table in written.items():
        with blaming(kind, name, file):
            if name_key(name) in tables:
                raise EdgeFsdilError(f"Another {kind} has that name.", "Rename one; capitals make no difference.")
            tables[name_key(name)] = clean_name(name, kind), table
    return dict(tables.values())


def converted(written: Any, keys: type[Table]) -> Table:
    try:
        return msgspec.convert(written, keys, strict=False)
    except msgspec.ValidationError as error:
        raise EdgeFsdilError(
            re.sub(r" - at `\$\.", " for `", summarize(error)).replace("Object", "It", 1) + ".",
            f"Its keys are {', '.join(keys.__struct_fields__)}. Settings go above every table.",
        ) from error


def follow_views(readings: dict[str, Any], names: dict[str, str | None]) -> None:
    """In the file's tables of readings. `names` has each view's new name by its old one, or None once it is gone."""
    new = {name_key(old): name for old, name in names.items()}
    for reading, table in readings.items():
        listed = [(view, new.get(name_key(view), view)) for view in table.get("views", ())]
        for view in (view for view, name in listed if name is None):
            raise EdgeFsdilError(
                f"The view {view!r} is a digit of the reading {reading!r}.", "Change or remove that reading first."
            )
        if any(name != view for view, name in listed):
            table["views"] = [name for _, name in listed]


def class_changes(before: Version | None, after: Version | None) -> dict[str, str | None]:
    """By the key of each name that has gone: its class's new name, or None if it was removed just now.

    A class that another version merely lacks may come back, and keeps its settings.
    """
    if not (before and after):
        return {}
    old, new = ({name_key(name) for name in version.class_names} for version in (before, after))
    heirs = {(entry.id, entry.text): entry.name for entry in after.classes if name_key(entry.name) not in old}
    is_removal = (after.origin.action, after.parent) == ("remove class", before.number)
    gone = {name_key(entry.name): heirs.get((entry.id, entry.text)) for entry in before.classes}
    return {key: name for key, name in gone.items() if key not in new and (name or is_removal)}


def follow_classes(view: ViewRules, heirs: dict[str, str | None]) -> dict[str, Any]:
    """Those of a view's rules that change with these `class_changes`. None removes one."""
    changes: dict[str, Any] = {}
    if heirs.keys() & map(name_key, view.least_confidence):
        least = {heirs.get(name_key(name), name): share for name, share in view.least_confidence.items()}
        changes["least_confidence"] = {name: share for name, share in least.items() if name} or None
    if (key := name_key(str(view.on_class or ""))) in heirs:
        changes |= {"on_class": heirs[key], "device_class": heirs[key] and view.device_class}
    return changes
