"""One classifier: its active version, followed as the pointer moves; its answers, corrections and rollbacks."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import msgspec
import numpy as np

from edge_fsdil.answering import Demands, answers
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import stamp_of
from edge_fsdil.core.names import clean_name, name_key, refuse_reserved
from edge_fsdil.engines.encoder import Encoder, shared_encoder
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.learning.edits import child_of, corrected, with_classes
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import Home, UnreadableError
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.shots import VIEWS, view_of
from edge_fsdil.workbench.workbench import Progress, Workbench

RETRY_SECONDS = 2.0

log = logging.getLogger(__name__)


class ConflictError(EdgeFsdilError):
    """Something else is under way, or has changed what the request was about."""


@dataclass(frozen=True)
class Correction:
    version: int
    parent: int  # which `rollback` returns to
    label: str
    domain: str
    was: str | None  # what the picture was called before; None is unknown
    now: str | None
    fixed: bool  # whether `now` is `label`
    seconds: float
    activated: bool
    objections: list[str]  # why it is stored but not active, and what to do
    replaced: list[int]  # the versions of earlier corrections of the same picture, whose place it takes
    reason: str | None = None  # why it is unknown now


@dataclass(frozen=True)
class CorrectionInfo:
    version: int  # that made it, which may no longer be kept
    label: str
    domain: str


@dataclass(frozen=True)
class VersionInfo:
    version: int
    active: bool
    damaged: bool
    parent: int | None = None
    action: str | None = None
    created: str | None = None
    domain: str | None = None
    method: str | None = None
    images: int = 0
    before: float | None = None
    after: float | None = None
    objections: tuple[str, ...] = ()
    label: str | None = None  # that a correction gave
    sender: str | None = None  # of what was merged
    pinned: bool = False
    all_shots: int = 0  # that it holds, with those of the versions that it builds on
    all_corrections: int = 0


def taken_away(before: Version, after: Version) -> list[str]:
    """What going from one version to the other leaves behind, in words."""
    counts = {"correction": len(before.corrections) - len(after.corrections), "shot": before.shots - after.shots}
    classes = [each.name for each in before.classes if each.id not in after.class_ids]
    return [
        *(f"{count} {word}{'s' * (count > 1)}" for word, count in counts.items() if count > 0),
        *(f"the domain {name!r}" for name in before.domains if name not in after.domains),
        *(f"the class {name!r}" for name in classes),
    ]


def known_spelling(version: Version, domain: str) -> str:
    return next((known for known in version.domains if name_key(known) == name_key(domain)), domain)


class ClassifierStore:
    """Safe across threads."""

    def __init__(self, home: Home, engine: EngineSettings, unsaved: Version | None = None) -> None:
        """`unsaved` stands in while the home is empty, and is written with the first change."""
        self.home, self.engine, self._unsaved = home, engine, unsaved
        self._following, self._opening = threading.Lock(), threading.Lock()
        self._stamp, self._check_at = stamp_of(home.pointer_path), 0.0
        self._version = self._read_active()
        self._encoder: tuple[EngineSettings, Encoder] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassifierStore, (self.home, self.engine, self._unsaved)

    def version(self) -> Version:
        """The same object until the pointer moves. A missing disk must not stop inference, so the last one stays."""
        with self._following:
            if (stamp := stamp_of(self.home.pointer_path)) != self._stamp or self._has_become_readable():
                self._stamp, self._check_at = stamp, time.monotonic() + RETRY_SECONDS
                try:
                    self._version = self._read_active()
                except EdgeFsdilError as error:
                    log.warning("%s Going on with version %d.", error.cause, self._version.number)
            return self._version

    def engine_in_use(self) -> EngineSettings:
        return self.engine.in_fp32() if os.access(self.home.step_down_path, os.F_OK) else self.engine

    def encoder(self, version: Version) -> Encoder:
        """The first use opens the engine, and builds it if it is not cached. A step down to FP32 opens another."""
        engine = self.engine_in_use()
        with self._opening:
            opened = self._encoder
            if not (opened and opened[0] == engine and opened[1].backbone.same_towers(version.backbone)):
                opened = self._encoder = engine, shared_encoder(version.backbone, engine, version.graph)
        return opened[1].ready_for(version.graph)

    def bench(self, version: Version, progress: Progress) -> Workbench:
        return Workbench(self.encoder(version), progress)

    @property
    def is_open(self) -> bool:
        return self._encoder is not None

    def close(self) -> None:
        self._encoder = None

    def written_home(self) -> Home:
        if self._unsaved and not self.home.exists():
            self.home.start(self._unsaved)
        return self.home

    def correct(self, crop: Crop, label: str, domain: str | None, demands: Demands) -> Correction:
        """As a version, which is active unless the guard objects."""
        version, images = self.version(), np.stack([view_of(crop.pixels, view) for view in range(VIEWS)])
        version.class_index(label)
        domain = None if domain is None else clean_name(domain, "domain")
        encoder, home, started = self.encoder(version), self.written_home(), time.perf_counter()
        with home.changing():
            parent = home.active()
            features, _ = parent.see(encoder.see, images)
            if not np.isfinite(features).all():
                raise EdgeFsdilError(f"{encoder.runtime} gave values that are not finite.", "Try --precision fp32.")
            stored = home.store(corrected(parent, features, label, domain and known_spelling(parent, domain)))
            active = parent if stored.origin.objections else home.point_at(stored)
        was, now = (next(answers(each, encoder, [(crop, demands)])).prediction for each in (parent, active))
        kept = {point.number for point in active.corrections}
        return Correction(
            version=stored.number,
            parent=parent.number,
            label=str(stored.origin.label),
            domain=str(stored.origin.domain),
            was=was.label,
            now=now.label,
            fixed=now.label == stored.origin.label,
            seconds=round(time.perf_counter() - started, 2),
            activated=not stored.origin.objections,
            objections=list(stored.origin.objections),
            replaced=[point.number for point in parent.corrections if point.number and point.number not in kept],
            reason=now.reason,
        )

    def name_class(self, name: str) -> None:
        refuse_reserved(name)
        self.written_home().update(lambda active: child_of(with_classes(active, [name]), "add class"))

    def rollback(self, number: int | None = None, only_from: int | None = None) -> None:
        """To that version, or to the nearest good ancestor. `only_from` is checked while no one else can write."""

        def choose() -> int:
            if only_from is not None and self.home.active().number != only_from:
                raise ConflictError(
                    "It has learned something else since, which an undo would take away too.",
                    "Correct it again, or choose an earlier version under Set up.",
                )
            return self.home.previous() if number is None else number

        self.home.activate(choose)

    def describe(self, number: int) -> VersionInfo:
        try:
            version = self.home.read(number)
        except (DamagedError, UnreadableError):
            return VersionInfo(number, active=False, damaged=True)
        shown = {field.name for field in fields(VersionInfo)}
        told = {name: value for name, value in msgspec.structs.asdict(version.origin).items() if name in shown}
        told |= {"all_shots": version.shots, "all_corrections": len(version.corrections)}
        told["pinned"] = self.home.is_pinned(number)
        return VersionInfo(number, number == self.version().number, False, version.parent, **told)

    def step_down_reason(self) -> str | None:
        path = self.home.step_down_path
        with suppress(OSError):
            return path.read_text("utf-8", errors="replace").strip() or f"{path} exists."
        return None

    def _read_active(self) -> Version:
        return self._unsaved if self._unsaved and not self.home.exists() else self.home.active()

    def _has_become_readable(self) -> bool:
        """Whether another version runs in place of the named one because of a read error that has passed."""
        if time.monotonic() < self._check_at:
            return False
        self._check_at = math.inf
        try:
            named = self.home.pointer().version
            return named != self._version.number and self.home.read(named).number == named
        except UnreadableError:
            self._check_at = time.monotonic() + RETRY_SECONDS
        except EdgeFsdilError:  # damage does not pass
            pass
        return False
