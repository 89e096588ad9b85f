"""Starting a classifier from the page. A child gets the backbone and builds the engine, so the server stays lean."""

import importlib
import logging
import threading
from dataclasses import dataclass, replace
from typing import Any, Literal

from edge_fsdil.api import Classifier
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.core.child import Child, Send
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import clean_class_names, quoted, refuse_reserved
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, DEFAULT_SIZE, SMALL_BACKBONE
from edge_fsdil.versions.store import Home
from edge_fsdil.watching.priority import lower_priority
from edge_fsdil.watching.states import StateTable

_GETTING, _DOWNLOADING, _BUILDING = "Getting the model…", "Downloading the model…", "Building the engine…"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    """A backbone that the page may choose. It can name no other, since a backbone may be a path."""

    name: str
    words: str
    sizes: dict[int, str]  # the first is recommended


_DEFAULT_SIZES = {DEFAULT_SIZE: "recommended", 224: "for small details; slower", 112: "for large, plain changes"}
_SMALL_SIZES = {112: "recommended", 224: "for small details; slower", 56: "for large, plain changes"}
OFFERS = (
    Offer(DEFAULT_BACKBONE, "Standard (CLIP, a download of 600 MB)", _DEFAULT_SIZES),
    Offer(SMALL_BACKBONE, "Small and faster (DINOv2, 90 MB)", _SMALL_SIZES),
)


@dataclass(frozen=True)
class StartStatus:
    classifier: str
    classes: list[str]
    status: Literal["running", "done", "failed"] = "running"
    stage: str = _GETTING
    done: int = 0  # bytes of the download
    total: int = 0
    error: str | None = None
    fallback: str | None = None  # a backbone to try, when this one could not be had


class Starter:
    def __init__(self, table: StateTable) -> None:
        self.latest: StartStatus | None = None
        self._table = table
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._is_stopped = False

    def offers(self) -> list[Offer]:
        """What the site runs already comes first, since classifiers that agree on it share one engine."""
        running: dict[str, dict[int, str]] = {}
        for backbone in (version.backbone for version in self._table.versions.values() if version):
            running.setdefault(backbone.name, {})[backbone.image_size] = "as the others, to share their engine"
        others = {offer.name: offer for offer in OFFERS}
        first = []
        for name, sizes in running.items():
            offer = others.pop(name, Offer(name, name, {}))
            first.append(replace(offer, sizes=sizes | offer.sizes | sizes))
        return [*first, *others.values()]

    def start(self, classifier: str, classes: list[str], backbone: str | None, image_size: int | None) -> StartStatus:
        offers = {offer.name: offer for offer in self.offers()}
        offer = offers.get(backbone or next(iter(offers)))
        if offer is None:
            raise EdgeFsdilError(
                f"{backbone!r} is not on offer.", f"Choose {quoted(offers)}, or use `edge-fsdil init`."
            )
        home, size = self._table.setup.homes[classifier], image_size or next(iter(offer.sizes))
        Home(home).require_empty()
        refuse_reserved(*(classes := clean_class_names(classes)))
        order = dict(vars(self._table.site.engine), home=home, classes=classes, backbone=offer.name, image_size=size)
        with self._lock:
            if self.latest and self.is_running():
                raise ConflictError(f"{self.latest.classifier!r} is being started.", "Wait for that to end.")
            self._child = Child(f"{__name__}:start_home", order, "Starting the classifier")
            self.latest = first = StartStatus(classifier, classes)
        threading.Thread(target=self._follow, args=(self._child, first, offer), name="starting", daemon=True).start()
        return first

    def is_running(self) -> bool:
        return bool(self.latest and self.latest.status == "running")

    def close(self) -> None:
        self._is_stopped = True
        if self._child:
            self._child.kill()

    def _follow(self, child: Child, status: StartStatus, offer: Offer) -> None:
        try:
            for stage, done, total in child.messages(tuple[str, int, int]):
                self.latest = status = replace(status, stage=stage, done=done, total=total)
            self.latest = replace(status, status="done")
        except EdgeFsdilError as error:
            if not self._is_stopped:
                log.warning("%s", error)
            small = OFFERS[-1].name
            fallback = small if status.stage != _BUILDING and offer.name != small else None
            self.latest = replace(
                status, status="failed", error=error.cause if fallback else str(error), fallback=fallback
            )


def start_home(order: dict[str, Any], send: Send) -> None:
    """In the child. The home appears only once its engine is built, so the frame loop never waits for that."""
    lower_priority()
    report_downloads(send)
    classifier = Classifier.create(**order, defer=True)
    send((_BUILDING, 0, 0))
    _ = classifier.runtime
    classifier.store.written_home()


def report_downloads(send: Send) -> None:
    """For the rest of this process. Whichever library asks for the weights, huggingface_hub's bars count the bytes.

    Under Xet there are two, of what has arrived and of what is written, and the one that is ahead counts.
    """
    reported = 0  # megabytes

    def update(bar: Any, count: int = 1) -> None:
        nonlocal reported
        bar.bytes_done = done = getattr(bar, "bytes_done", bar.n) + count
        if done >> 20 > reported and bar.total:
            reported = done >> 20
            send((_DOWNLOADING, min(done, bar.total), bar.total))

    importlib.import_module("huggingface_hub.utils").tqdm.update = update
