"""The commands that start or teach a classifier: init, learn, classes add and correct."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from edge_fsdil import Classifier, Correction, EdgeFsdilError, LearnResult
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.cli import guided, options
from edge_fsdil.cli.classifier import status_lines
from edge_fsdil.cli.options import NOT_ACTIVATED, Camera, ClassName, From, Group, Running, at_most_one, words
from edge_fsdil.cli.terminal import Tell, emit, note, progress_bar, show_advice
from edge_fsdil.core.names import clean_class_names, name_key, name_order, quoted
from edge_fsdil.core.paths import expanded
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, SMALL_BACKBONE
from edge_fsdil.pictures.folders import read_class, read_examples
from edge_fsdil.pictures.labels import read_class_list
from edge_fsdil.prompts.methods import method_for
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import crop_views, labelled_views
from edge_fsdil.site.scoring import flags_of
from edge_fsdil.versions.store import Home
from edge_fsdil.watching.capture import open_camera, remember_camera, require_real_picture
from edge_fsdil.watching.priority import behind_inference
from edge_fsdil.workbench.shots import choose_shots

_ByClass = dict[str, list[Any]]  # pictures, in any form

_MOST_HELD_OUT = 50  # per class, of what --shots leaves over
_MOST_SUSPECTS = 20


@dataclass
class Start(Group):
    """`init`'s flags, which `learn` takes too."""

    classes: Annotated[str | None, Option(help="Class names, separated by commas.")] = None
    classes_file: Annotated[Path | None, Option(help="A text file with one class name per line.")] = None
    backbone: options.Backbone = None
    image_size: options.ImageSize = None

    def __post_init__(self) -> None:
        at_most_one(classes=self.classes, classes_file=self.classes_file)
        listed = read_class_list(self.classes_file) if self.classes_file else None
        self.names = listed if self.classes is None else words(self.classes)

    def create(self, site: SiteFolder, found: list[str], **choices: Any) -> Classifier:
        """`found` are the classes of the pictures at hand, for when the flags name none."""
        names = found if self.names is None else self.names
        if self.backbone is None and sys.stderr.isatty():
            note(f"The backbone will be {DEFAULT_BACKBONE}. It cannot be changed later without new pictures.")
            if codes := [name for name in names if re.search(r"\d", name) or not re.search(r"[A-Za-z]{3}", name)]:
                note(f"Names like {quoted(codes, 2)} mean little to CLIP: consider --backbone {SMALL_BACKBONE}.")
        return Classifier.create(site, names, self.backbone or DEFAULT_BACKBONE, self.image_size, **choices)

    def open(self, site: SiteFolder, name: str, view: str | None, found: list[str]) -> Classifier:
        """A new one is written once its first lesson has a version. The flags may be repeated, but change nothing."""
        home = site.homes()[name]
        if not Home(home).exists():
            if not self.names and not found:
                raise EdgeFsdilError(f"There is no classifier in {home} yet.", "Name its classes with --classes a,b.")
            if self.names is None:
                note(f"Found {len(found)} classes: {quoted(found, 50)}.")
            return self.create(site, found, defer=True, classifier=name, view=view)
        classifier = Classifier(site, classifier=name, view=view)
        status = classifier.status()
        folder = expanded((self.backbone or "").removeprefix("local-dir:")).resolve()
        is_same_folder = str(folder) == status.backbone.removeprefix("local-dir:")
        agreements = {
            "--classes": self.names is None or set(map(name_key, self.names)) == set(map(name_key, status.classes)),
            "--backbone": self.backbone in (None, status.backbone) or is_same_folder,
            "--image-size": self.image_size in (None, status.image_size),
        }
        for flag, agrees in agreements.items():
            if not agrees:
                raise EdgeFsdilError(
                    f"{flag} differs from what {status.home} was started with: "
                    f"{status.backbone} at {status.image_size} px, for {', '.join(status.classes[:12])}.",
                    f"Leave {flag} out, use `edge-fsdil classes`, or start another home with --home.",
                )
        return classifier


@dataclass
class Source(Running):
    """The classifier, and the view through which it gets its pictures."""

    view: options.View = None
    camera: Camera = None

    def locate(self) -> tuple[SiteFolder, str, str | None]:
        """Whole pictures need a view, unless the classifier's own home was named, which takes them cut out."""
        site, given = self.find()
        setup = site.setup()
        name, home = site.choose_classifier(given, self.view)
        views = setup.views_using(home)
        if site.named_camera is not None:
            views = [view for view in views if view.camera == choose_name(self.camera, setup.cameras, "camera")]
        if self.view is None and len(views) != 1 and Home(self.folder).path.resolve() == home:
            return site, name, None
        return site, name, choose_name(self.view, [view.name for view in views], "view")

    def open_located(self) -> Classifier:
        site, name, view = self.locate()
        return Classifier(site, classifier=name, view=view)


@dataclass
class Learning(Source):
    """A lesson for that classifier."""

    from_: From = None
    shots: Annotated[
        int | None, Option(min=1, help="Pictures per class. Default: 4 from a camera, all from a folder.")
    ] = None
    countdown: Annotated[
        float | None, Option(min=0, max=3600, help="Wait this many seconds for each class, not for Enter.")
    ] = None
    method: Annotated[str | None, Option(help="pgo-lda (the default), pgo-ben, lda or vprompt.")] = None
    epochs: options.Epochs = None
    seed: Annotated[int, Option(min=0, help="The same seed and pictures give the same version.")] = 0
    force: Annotated[bool, Option("--force", help="Activate the result even if the guard objects.")] = False
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A learning setting from docs/settings.md; may be repeated."),
    ] = None

    def lesson(self, domain: str, **more: Any) -> Lesson:
        """Without its pictures. It is checked before anyone poses for the camera."""
        settings = {"epochs": self.epochs, "seed": self.seed} | options.pairs(self.assignments)
        return Lesson(domain, method=self.method, settings=settings, force=self.force, **more)


@dataclass
class LearningDomain(Learning):
    labels: options.Labels = None
    only: Annotated[str | None, Option(help="Only these classes, separated by commas.")] = None
    check: options.Check = None
    afresh: Annotated[
        bool, Option("--afresh", help="Forget the earlier lessons, and keep the classes. `rollback` undoes it.")
    ] = False
    mirrored: Annotated[
        bool, Option("--mirrored", help="The class folders in --from are mirrored, as Teachable Machine's webcam is.")
    ] = False

    def wanted(self, pictures: Mapping[str, Sequence[Any]]) -> _ByClass:
        keys = set(map(name_key, words(self.only)))
        return {name: list(own) for name, own in pictures.items() if not keys or name_key(name) in keys}

    def class_names(self, classifier: Classifier, found: Iterable[str]) -> list[str]:
        """Those that are to be taught. It refuses an unknown class or method before anyone poses for the camera."""
        version = classifier.store.version()
        method_for(version, self.method)
        indices = dict.fromkeys(map(version.class_index, words(self.only) or found))
        return [version.class_names[index] for index in indices] or version.class_names


def init(start: Start, running: Running, folder: From = None, camera: Camera = None) -> None:
    """Start a classifier. With CLIP it already classifies by the names."""
    at_most_one(classes=start.classes, classes_file=start.classes_file, from_=folder)
    if start.names is None and folder is None:
        raise BadParameter("Name the classes with --classes, --classes-file or --from.")
    site, name = running.find(camera=camera)
    if site.named_camera is not None:
        raise BadParameter("This site names its cameras in site.toml, so leave --camera out.")
    classifier = start.create(site, list(read_examples(folder).learn) if folder else [], classifier=name)
    if camera is not None:
        remember_camera(site, is_chosen=True)
    status = classifier.status()
    running.report(status, *status_lines(status))


def learn(
    learning: LearningDomain,
    start: Start,
    domain: Annotated[str, Option(help="A name for these conditions, such as night.")],
) -> None:
    """Learn a domain from the camera or a folder. An empty home gets `init` first.

    A version from the sums is active at once. Trained prompts then take its place, if held-out shots show a gain.
    """
    if learning.mirrored and (learning.labels or not learning.from_):
        raise BadParameter("--mirrored needs --from, and takes no --labels.")
    lesson = learning.lesson(domain, afresh=learning.afresh)
    with behind_inference():
        if learning.labels:
            lessons = list(_lessons_of_table(learning, start, lesson, learning.labels))  # all are checked first
            results = [_teach(learning, classifier, own, untaught={}) for classifier, own in lessons]
        else:
            results = [_teach(learning, *_lesson_through_view(learning, start, lesson))]
    if not all(result.activated for result in results):
        raise Exit(NOT_ACTIVATED)


def _lessons_of_table(
    learning: LearningDomain, start: Start, lesson: Lesson, table: Path
) -> Iterator[tuple[Classifier, Lesson]]:
    site, given = learning.find(camera=None)  # here it only chooses among the rows
    if not (learning.from_ or options.has_recordings(site)) or learning.check:
        raise BadParameter("--labels needs --from FRAMES or VIDEO, and takes no --check: `score --labels` checks it.")
    by_classifier = labelled_views(site.setup(), table, learning.from_, learning.camera, learning.view)
    for name in [choose_name(given, by_classifier, "classifier")] if given else by_classifier:
        labels = sorted(by_classifier[name], key=name_order)
        classifier = start.open(site, name, None, labels)
        learning.class_names(classifier, labels)
        # The rest are the shots' neighbours, so none is held out.
        chosen, rest = choose_shots(learning.wanted(by_classifier[name]), learning.shots, learning.seed)
        crops = crop_views(site.setup(), itertools.chain(*chosen.values()), classifier.store.version().cut)
        pictures = {label: [crops[each] for each in own] for label, own in chosen.items()}
        names = {label: [f"{each.frame_name}, view {each.view.name}" for each in own] for label, own in chosen.items()}
        flags = flags_of(site, name, learning.view, learning.from_, table)._replace(has_more=any(rest.values()))
        yield classifier, replace(lesson, pictures=pictures, names=names, flags=flags)


def _lesson_through_view(learning: LearningDomain, start: Start, lesson: Lesson) -> tuple[Classifier, Lesson, _ByClass]:
    """From a folder or the camera. Also returns the pictures to check with whose classes it is not taught."""
    site, name, view = learning.locate()
    if site.setup().is_flat:
        at_most_one(camera=learning.camera, from_=learning.from_)
    folder, region = learning.from_, site.setup().sight(site.homes()[name], view).framing.unturned_region
    found, split, untaught = read_examples(folder, region, are_mirrored=learning.mirrored) if folder else ({}, {}, {})
    pictures, rest = choose_shots(learning.wanted(found), learning.shots, learning.seed)
    spare = {label: own[:_MOST_HELD_OUT] for label, own in rest.items() if own}
    held_out = learning.wanted(split) or spare.copy()
    if learning.check:
        checks = read_examples(learning.check, region)
        held_out, untaught = checks.held_out, checks.untaught

    classifier = start.open(site, name, view, list(found))
    names, version = learning.class_names(classifier, found), classifier.store.version()
    for label in list(held_out):
        if len(version.classes) == 1 and name_key(label) != name_key(version.class_names[0]):
            untaught[label] = held_out.pop(label)  # what a classifier of one class should call unknown
        else:
            version.class_index(label)
    if folder is None:
        pictures = guided.capture(classifier, names, learning.shots, learning.countdown)
    flags, is_left_over = classifier.flags(folder)._replace(has_more=bool(spare)), not (learning.check or split)
    lesson = replace(lesson, pictures=pictures, held_out=held_out, is_left_over=is_left_over, flags=flags)
    return classifier, lesson, untaught


def add_class(
    learning: Learning,
    name: ClassName,
    domain: Annotated[str | None, Option(help="Where they were taken. Default: the domain learned last.")] = None,
) -> None:
    """Add a class, from the camera or from its folder of pictures. The method is by default the active version's."""
    at_most_one(camera=learning.camera, from_=learning.from_)
    classifier = learning.open_located()
    version = classifier.store.version()
    name = clean_class_names([*version.class_names, name])[-1]
    learning.method = learning.method or version.method
    lesson = learning.lesson(domain or version.latest_domain, new_class=name)
    with behind_inference():
        if learning.from_ is None:
            pictures: _ByClass = guided.capture(classifier, [name], learning.shots, learning.countdown)
        else:
            found = read_class(learning.from_, name, version.class_names, classifier.framing.unturned_region)
            pictures, _ = choose_shots({name: found}, learning.shots, learning.seed)
        if not _teach(learning, classifier, replace(lesson, pictures=pictures), untaught={}).activated:
            raise Exit(NOT_ACTIVATED)


def _teach(source: Source, classifier: Classifier, lesson: Lesson, untaught: _ByClass) -> LearnResult:
    def tell_first(first: LearnResult) -> None:
        note(f"Version {first.version}, from the lesson's sums, is active already. Checking it further.")

    tell, found_before = source.tell, classifier.store.version().found_region
    if len(classifier.site.homes()) > 1:
        note(f"Teaching the classifier {classifier.name!r}.")
    try:
        with progress_bar() as progress:
            result = classifier.prepare(lesson).teach(progress, tell_first)
    finally:  # also after Ctrl-C in the second phase
        if source.camera is not None:
            remember_camera(classifier.site, is_chosen=True)
    runtime = f"{result.method}, {result.backbone}, {result.engine} {result.precision} on {result.device}"
    tell(f"Learned {result.domain!r} from {result.images} pictures in {result.seconds:.1f} s: {runtime}.")
    if result.found_region and result.found_region != found_before:
        tell(f"It reads only the part {result.found_region} of the picture, which tells the classes apart better.")
        shown = [own[0] for own in map(list, lesson.pictures.values()) if own] if sys.stderr.isatty() else []
        guided.preview([*classifier.framing.crops(shown, classifier.store.home.read(result.version).cut)])
    if result.after is not None:
        before = "nothing learned" if result.before is None else f"{result.before:.1f}%"
        accuracies = f"{before} before, {result.after:.1f}% after"
        tell(f"On {result.checked_images} pictures that it did not train on: {accuracies}.")
    elif not untaught:
        tell("There is no accuracy before and after, since that takes pictures from another time: `learn --check DIR`.")
    for name, own in untaught.items() if result.activated else ():
        unknown = sum(found.label is None for found in classifier.predict(own))
        tell(f"Of {len(own)} pictures of {name!r}, which it did not train on, {unknown} read unknown.")
    if result.costs:
        tell(costs_in_words(result.costs))
    _tell_of_own_shots(result, tell)
    for objection in result.objections:
        note(f"{'Overridden' if result.activated else 'Refused'}: {objection}")
    if result.activated:
        tell(f"Version {result.version} is active. `{source.rollback_command(classifier)}` undoes it.")
    else:
        anyway = source.rollback_command(classifier, result.version)
        tell(f"Version {result.version} is stored but not active. Learn again, or use it anyway: `{anyway}`.")
    show_advice(result.advice, tell)
    if source.as_json:
        emit(asdict(result) | {"classifier": classifier.name})
    return result


def _tell_of_own_shots(result: LearnResult, tell: Tell) -> None:
    if result.report:
        right, shots = result.report.right, result.report.images
        tell(f"It gets {right} of {shots} of its own shots right when each is left out, which is no accuracy.")
    for shot in result.suspects[:_MOST_SUSPECTS]:
        sureness = max(shot.probabilities.values())
        tell(f"Check {shot.name}: it is labelled {shot.label!r}, and looks like {shot.answer!r} ({sureness:.0%}).")
    if len(result.suspects) > _MOST_SUSPECTS:
        tell(f"{len(result.suspects) - _MOST_SUSPECTS} more labels are suspect; --json lists them all.")
    if result.suspects:
        tell(f"If a label is wrong, {'roll back, ' if result.activated else ''}put it right, and learn again.")


def correct(
    source: Source,
    label: Annotated[str, Argument(help="The right class.")],
    path: Annotated[Path | None, Argument(help="A picture of the whole frame. Default: what the camera sees.")] = None,
    domain: Annotated[str | None, Option(help="Default: the known domain that the picture is most like.")] = None,
) -> None:
    """Put one wrong answer right, in about a second. A running process follows at once."""
    at_most_one(path=path, camera=source.camera)
    classifier = source.open_located()
    version = classifier.store.version()
    # One picture of a fault is too little for a lesson, which would cost a classifier of what is normal dearly.
    is_new = version.knows_only_normal and name_key(label) not in map(name_key, version.class_names)
    if not is_new:
        version.class_index(label)
    if path:
        crop = classifier.framing.crop(path, version.cut)
    else:
        with open_camera(classifier.site, classifier.require_view().camera) as camera:
            require_real_picture(frame := camera.fresh_frame(), camera.address)
        crop = classifier.require_view().shot(frame, version.cut)
    if is_new:
        classifier.name_class(label)
        note(f"Added the class {label!r}, which only its corrected pictures will read as.")
    done = classifier.correct(crop, label, domain=domain)
    if not done.activated:
        anyway = source.rollback_command(classifier, done.version)
        source.report(done, f"Refused: {' '.join(done.objections)} To use it anyway: `{anyway}`.")
        raise Exit(NOT_ACTIVATED)
    back = source.rollback_command(classifier, version.number if is_new else None)
    source.report(done, f"{_outcome(done)} Version {done.version} is active. `{back}` undoes it.")


def _outcome(done: Correction) -> str:
    was, now = ("unknown" if each is None else repr(each) for each in (done.was, done.now))
    if done.fixed:
        text = f"Corrected the picture to {done.label!r} in {done.domain!r}."
        text += f" It read {now} already." if was == now else f" It read {was}, and now reads {now}."
    else:
        text = f"Noted the picture as {done.label!r} in {done.domain!r}."
        text += f" It still reads {now} ({done.reason})." if done.reason else f" It still reads {now}."
    return text + "".join(f" It takes the place of the correction in version {number}." for number in done.replaced)
