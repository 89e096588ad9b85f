"""Labelled pictures, answered as their views would answer them, for the error report."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import tee
from operator import length_hint
from pathlib import Path
from typing import NamedTuple

from edge_fsdil.classifier.answering import Demands, answers
from edge_fsdil.classifier.classifier import ClassifierStore
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.learning.report import Score, ScoredPicture, advice_for
from edge_fsdil.pictures.crops import Color, Crop, Cut, Enclosed
from edge_fsdil.site.config import Setup, View, choose_name
from edge_fsdil.site.flags import flags_of
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import LabelledView, labelled_views, with_frames
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import PicturesByClass
from edge_fsdil.workbench.workbench import Progress

log = logging.getLogger(__name__)


class _Labelled(NamedTuple):
    name: str
    label: str
    crop: Crop
    demands: Demands
    view: View | None


def score_pictures(
    store: ClassifierStore,
    pictures: PicturesByClass,
    framing: Framing,
    view: View | None,
    demands: Demands,
    color: Color,
    progress: Progress,
) -> Score:
    version = store.version()

    def labelled() -> Iterator[_Labelled]:
        numbered = ((label, number, each) for label, own in pictures.items() for number, each in enumerate(own, 1))
        to_name, to_cut = tee(numbered)
        crops = framing.crops((picture for *_, picture in to_cut), version.cut, color)
        for crop, (label, number, picture) in zip(crops, to_name, strict=True):
            has_name = isinstance(picture, str | os.PathLike | Enclosed)
            name = str(picture) if has_name else f"picture {number} of {label!r}"
            yield _Labelled(name, label, crop, demands, view)

    return _score(store, version, labelled(), progress, sum(map(length_hint, pictures.values())))


def score_table(
    site: SiteFolder, frames: Path | None, table: Path, only: dict[str, str | None], progress: Progress
) -> dict[str, Score]:
    """By classifier, for a table that labels the views of frames. `only` may name a camera, view or classifier."""
    setup = site.setup()
    known: dict[str, Collection[str]] = {"camera": setup.cameras, "view": setup.views, "classifier": setup.homes}
    wanted = {kind: choose_name(name, known[kind], kind) for kind, name in only.items() if name is not None}
    labels: dict[str, dict[LabelledView, str]] = {}  # by classifier
    for name, by_label in labelled_views(setup, table, frames, None, only.get("view")).items():
        for each, label in ((each, label) for label, own in by_label.items() for each in own):
            if wanted.items() <= {"camera": each.view.camera, "view": each.view.name, "classifier": name}.items():
                labels.setdefault(name, {})[each] = label
    if not labels:
        raise EdgeFsdilError(f"No row of {table} is about {quoted(wanted.values())}.", "Add some, or name another.")
    stores = {name: site.store(setup.homes[name]) for name in labels}  # an empty home is refused before any work
    scores = {}
    for name, store in stores.items():
        version = store.version()
        score = _score(store, version, _cut_out(setup, labels[name], version.cut), progress, len(labels[name]))
        flags = flags_of(site, name, only.get("view"), frames, table)._replace(has_more=True)
        scores[name] = replace(score, advice=advice_for(version, None, score, None, flags))
    return scores


def _cut_out(setup: Setup, labels: dict[LabelledView, str], cut: Cut) -> Iterator[_Labelled]:
    places = {name: place for place, name in enumerate(setup.views)}
    in_order = sorted(labels, key=lambda each: (name_order(each.file.name), places[each.view.name]))
    for each, frame in with_frames(setup, in_order):
        view, demands = each.view, Demands(each.view.unknown_threshold, each.view.least_confidence)
        crop = view.crop(frame, cut)._replace(doubt=view.doubt_about(frame, cut))
        yield _Labelled(each.frame_name, labels[each], crop, demands, view)


def _score(
    store: ClassifierStore, version: Version, pictures: Iterable[_Labelled], progress: Progress, count: int
) -> Score:
    """A few at a time, so that no more than those are in memory."""

    def rows() -> Iterator[ScoredPicture]:
        to_tell, to_ask = tee(pictures)
        given = answers(version, store.encoder(version), ((each.crop, each.demands) for each in to_ask))
        for done, (picture, answer) in enumerate(zip(to_tell, given, strict=True), 1):
            found, view = answer.prediction, picture.view
            yield ScoredPicture(
                name=picture.name,
                label=picture.label,
                answer=found.label,
                probabilities=found.probabilities,
                novelty=found.novelty,
                camera=view.camera if view else None,
                view=view.name if view else None,
                withheld=found.withheld,
                reason=found.reason,
            )
            progress("Scoring", done, max(count, done))

    score = Score.of(rows(), version.class_names, version.number)
    if score.foreign and len(score.classes) > 1:
        log.warning("Left out of the accuracy, since the classifier has no such class: %s.", quoted(score.foreign))
    return score
