"""From a version and a lesson to the next version. `learn` and `evaluate` both come through here."""

import itertools
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.head.corrections import uncontradicted
from edge_fsdil.head.head import Judged
from edge_fsdil.head.sums import Encoded
from edge_fsdil.head.trial import Trial, tried
from edge_fsdil.learning import guard
from edge_fsdil.learning.drift import drifted
from edge_fsdil.learning.label_set import following
from edge_fsdil.pictures.region import Region
from edge_fsdil.prompts.methods import Method, Task, Trained
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Origin, Version
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import VIEWS, Shots
from edge_fsdil.workbench.workbench import Workbench

_MOST_TRIED = 2048  # shots, or four of each class; any more add only to the means
_MOST_VARIED = 64  # shots beyond four of each class; a larger lesson varies enough by itself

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
    origin = Origin(
        "learn", domain=domain, method=method.name, settings=msgspec.structs.asdict(settings), images=len(lesson)
    )
    try:
        learning = _Learning(parent, origin, lesson, settings, bench, held_out, unknown_threshold)
        if method.name not in (DEFAULT_METHOD, SUMS_ONLY):
            return learning.checked(*learning.summed(learning.trained_whole(method), method.name))
        plain = learning.checked(*(summed := learning.summed(learning.start, SUMS_ONLY)))
        return learning.with_better_prompts(method, plain, summed[1]) if method.name == DEFAULT_METHOD else plain
    except _NotFiniteError:  # the draft keeps the parent's model, so that even --force cannot make it do harm
        refused = msgspec.structs.replace(origin, objections=(guard.NOT_FINITE,))
        return Learned(following(parent, parent, refused))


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


class _Learning:
    def __init__(
        self,
        parent: Version,
        origin: Origin,
        lesson: Shots,
        settings: Settings,
        bench: Workbench,
        held_out: Shots | None,
        threshold: float,
    ) -> None:
        self.parent, self.origin, self.lesson, self.settings, self.bench = parent, origin, lesson, settings, bench
        self.held_out, self.threshold, self.domain = held_out, threshold, str(origin.domain)
        distinct, few = np.unique(lesson.twins.firsts), 4 * len(lesson.present)
        self.sample = distinct[lesson.part(distinct).sample(max(_MOST_TRIED, few))]
        self.rest, self.views = np.setdiff1d(distinct, self.sample), VIEWS if len(distinct) <= few + _MOST_VARIED else 1
        self.encoded = self._encode(parent, "Reading")
        self.before = are_right(judged_pictures(parent, held_out, bench, threshold), held_out) if held_out else None
        self.moments = lesson.moments[self.sample]

        self.id = lesson.id_in(self.domain)  # a lesson that is taught again takes its own place
        self.start = replace(
            parent.with_lessons(tuple(each for each in parent.lessons if each.ids != (self.id,))),
            tuning=msgspec.structs.replace(parent.tuning, shrinkage=settings.shrinkage, blend=settings.blend),
            corrections=uncontradicted(
                parent.corrections, self.encoded.features.mean(axis=1), self.encoded.labels, parent.spans
            ),
        )

    def trained_whole(self, method: Method) -> Version:
        """As the papers have it. Their prompts move every feature, and so the older sums have to follow."""
        parts = self.bench.in_turn(self.parent, self.lesson, "Reading")
        embeddings = np.concatenate([encoded.features[..., self.parent.spans[-1]].copy() for encoded in parts])
        version = _with(self.start, self._train(method, self.lesson, embeddings))
        if not self.settings.correct_drift or np.array_equal(version.prompts.tokens, self.parent.prompts.tokens):
            return version
        return drifted(version, self.encoded, self._encode(version, "Summing up"))

    def summed(self, version: Version, method: str) -> tuple[Version, Trial]:
        lesson, encoded = self.lesson, self._encode(version, "Summing up")
        strangers = self.bench.strangers(version, lesson)
        sums, trial = tried(
            version.lessons,
            self.domain,
            encoded,
            self.moments,
            strangers,
            version.own_head,
            version.spans,
            version.tuning,
        )
        for more in self.bench.in_turn(version, lesson.part(self.rest), "Summing up"):
            _require_finite(more.features)
            sums = sums.with_more(more.features[:, 0], more.labels)
        sums = replace(
            sums,
            pictures=np.bincount(lesson.labels)[lesson.present],
            ids=(self.id,),
            outlines=lesson.outlines,
            rotation=lesson.framing.known_rotation,
        )
        region, is_only_view = lesson.framing.region, len(lesson.framing.watched) <= 1
        region = region if isinstance(region, Region) and is_only_view else None
        return replace(version.with_lessons((*version.lessons, sums)), method=method, region=region), trial

    def with_better_prompts(self, method: Method, plain: Learned, trial: Trial) -> Learned:
        """They are trained on each half of the shots and tried on the other, and only after a gain on all."""
        if plain.draft.stops_early or not has_prompts_to_try(self.parent, self.lesson):  # they act on the embedding
            return plain
        *earlier, sums = plain.draft.lessons
        retrial, halves = trial, trial.folds % 2
        try:
            for half in np.unique(halves):
                trained = self._train_names(
                    method, np.setdiff1d(np.arange(len(self.encoded)), trial.shots[halves == half])
                )
                retrial = retrial.with_own_logits(trained.head, self.encoded, halves == half)
            lessons = (*earlier, retrial.as_evidence(sums))
            shares = self._shares(plain.draft, trial), retrial.probabilities(lessons, True, self.start.tuning)
            if not (shortcoming := guard.lack_of_gain(*shares, trial.labels)):
                trained = self._train_names(method, np.arange(len(self.encoded)))
                version = replace(_with(plain.draft, trained), lessons=lessons, method=method.name)
                better = self.checked(version, retrial)
                if not (shortcoming := guard.shortcoming(better.draft.origin, plain.draft.origin)):
                    return better
        except _NotFiniteError:
            shortcoming = guard.NOT_FINITE
        log.info("The trained prompts are not used. %s", shortcoming)
        return plain

    def checked(self, version: Version, trial: Trial) -> Learned:
        parent, lesson, encoded = self.parent, self.lesson, self._encode(version, "Summing up")
        swapped, objections = guard.check_labels(
            parent, self.domain, self.encoded.features.mean(axis=1), self.encoded.labels
        )
        costs, too_costly = guard.check_costs(parent, version)
        judged = version.head.judge(encoded.features[:, 0], encoded.patches[:, 0], self.threshold)
        objections = (objections + guard.check_twins(parent, lesson)) or too_costly  # the cause, if it is known
        objections += guard.check_collapse(version, judged.probabilities, lesson.labels[self.sample])
        cautions = guard.check_lone_class(version) or guard.check_absent_classes(version, self.domain)
        cautions += guard.check_replaced(parent, version)
        unlike = guard.check_known(version, lesson.part(self.sample), judged)
        found: dict[str, Any] = {"method": version.method, "costs": costs, "swapped": tuple(swapped)}
        checked = None
        if self.held_out and self.before is not None and (version.taught.sum() > 1 or version.knows_only_normal):
            checked = judged_pictures(version, self.held_out, self.bench, self.threshold)
            found["after"] = percent(hits := are_right(checked, self.held_out))
            if not parent.head.linear.is_empty:
                found["before"] = percent(self.before)
                objections += guard.check_held_out(version, self.held_out, self.before, hits)
            objections += guard.check_none_right(hits)
            unlike = unlike or guard.check_known(version, self.held_out, checked)
        shares = self._shares(version, trial)
        moments, probabilities = self._by_moment(version, trial, shares[:, 0])
        failing = guard.check_own_shots(probabilities, lesson.labels[moments])
        found |= {"objections": tuple(objections), "cautions": tuple(cautions + failing + unlike)}
        engine = str(self.bench.choice) if self.bench.choice and version.method != SUMS_ONLY else None
        draft = following(parent, version, msgspec.structs.replace(self.origin, engine=engine, **found))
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

    def _train_names(self, method: Method, shots: Array) -> Trained:
        embeddings = self.encoded.features[shots, :, self.parent.spans[-1]]
        return self._train(method, self.lesson.part(self.sample[shots]), embeddings)

    def _train(self, method: Method, shots: Shots, embeddings: Array) -> Trained:
        trained = method.train(Task(self.parent, shots, embeddings, self.settings, self.bench))
        _require_finite(trained.head.weight, *trained.state.values())
        return trained

    def _shares(self, version: Version, trial: Trial) -> Array:
        return trial.probabilities(version.lessons, version.own_head.knows(trial.class_ids), version.tuning)


def has_prompts_to_try(parent: Version, lesson: Shots) -> bool:
    """They need two classes with shots to hold out. Beside prompts in the image tower, none are trained."""
    distinct = np.bincount(lesson.labels[np.unique(lesson.twins.firsts)])
    return int((distinct > 1).sum()) > 1 and not len(parent.prompts.tokens)


def _with(version: Version, trained: Trained) -> Version:
    return replace(version, state=trained.state, prompts=trained.prompts, own_head=trained.head)


def _require_finite(*arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise _NotFiniteError


def percent(hits: Array) -> float:
    return round(100 * float(hits.mean()), 2)
