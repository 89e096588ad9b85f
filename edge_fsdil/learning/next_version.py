"""From a version and a lesson to the next version. `learn` and `evaluate` both come through here."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.head.corrections import sketch_of, uncontradicted
from edge_fsdil.head.head import Judged
from edge_fsdil.head.novelty import Gauge
from edge_fsdil.head.patches import mean_and_covariance
from edge_fsdil.head.sums import Encoded, Sums
from edge_fsdil.head.trial import Trial, tried
from edge_fsdil.learning import guard
from edge_fsdil.learning.edits import following
from edge_fsdil.learning.report import ScoredPicture
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import Method, Task
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Origin, Version
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import VIEWS, Shots
from edge_fsdil.workbench.workbench import Workbench

_MOST_TRIED = 2048  # shots, or four of each class; any more add only to the means
_MOST_VARIED = 64  # shots beyond four of each class; a larger lesson varies enough by itself
_DRIFT_RIDGE = 5.0  # a mean unlike every new shot is left where it is
_MOST_REGRESSED = 128
_SUSPECT_ODDS = 2.5  # of the answer against the label
_FEWEST_MOMENTS = 4  # of a class, for one of many mistakes to be put down to its label

log = logging.getLogger(__name__)


class Learned(NamedTuple):
    draft: Version  # with the guard's findings in its origin
    moments: Array = np.zeros(0, int)  # the first shot of each that was held out whole
    probabilities: Array = np.zeros(0)  # [moments, classes], each from heads that had seen nothing of it
    is_failing: bool = False  # on those
    right: float = 1.0  # the share of all held-out shots' views, which serves only to compare two ways to learn them
    loss: float = 0.0  # and their cross-entropy
    checked: Judged | None = None  # the pictures that were given to check with


class _NotFiniteError(ArithmeticError):
    pass


def learn(
    parent: Version,
    domain: str,
    lesson: Shots,
    method: Method,
    settings: Settings,
    bench: Workbench,
    held_out: Shots | None = None,
    unknown_threshold: float = 1.0,
) -> Learned:
    """Every picture is read before training starts. Where the default's prompts show no gain, the draft is `lda`'s."""
    stored_settings = msgspec.structs.asdict(settings)
    origin = Origin("learn", domain=domain, method=method.name, settings=stored_settings, images=len(lesson))
    try:
        learning = _Learning(parent, origin, domain, lesson, settings, bench, held_out, unknown_threshold)
        if method.name not in (DEFAULT_METHOD, SUMS_ONLY):
            return learning.checked(*learning.summed(learning.trained_whole(method), method.name))
        version, trial = learning.summed(learning.start, SUMS_ONLY)
        plain = learning.checked(version, trial)
        return learning.with_better_prompts(method, plain, trial) if method.name == DEFAULT_METHOD else plain
    except _NotFiniteError:  # the draft keeps the parent's model, so that even --force cannot make it do harm
        return Learned(following(parent, parent, msgspec.structs.replace(origin, objections=(guard.NOT_FINITE,))))


@dataclass
class _Learning:
    parent: Version
    origin: Origin
    domain: str
    lesson: Shots
    settings: Settings
    bench: Workbench
    held_out: Shots | None
    threshold: float

    def __post_init__(self) -> None:
        parent, lesson = self.parent, self.lesson
        distinct, few = np.unique(lesson.twins.firsts), 4 * len(lesson.present)
        self.sample = distinct[lesson.part(distinct).sample(max(_MOST_TRIED, few))]
        self.rest, self.views = np.setdiff1d(distinct, self.sample), VIEWS if len(distinct) <= few + _MOST_VARIED else 1
        self.encoded, self.moments = self._encode(parent, "Reading"), lesson.moments[self.sample]
        self.shot_means = self.encoded.features.mean(axis=1)  # of their views
        if self.held_out:
            self.before = are_right(judged_pictures(parent, self.held_out, self.bench, self.threshold), self.held_out)

        self.id = lesson.id_in(self.domain)  # a lesson that is taught again takes its own place
        self.start = replace(
            parent.with_lessons(tuple(each for each in parent.lessons if each.ids != (self.id,))),
            tuning=msgspec.structs.replace(parent.tuning, shrinkage=self.settings.shrinkage, blend=self.settings.blend),
            corrections=uncontradicted(parent.corrections, self.shot_means, self.encoded.labels, parent.spans),
        )

    def trained_whole(self, method: Method) -> Version:
        """As the papers have it. Their prompts move every feature, and so the older sums have to follow."""
        parts = self.bench.in_turn(self.parent, self.lesson, "Reading")
        embeddings = np.concatenate([encoded.features[..., self.parent.spans[-1]].copy() for encoded in parts])
        version = self._trained(self.start, method, self.lesson, embeddings)
        if not self.settings.correct_drift or np.array_equal(version.prompts.tokens, self.parent.prompts.tokens):
            return version
        return _drifted(version, self.encoded, self._encode(version, "Summing up"))

    def summed(self, version: Version, method: str) -> tuple[Version, Trial]:
        lesson, encoded = self.lesson, self._encode(version, "Summing up")
        earlier, own_head, spans, tuning = version.lessons, version.own_head, version.spans, version.tuning
        strangers = self.bench.strangers(version, lesson)
        sums, trial = tried(earlier, self.domain, encoded, self.moments, strangers, own_head, spans, tuning)
        for more in self.bench.in_turn(version, lesson.part(self.rest), "Summing up"):
            _require_finite(more.features)
            sums = sums.with_more(more.features[:, 0], more.labels)
        framing = lesson.framing
        sums = replace(sums, ids=(self.id,), pictures=np.bincount(lesson.labels)[lesson.present])
        sums = replace(sums, outlines=lesson.outlines, rotation=framing.known_rotation)
        region = framing.region if isinstance(framing.region, Region) and len(framing.watched) <= 1 else None
        return replace(version.with_lessons((*earlier, sums)), method=method, region=region), trial

    def with_better_prompts(self, method: Method, plain: Learned, trial: Trial) -> Learned:
        """They are trained on each half of the shots and tried on the other, and only after a gain on all."""
        if plain.draft.stops_early or not has_prompts_to_try(self.parent, self.lesson):  # they act on the embedding
            return plain

        def trained_on(shots: Array) -> Version:
            embeddings = self.encoded.features[shots, :, self.parent.spans[-1]]
            return self._trained(plain.draft, method, self.lesson.part(self.sample[shots]), embeddings)

        *earlier, sums = plain.draft.lessons
        retrial, halves, all_shots = trial, trial.folds % 2, np.arange(len(self.encoded))
        try:
            for half in np.unique(halves):
                trained = trained_on(np.setdiff1d(all_shots, trial.shots[halves == half]))
                retrial = retrial.with_own_logits(trained.own_head, self.encoded, halves == half)
            lessons = (*earlier, retrial.as_evidence(sums))
            before, after = _voted(plain.draft, trial), retrial.probabilities(lessons, True, self.start.tuning)
            if not (shortcoming := guard.lack_of_gain(before, after, trial.labels)):
                better = self.checked(replace(trained_on(all_shots), lessons=lessons, method=method.name), retrial)
                if not (shortcoming := guard.shortcoming(better.draft.origin, plain.draft.origin)):
                    return better
        except _NotFiniteError:
            shortcoming = guard.NOT_FINITE
        log.info("The trained prompts are not used. %s", shortcoming)
        return plain

    def checked(self, version: Version, trial: Trial) -> Learned:
        parent, lesson, encoded = self.parent, self.lesson, self._encode(version, "Summing up")
        swapped, objections = guard.check_labels(parent, self.domain, self.shot_means, self.encoded.labels)
        costs, too_costly = guard.check_costs(parent, version)
        judged = version.head.judge(encoded.features[:, 0], encoded.patches[:, 0], self.threshold)
        objections = (objections + guard.check_twins(parent, lesson)) or too_costly  # the cause, if it is known
        objections += guard.check_collapse(version, judged.probabilities, lesson.labels[self.sample])
        unlike = guard.check_known(version, lesson.part(self.sample), judged)
        found: dict[str, Any] = {"method": version.method, "costs": costs, "swapped": tuple(swapped)}
        checked = None
        if self.held_out and (version.taught.sum() > 1 or version.knows_only_normal):
            checked = judged_pictures(version, self.held_out, self.bench, self.threshold)
            found["after"] = percent(hits := are_right(checked, self.held_out))
            if not parent.head.linear.is_empty:
                found["before"] = percent(self.before)
                objections += guard.check_held_out(version, self.held_out, self.before, hits)
            objections += guard.check_none_right(hits)
            unlike = unlike or guard.check_known(version, self.held_out, checked)
        shares = _voted(version, trial)
        moments, probabilities = self._by_moment(version, trial, shares[:, 0])
        failing = guard.check_own_shots(probabilities, lesson.labels[moments])
        cautions = (*guard.cautions_about(parent, version, self.domain), *failing, *unlike)
        engine = str(self.bench.choice) if self.bench.choice and version.method != SUMS_ONLY else None
        found |= {"engine": engine, "objections": tuple(objections), "cautions": cautions}
        draft = following(parent, version, msgspec.structs.replace(self.origin, **found))
        return Learned(draft, moments, probabilities, bool(failing), *guard.fit_of(shares, trial.labels), checked)

    def _by_moment(self, version: Version, trial: Trial, shares: Array) -> tuple[Array, Array]:
        """Only the moments that one fold held: the shots of a burst would vouch for each other."""
        own = self.moments[trial.shots]
        moments = np.array([each for each in np.unique(own) if not np.ptp(trial.folds[own == each])], int)
        probabilities = np.zeros((len(moments), len(version.classes)))
        for row, moment in zip(probabilities, moments, strict=True):
            row[version.taught] = shares[own == moment].mean(axis=0)
        return moments, probabilities

    def _encode(self, version: Version, stage: str) -> Encoded:
        encoded = self.bench.encode(version, self.lesson.part(self.sample), stage, self.views)
        _require_finite(encoded.features, encoded.patches)
        return encoded

    def _trained(self, version: Version, method: Method, shots: Shots, embeddings: Array) -> Version:
        """The version with what the method makes of the parent's prompts."""
        trained = method.train(Task(self.parent, shots, embeddings, self.settings, self.bench))
        _require_finite(trained.head.weight, *trained.state.values())
        return replace(version, state=trained.state, prompts=trained.prompts, own_head=trained.head)


def has_prompts_to_try(parent: Version, lesson: Shots) -> bool:
    """They need two classes with shots to hold out. Beside prompts in the image tower, none are trained."""
    distinct = np.bincount(lesson.labels[np.unique(lesson.twins.firsts)])
    return int((distinct > 1).sum()) > 1 and not len(parent.prompts.tokens)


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


def answers_and_suspects(
    learned: Learned, lesson: Shots, name_of: Callable[[int], str]
) -> tuple[list[ScoredPicture], list[ScoredPicture]]:
    """The shots of a moment have one answer, and are all suspect or none. The clearest suspects come first."""
    names, moments, answers, suspects = learned.draft.class_names, lesson.moments, [], []
    labels = lesson.labels[learned.moments]
    mistakes = sum(shares.argmax() != label for shares, label in zip(learned.probabilities, labels, strict=True))
    for first, label, shares in zip(learned.moments.tolist(), labels, learned.probabilities, strict=True):
        answers.append(answer := ScoredPicture.of(name_of(first), label, shares, names))
        can_tell = mistakes <= guard.FEW_MISTAKES or (labels == label).sum() >= _FEWEST_MOMENTS
        if can_tell and not learned.is_failing and (odds := shares.max() / max(shares[label], 1e-9)) > _SUSPECT_ODDS:
            suspects += [(odds, replace(answer, name=name_of(at))) for at in np.flatnonzero(moments == first).tolist()]
    return answers, [shot for _, shot in sorted(suspects, key=lambda each: -each[0])]


def judged_pictures(version: Version, pictures: Shots, bench: Workbench, threshold: float) -> Judged:
    parts = bench.in_turn(version, pictures := pictures.cut_as(version.cut), "Checking")
    found = [version.head.judge(encoded.features[:, 0], encoded.patches[:, 0], threshold) for encoded in parts]
    probabilities, novelties, reasons = zip(*found, strict=True)
    own = zip(pictures.places.tolist(), itertools.chain(*reasons), strict=True)
    doubts = [pictures.doubts.get(place) or reason for place, reason in own]
    return Judged(np.concatenate(probabilities), np.concatenate(novelties), doubts)


def are_right(judged: Judged, pictures: Shots) -> Array:
    """Unknown never is."""
    hits: Array = (judged.probabilities.argmax(axis=1) == pictures.labels) & [not each for each in judged.reasons]
    return hits


def percent(hits: Array) -> float:
    return round(100 * float(hits.mean()), 2)


def checked_answers(judged: Judged, pictures: Shots, names: list[str]) -> Iterator[ScoredPicture]:
    for at, (shares, reason) in enumerate(zip(judged.probabilities, judged.reasons, strict=True)):
        answer = ScoredPicture.of(pictures.describe(at), pictures.labels[at], shares, names)
        yield replace(answer, answer=None, reason=reason) if reason else answer
