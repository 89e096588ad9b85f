"""Labelled pictures, answered as their views would answer them, for the error report."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice, tee
from operator import length_hint
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_fsdil.classifier.classifier import ClassifierStore, answer
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.learning.advice import advice_for
from edge_fsdil.learning.report import Answered, Score
from edge_fsdil.pictures.crops import Color, Crop, Cut, Enclosed
from edge_fsdil.site.config import View, choose_name
from edge_fsdil.site.flags import flags_of
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import LabelledView, labelled_views, with_frames
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.states import confident
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import PicturesByClass
from edge_fsdil.workbench.workbench import Progress

log = logging.getLogger(__name__)


class _ToScore(NamedTuple):
    name: str
    label: str
    crop: Crop
    view: View | None


def score_pictures(
    store: ClassifierStore,
    pictures: PicturesByClass,
    framing: Framing,
    view: View | None,
    threshold: float,
    color: Color,
    progress: Progress,
) -> Score:
    """`threshold` is for when there is no view."""
    version = store.version()
    named, to_cut = tee((label, *numbered) for label, own in pictures.items() for numbered in enumerate(own, 1))
    cut = framing.crops((picture for *_, picture in to_cut), version.cut, color)
    crops = (
        _ToScore(
            str(picture) if isinstance(picture, str | os.PathLike | Enclosed) else f"picture {number} of {label!r}",
            label,
            crop,
            view,
        )
        for crop, (label, number, picture) in zip(cut, named, strict=True)
    )
    return _score(store, version, crops, threshold, progress, sum(map(length_hint, pictures.values())))


def score_table(
    site: SiteFolder, frames: Path | None, table: Path, only: dict[str, str | None], progress: Progress
) -> dict[str, Score]:
    """By classifier, for a table that labels the views of frames. `only` may name a camera, view or classifier."""
    setup, rows = site.setup(), dict[str, list[tuple[LabelledView, str]]]()
    known: dict[str, Collection[str]] = {"camera": setup.cameras, "view": setup.views, "classifier": setup.homes}
    wanted = {kind: choose_name(name, known[kind], kind) for kind, name in only.items() if name is not None}
    for classifier, by_label in labelled_views(setup, table, frames, None, only.get("view")).items():
        for label, own in by_label.items():
            for each in own:
                about = {"camera": each.view.camera, "view": each.view.name, "classifier": classifier}
                if wanted.items() <= about.items():
                    rows.setdefault(classifier, []).append((each, label))
    if not rows:
        raise EdgeFsdilError(f"No row of {table} is about {quoted(wanted.values())}.", "Add some, or name another.")
    stores = {name: site.store(setup.homes[name]) for name in rows}  # an empty home is refused before any work
    places = {name: place for place, name in enumerate(setup.views)}

    def crops(own: list[tuple[LabelledView, str]], cut: Cut) -> Iterator[_ToScore]:
        labels = dict(sorted(own, key=lambda row: (name_order(row[0].file.name), places[row[0].view.name])))
        for each, frame in with_frames(setup, labels):
            view = each.view
            yield _ToScore(
                each.frame_name, labels[each], view.crop(frame, cut)._replace(doubt=view.doubt_about(frame, cut)), view
            )

    scores = {}
    for name, store in stores.items():
        cut = crops(rows[name], (version := store.version()).cut)
        score = _score(store, version, cut, setup.config.unknown_threshold, progress, len(rows[name]))
        flags = flags_of(site, name, only.get("view"), frames, table)._replace(has_more=True)
        scores[name] = replace(score, advice=advice_for(version, None, score, None, flags))
    return scores


def _score(
    store: ClassifierStore,
    version: Version,
    pictures: Iterable[_ToScore],
    threshold: float,
    progress: Progress,
    count: int,
) -> Score:
    """A few at a time, so that no more than those are in memory."""

    def answered(waiting: Iterator[_ToScore], done: int = 0) -> Iterator[Answered]:
        encoder = store.encoder(version)
        while batch := list(islice(waiting, encoder.batch_size)):
            images = np.stack([each.crop.pixels for each in batch])
            thresholds = [each.view.unknown_threshold if each.view else threshold for each in batch]
            answers = answer(version, encoder, images, thresholds)
            for (name, label, crop, view), given in zip(batch, answers, strict=True):
                plain = given.prediction.unless(crop.doubt)
                found = confident(plain, view)
                row = Answered(name, label, found.label, found.probabilities, found.novelty, reason=found.reason)
                row = replace(row, withheld=None if found.label else plain.label)
                yield replace(row, camera=view.camera, view=view.name) if view else row
            progress("Scoring", done := done + len(batch), max(count, done))

    score = Score.of(answered(iter(pictures)), version.class_names, version.number)
    if score.foreign and len(score.classes) > 1:
        log.warning("Left out of the accuracy, since the classifier has no such class: %s.", quoted(score.foreign))
    return score
