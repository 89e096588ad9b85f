"""From a version and a lesson to the next version. `learn` and `evaluate` both come through here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from edge_fsdil.answering import Demands, prediction_of
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.engines.encoder import Runtime
from edge_fsdil.engines.interface import Choice
from edge_fsdil.head.corrections import sketch_of, uncontradicted
from edge_fsdil.head.novelty import Gauge
from edge_fsdil.head.sums import Encoded, Sums, mean_and_covariance
from edge_fsdil.head.trial import Trial, tried
from edge_fsdil.learning import guard
from edge_fsdil.learning.edits import following
from edge_fsdil.learning.report import Score, ScoredPicture
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import METHODS, Settings, Task, Train
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Origin, Version
from edge_fsdil.workbench.shots import VIEWS, Shots
from edge_fsdil.workbench.workbench import Workbench

_MOST_TRIED = 2048  # shots, or four of each class; any more add only to the means
_MOST_VARIED = 64  # shots beyond four of each class; a larger lesson varies enough by itself
_DRIFT_RIDGE = 5.0  # a mean unlike every new shot is left where it is
_MOST_REGRESSED = 128
_SUSPECT_ODDS = 2.5  # of the answer against the label
_FEWEST_MOMENTS = 4  # of a class, for one of many mistakes to be put down to its label

Rows = list[ScoredPicture]

log = logging.getLogger(__name__)


class Learned(NamedTuple):
    draft: Version  # with the guard's findings in its origin
    ran_on: Choice | Runtime
    answers: Sequence[ScoredPicture] = ()  # to each moment of its shots, by heads that had seen nothing of it
    suspects: Sequence[ScoredPicture] = ()  # the shots whose label may be wrong, the clearest first
    checked: Score | None = None  # on the pictures that were given to check with
    right: float = 1.0  # the share of all held-out shots' views, which serves only to compare two ways to learn them
    loss: float = 0.0  # and their cross-entropy


class _NotFiniteError(ArithmeticError):
    pass


@dataclass
class Learning:
    parent: Version
    domain: str
    lesson: Shots
    settings: Settings
    bench: Workbench
    held_out: Shots | None = None
    threshold: float = 1.0  # of novelty, for "unknown"
    names: Sequence[str] = ()  # of the shots, if they are not to be called by their files or places

    def by(self, method: str, train: Train | None = None) -> Learned:
        """`train` is for a method that `learn` does not offer. Without a gain, the default's draft is `lda`'s."""
        parent, settings = self.parent, msgspec.structs.asdict(self.settings)
        self.origin = Origin("learn", domain=self.domain, method=method, settings=settings, images=len(self.lesson))
        train = train or METHODS[method]
        try:
            self._read()
            if train and method != DEFAULT_METHOD:
                return self._checked(*self._summed(self._trained_whole(train), method))
            version, trial = self._summed(self.start, SUMS_ONLY)
            plain = self._checked(version, trial)
            return self._with_better_prompts(train, plain, trial) if train else plain
        except _NotFiniteError:  # the draft keeps the parent's model, so that even --force cannot make it do harm
            draft = following(parent, parent, self.origin).noting(objections=(guard.NOT_FINITE,))
            return Learned(draft, self.bench.choice or self.bench.encoder.runtime)

    def _read(self) -> None:
        """Every picture, before training starts."""
        parent, lesson = self.parent, self.lesson
        distinct, few = np.unique(lesson.twins.firsts), 4 * len(lesson.present)
        self.sample = distinct[lesson.part(distinct).sample(max(_MOST_TRIED, few))]
        self.rest, self.views = np.setdiff1d(distinct, self.sample), VIEWS if len(distinct) <= few + _MOST_VARIED else 1
        self.encoded, self.moments = self._encode(parent, "Reading"), lesson.moments[self.sample]
        self.shot_means = self.encoded.features.mean(axis=1)  # of their views
        if self.held_out:
            self.before = are_right(scored(parent, self.held_out, self.bench, self.threshold))

        self.id = lesson.id_in(self.domain)  # a lesson that is taught again takes its own place
        self.start = replace(
            parent.with_lessons(tuple(each for each in parent.lessons if each.ids != (self.id,))),
            tuning=msgspec.structs.replace(parent.tuning, shrinkage=self.settings.shrinkage, blend=self.settings.blend),
            corrections=uncontradicted(parent.corrections, self.shot_means, self.encoded.labels, parent.spans),
        )

    def _trained_whole(self, train: Train) -> Version:
        """As the papers have it. Their prompts move every feature, and so the older sums have to follow."""
        parts = self.bench.in_turn(self.parent, self.lesson, "Reading")
        embeddings = np.concatenate([encoded.features[..., self.parent.spans[-1]].copy() for encoded in parts])
        version = self._trained(self.start, train, self.lesson, embeddings)
        if not self.settings.correct_drift or np.array_equal(version.prompts.tokens, self.parent.prompts.tokens):
            return version
        return _drifted(version, self.encoded, self._encode(version, "Summing up"))

    def _summed(self, version: Version, method: str) -> tuple[Version, Trial]:
        lesson, encoded = self.lesson, self._encode(version, "Summing up")
        earlier, strangers = version.lessons, self.bench.strangers(version, lesson)
        sums, trial = tried(earlier, self.domain, encoded, self.moments, strangers, version.spans, version.tuning)
        trial = trial.with_own_logits(version.own_head, encoded)
        sums = trial.as_evidence(sums)
        for more in self.bench.in_turn(version, lesson.part(self.rest), "Summing up"):
            _require_finite(more.features)
            sums = sums.with_more(more.features[:, 0], more.labels)
        framing = lesson.framing
        sums = replace(sums, ids=(self.id,), pictures=np.bincount(lesson.labels)[lesson.present])
        sums = replace(sums, outlines=lesson.outlines, rotation=framing.known_rotation)
        region = framing.region if isinstance(framing.region, Region) and len(framing.watched) <= 1 else None
        return replace(version.with_lessons((*earlier, sums)), method=method, region=region), trial

    def _with_better_prompts(self, train: Train, plain: Learned, trial: Trial) -> Learned:
        """They are trained on each half of the shots and tried on the other, and only after a gain on all."""
        if not has_prompts_to_try(plain.draft, self.lesson):
            return plain

        def trained_on(shots: Array) -> Version:
            embeddings = self.encoded.features[shots, :, self.parent.spans[-1]]
            return self._trained(plain.draft, train, self.lesson.part(self.sample[shots]), embeddings)

        *earlier, sums = plain.draft.lessons
        retrial, halves, all_shots = trial, trial.folds % 2, np.arange(len(self.encoded))
        try:
            for half in np.unique(halves):
                trained = trained_on(np.setdiff1d(all_shots, trial.shots[halves == half]))
                retrial = retrial.with_own_logits(trained.own_head, self.encoded, halves == half)
            lessons = (*earlier, retrial.as_evidence(sums))
            before, after = _voted(plain.draft, trial), retrial.probabilities(lessons, True, self.start.tuning)
            if not (shortcoming := guard.lack_of_gain(before, after, trial.labels)):
                better = self._checked(replace(trained_on(all_shots), lessons=lessons, method=DEFAULT_METHOD), retrial)
                if not (shortcoming := guard.shortcoming(better.draft.origin, plain.draft.origin)):
                    return better
        except _NotFiniteError:
            shortcoming = guard.NOT_FINITE
        log.info("The trained prompts are not used. %s", shortcoming)
        return plain

    def _checked(self, version: Version, trial: Trial) -> Learned:
        parent, lesson, encoded = self.parent, self.lesson, self._encode(version, "Summing up")
        swapped, objections = guard.check_labels(parent, self.domain, self.shot_means, self.encoded.labels)
        costs, too_costly = guard.check_costs(parent, version)
        judged = version.head.judge(encoded.features[:, 0], encoded.patches[:, 0], self.threshold)
        objections = (objections + guard.check_twins(parent, lesson)) or too_costly  # the cause, if it is known
        objections += guard.check_collapse(version, judged.probabilities, lesson.labels[self.sample])
        unlike = guard.check_known(version, lesson.labels[self.sample], judged.reasons)
        found: dict[str, Any] = {"method": version.method, "costs": costs, "swapped": tuple(swapped)}
        checked = None
        if self.held_out and (version.taught.sum() > 1 or version.knows_only_normal):
            rows = scored(version, self.held_out, self.bench, self.threshold)
            checked, hits = Score.of(rows, version.class_names), are_right(rows)
            found["after"] = percent(hits)
            if not parent.head.linear.is_empty:
                found["before"] = percent(self.before)
                objections += guard.check_held_out(version, self.held_out, self.before, hits)
            objections += guard.check_none_right(hits)
            unlike = unlike or guard.check_known(version, self.held_out.labels, [row.reason for row in rows])
        shares = _voted(version, trial)
        answers, suspects, failing = self._own_answers(version, trial, shares[:, 0])
        cautions = (*guard.cautions_about(parent, version, self.domain), *failing, *unlike)
        choice = self.bench.choice if version.method != SUMS_ONLY else None
        found |= {"engine": choice and str(choice), "objections": tuple(objections), "cautions": cautions}
        draft = following(parent, version, self.origin).noting(**found)
        ran_on = choice or self.bench.encoder.runtime
        return Learned(draft, ran_on, answers, suspects, checked, *guard.fit_of(shares, trial.labels))

    def _own_answers(self, version: Version, trial: Trial, shares: Array) -> tuple[Rows, Rows, list[str]]:
        """An answer for each moment that one fold held, since the shots of a burst would vouch for each other.

        Then the suspects, which are all of a moment's shots or none; and a caution in their place if it fails on many.
        """
        own = self.moments[trial.shots]
        firsts = [each for each in np.unique(own).tolist() if not np.ptp(trial.folds[own == each])]
        labels, probabilities = self.lesson.labels[firsts], np.zeros((len(firsts), len(version.classes)))
        for row, first in zip(probabilities, firsts, strict=True):
            row[version.taught] = shares[own == first].mean(axis=0)
        failing, mistakes = guard.check_own_shots(probabilities, labels), (probabilities.argmax(axis=1) != labels).sum()
        name_of = self.names.__getitem__ if self.names else self.lesson.describe
        moments, answers, suspects = self.lesson.moments, [], []
        for first, label, row in zip(firsts, labels, probabilities, strict=True):
            by_class = dict(zip(version.class_names, row.tolist(), strict=True))
            answers.append(answer := ScoredPicture.of(name_of(first), self.lesson.label_of(first), by_class))
            can_tell = mistakes <= guard.FEW_MISTAKES or (labels == label).sum() >= _FEWEST_MOMENTS
            if can_tell and not failing and (odds := row.max() / max(row[label], 1e-9)) > _SUSPECT_ODDS:
                shots = np.flatnonzero(moments == first).tolist()
                suspects += [(odds, replace(answer, name=name_of(at))) for at in shots]
        return answers, [shot for _, shot in sorted(suspects, key=lambda each: -each[0])], failing

    def _encode(self, version: Version, stage: str) -> Encoded:
        encoded = self.bench.encode(version, self.lesson.part(self.sample), stage, self.views)
        _require_finite(encoded.features, encoded.patches)
        return encoded

    def _trained(self, version: Version, train: Train, shots: Shots, embeddings: Array) -> Version:
        """The version with what the method makes of the parent's prompts."""
        trained = train(Task(self.parent, shots, embeddings, self.settings, self.bench))
        _require_finite(trained.own_head.weight, *trained.state.values())
        return replace(version, state=trained.state, prompts=trained.prompts, own_head=trained.own_head)


def has_prompts_to_try(plain: Version, lesson: Shots) -> bool:
    """They need the embedding, two classes with shots to hold out, and no prompts in the image tower."""
    distinct = np.bincount(lesson.labels[np.unique(lesson.twins.firsts)])
    return int((distinct > 1).sum()) > 1 and not (plain.stops_early or len(plain.prompts.tokens))


def _voted(version: Version, trial: Trial) -> Array:
    return trial.probabilities(version.lessons, version.own_head.knows(trial.class_ids), version.tuning)


def _require_finite(*arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise _NotFiniteError


def _drifted(version: Version, before: Encoded, after: Encoded) -> Version:
    """Its sums, moved as far as the same shots show the way under the old prompts, `before`, and under its own."""
    some = evenly(len(before), _MOST_REGRESSED)
    old, moves = before.features[some, 0], after.features[some, 0] - before.features[some, 0]
    maps = [
        np.linalg.solve(old[:, span] @ old[:, span].T + _DRIFT_RIDGE * np.eye(len(old)), moves[:, span])
        for span in version.spans
    ]
    steps_of_windows = after.part(some, slice(1)).windows - before.part(some, slice(1)).windows
    shift, spread = mean_and_covariance(steps_of_windows)

    def moved(lesson: Sums) -> Sums:
        steps = [lesson.means[:, span] @ old[:, span].T @ own for span, own in zip(version.spans, maps, strict=True)]
        lesson = replace(lesson, means=(lesson.means + np.hstack(steps)).astype(np.float32))
        if not lesson.has_patches:
            return lesson
        # Its own patches have moved otherwise than these, and the more so the further these did.
        whitening = Gauge.of((lesson,), version.spans, version.tuning).whitening
        room = np.log1p(np.square(steps_of_windows @ whitening).mean() / np.exp(lesson.usuals.mean()))
        lesson = replace(lesson, usuals=lesson.usuals + room, strangers=lesson.strangers + room)
        return replace(lesson, patch_mean=lesson.patch_mean + shift, patch_covariance=lesson.patch_covariance + spread)

    step, slack = sketch_of(moves.mean(axis=0), version.spans), float(moves.var(axis=0).sum())
    points = (replace(point, sketch=point.sketch + step, reach=point.reach + slack) for point in version.corrections)
    return replace(version, lessons=tuple(map(moved, version.lessons)), corrections=tuple(points))


def scored(version: Version, pictures: Shots, bench: Workbench, threshold: float) -> Rows:
    """Any number of them, answered as a view with that `unknown_threshold` would."""
    pictures, rows = pictures.cut_as(version.cut), Rows()
    for encoded in bench.in_turn(version, pictures, "Checking"):
        judged = version.head.judge(encoded.features[:, 0], encoded.patches[:, 0], threshold)
        for index, at in enumerate(range(len(rows), len(rows) + len(encoded))):
            found = prediction_of(version, judged, index, pictures.doubts.get(pictures.places[at]), Demands(threshold))
            row = ScoredPicture.of(pictures.describe(at), pictures.label_of(at), found.probabilities)
            rows.append(replace(row, answer=found.label, reason=found.reason))
    return rows


def are_right(rows: Rows) -> Array:
    return np.array([row.answer == row.label for row in rows])


def percent(hits: Array) -> float:
    return round(100 * float(hits.mean()), 2)
