"""Labelled pictures, answered as their views would answer them, for the error report and its advice."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import tee
from operator import length_hint
from pathlib import Path
from typing import NamedTuple

from edge_fsdil.answering import Demands, answers
from edge_fsdil.classifier.classifier import ClassifierStore
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.core.paths import home_path
from edge_fsdil.learning.regions import tighter_region
from edge_fsdil.learning.report import Flags, Score, ScoredPicture, advice_for
from edge_fsdil.pictures.crops import Color, Crop, Cut, Enclosed
from edge_fsdil.site.config import Setup, Sight, View, choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import Labelled, LabelledView, examples_of, folder_of, labelled_views, with_frames
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress

log = logging.getLogger(__name__)


class _Asked(NamedTuple):
    name: str
    label: str
    crop: Crop
    demands: Demands
    view: View | None


def score_pictures(
    store: ClassifierStore, sight: Sight, given: Labelled, color: Color, flags: Flags, progress: Progress
) -> Score:
    """Of a folder with splits, the one to check with is scored."""
    version, examples = store.version(), examples_of(given, sight.framing)
    pictures = examples.check | examples.untaught or examples.learn

    def asked() -> Iterator[_Asked]:
        numbered = ((label, number, each) for label, own in pictures.items() for number, each in enumerate(own, 1))
        to_name, to_cut = tee(numbered)
        crops = sight.framing.crops((picture for *_, picture in to_cut), version.cut, color)
        for crop, (label, number, picture) in zip(crops, to_name, strict=True):
            has_name = isinstance(picture, str | os.PathLike | Enclosed)
            name = str(picture) if has_name else f"picture {number} of {label!r}"
            yield _Asked(name, label, crop, sight.demands, sight.view)

    score, tighter = _score(store, version, asked(), progress, sum(map(length_hint, pictures.values()))), None
    if folder_of(given) and score.wrong and not score.foreign:
        tighter = tighter_region(version, Shots(version, pictures, sight.framing), store.bench(version, progress))
    return replace(score, advice=advice_for(version, None, score, tighter, flags._replace(has_more=True)))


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


def _cut_out(setup: Setup, labels: dict[LabelledView, str], cut: Cut) -> Iterator[_Asked]:
    places = {name: place for place, name in enumerate(setup.views)}
    in_order = sorted(labels, key=lambda each: (name_order(each.file.name), places[each.view.name]))
    for each, frame in with_frames(setup, in_order):
        crop = each.view.crop(frame, cut)._replace(doubt=each.view.doubt_about(frame, cut))
        yield _Asked(each.frame_name, labels[each], crop, each.view.demands, each.view)


def _score(
    store: ClassifierStore, version: Version, pictures: Iterable[_Asked], progress: Progress, count: int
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


def flags_of(
    site: SiteFolder, name: str, view: str | None, files: Path | None = None, table: Path | None = None
) -> Flags:
    """By which an advised command finds a classifier, and the folder or recording and the table that were given."""
    setup, homes = site.setup(), site.homes()
    place = () if site.path == home_path(None) else ("--home", str(site.path))
    own = [each.name for each in setup.views.values() if each.classifier == name]
    classifier = (*place, *("--classifier", name) * (len(homes) > 1))
    camera = (*place, "--view", view or own[0]) if len(setup.views) > 1 and own else classifier
    if table:
        given = (*(("--from", str(files)) if files else ()), "--labels", str(table), *(camera if view else classifier))
    else:
        are_cut_out = view is None and len(own) != 1
        given = ("--from", str(files), *(("--home", str(homes[name])) if are_cut_out else camera)) if files else ()
    return Flags(camera if view else classifier, camera, given)
