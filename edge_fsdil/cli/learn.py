"""The commands that start or teach a classifier: init, learn, classes add, correct and merge."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, BadParameter, Exit, Option

from edge_fsdil import Classifier, EdgeFsdilError, LearnResult
from edge_fsdil.api import framing_of
from edge_fsdil.classifier.lesson import Lesson
from edge_fsdil.classifier.transfer import merge_versions
from edge_fsdil.cli import guided, options
from edge_fsdil.cli.classifier import ClassName, show_status
from edge_fsdil.cli.output import emit, note, progress_bar, report, say, show_advice
from edge_fsdil.core.names import clean_class_names, name_key, name_order, quoted
from edge_fsdil.core.paths import expanded
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, SMALL_BACKBONE
from edge_fsdil.pictures.examples import read_class, read_examples
from edge_fsdil.pictures.labels import read_class_list
from edge_fsdil.prompts.methods import method_for
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.flags import flags_of
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import crop_views, labelled_views
from edge_fsdil.versions.store import Home
from edge_fsdil.watching.capture import open_camera, remember_camera, require_real_picture
from edge_fsdil.watching.priority import behind_inference
from edge_fsdil.workbench.shots import choose_shots

NOT_ACTIVATED = 3
_MOST_HELD_OUT = 50  # per class, of what --shots leaves over
_MOST_SUSPECTS = 20

Item = TypeVar("Item")


@dataclass
class Start:
    """`init`'s flags, which `learn` takes too."""

    classes: Annotated[str | None, Option(help="Class names, separated by commas.")] = None
    classes_file: Annotated[Path | None, Option(help="A text file with one class name per line.")] = None
    backbone: options.Backbone = None
    image_size: options.ImageSize = None

    def __post_init__(self) -> None:
        options.at_most_one(classes=self.classes, classes_file=self.classes_file)
        listed = read_class_list(self.classes_file) if self.classes_file else None
        self.names = listed if self.classes is None else options.words(self.classes)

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
        if not Home(home := site.homes()[name]).exists():
            if not self.names and not found:
                raise EdgeFsdilError(f"There is no classifier in {home} yet.", "Name its classes with --classes a,b.")
            if self.names is None:
                note(f"Found {len(found)} classes: {quoted(found, 50)}.")
            return self.create(site, found, defer=True, classifier=name, view=view)
        status = (classifier := Classifier(site, classifier=name, view=view)).status()
        folder = expanded((self.backbone or "").removeprefix("local-dir:")).resolve()
        is_same_folder = str(folder) == status.backbone.removeprefix("local-dir:")
        conflicts = {
            "--classes": self.names is not None
            and set(map(name_key, self.names)) != set(map(name_key, status.classes)),
            "--backbone": self.backbone not in (None, status.backbone) and not is_same_folder,
            "--image-size": self.image_size not in (None, status.image_size),
        }
        if flag := next((flag for flag, conflicting in conflicts.items() if conflicting), None):
            raise EdgeFsdilError(
                f"{flag} differs from what {status.home} was started with: "
                f"{status.backbone} at {status.image_size} px, for {', '.join(status.classes[:12])}.",
                f"Leave {flag} out, use `edge-fsdil classes`, or start another home with --home.",
            )
        return classifier


@dataclass
class Source(options.Which):
    """The classifier, and the view through which it gets its pictures."""

    view: options.View = None
    camera: options.Camera = None

    def locate(self, engines: options.Engines) -> tuple[SiteFolder, str, str | None]:
        """Whole pictures need a view, unless the classifier's own home was named, which takes them cut out."""
        site, given = self.find(camera=self.camera, **engines.flags)
        setup, (name, home) = site.setup(), site.choose_classifier(given, self.view)
        views = [view for view in setup.views.values() if view.home == home]
        if self.camera is not None and not setup.is_lone:
            views = [view for view in views if view.camera == choose_name(self.camera, setup.cameras, "camera")]
        if self.view is None and len(views) != 1 and Home(self.folder).path.resolve() == home:
            return site, name, None
        return site, name, choose_name(self.view, [view.name for view in views], "view")


@dataclass
class Learning:
    folder: options.From = None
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
    assignments: options.Set = None

    def lesson(self, domain: str) -> Lesson:
        """Without its pictures. It is checked before anyone poses for the camera."""
        settings = {"epochs": self.epochs, "seed": self.seed} | options.pairs(self.assignments)
        return Lesson(domain, method=self.method, settings=settings, force=self.force)

    def choose(
        self, pictures: Mapping[str, Sequence[Item]], only: Iterable[str] = ()
    ) -> tuple[dict[str, list[Item]], dict[str, list[Item]]]:
        """To learn from: --shots of each class at random, or all. To hold out: some of the rest."""
        chosen, rest = choose_shots(_only(pictures, only), self.shots, self.seed)
        return chosen, {name: own[:_MOST_HELD_OUT] for name, own in rest.items() if own}


def init(
    start: Start,
    which: options.Which,
    engines: options.Engines,
    folder: options.From = None,
    camera: options.Camera = None,
) -> None:
    """Start a classifier. With CLIP it already classifies by the names."""
    options.at_most_one(classes=start.classes, classes_file=start.classes_file, from_=folder)
    if start.names is None and folder is None:
        raise BadParameter("Name the classes with --classes, --classes-file or --from.")
    site, name = which.find(camera=camera, **engines.flags)
    if camera is not None and not site.setup().is_lone:
        raise BadParameter("This site names its cameras in site.toml, so leave --camera out.")
    classifier = start.create(site, list(read_examples(folder).learn) if folder else [], classifier=name)
    if camera is not None:
        remember_camera(site, is_chosen=True)
    show_status(classifier.status(), which.as_json)


def learn(
    learning: Learning,
    start: Start,
    source: Source,
    engines: options.Engines,
    domain: Annotated[str, Option(help="A name for these conditions, such as night.")],
    labels: options.Labels = None,
    only: Annotated[str | None, Option(help="Only these classes, separated by commas.")] = None,
    check: options.Check = None,
    afresh: Annotated[
        bool, Option("--afresh", help="Forget the earlier lessons, and keep the classes. `rollback` undoes it.")
    ] = False,
    mirrored: Annotated[
        bool, Option("--mirrored", help="The class folders in --from are mirrored, as Teachable Machine's webcam is.")
    ] = False,
) -> None:
    """Learn a domain from the camera or a folder. An empty home gets `init` first.

    A version from the sums is active at once. Trained prompts then take its place, if held-out shots show a gain.
    """
    if mirrored and (labels or not learning.folder):
        raise BadParameter("--mirrored needs --from, and takes no --labels.")
    lesson, wanted = replace(learning.lesson(domain), afresh=afresh), options.words(only)
    untaught: dict[str, list[Any]] = {}

    def opened(site: SiteFolder, name: str, view: str | None, found: list[str]) -> Classifier:
        version = (classifier := start.open(site, name, view, found)).store.version()
        method_for(version, lesson.method)
        for each in wanted or found:
            version.class_index(each)
        return classifier

    def from_table(table: Path) -> Iterator[tuple[Classifier, Lesson]]:
        site, given = source.find(**engines.flags)
        has_recordings = any(camera.address.scheme == "frigate" for camera in site.setup().cameras.values())
        if not (learning.folder or has_recordings) or check is not None:
            raise BadParameter(
                "--labels needs --from FRAMES or VIDEO, and takes no --check: `score --labels` checks it."
            )
        by_classifier = labelled_views(site.setup(), table, learning.folder, source.camera, source.view)
        for name in [choose_name(given, by_classifier, "classifier")] if given else by_classifier:
            classifier = opened(site, name, None, sorted(by_classifier[name], key=name_order))
            chosen, spare = learning.choose(by_classifier[name], wanted)  # the rest are the shots' neighbours
            crops = crop_views(site.setup(), itertools.chain(*chosen.values()), classifier.store.version().cut)
            pictures = {label: [crops[each] for each in own] for label, own in chosen.items()}
            names = {
                label: [f"{each.frame_name}, view {each.view.name}" for each in own] for label, own in chosen.items()
            }
            flags = flags_of(site, name, source.view, learning.folder, table)._replace(has_more=bool(spare))
            yield classifier, replace(lesson, pictures=pictures, names=names, flags=flags)

    def through_view() -> Iterator[tuple[Classifier, Lesson]]:
        site, name, view = source.locate(engines)
        if site.setup().is_lone:
            options.at_most_one(camera=source.camera, from_=learning.folder)
        region = framing_of(site.setup(), site.homes()[name], view)[0].unturned_region
        folder = learning.folder
        found, split, others = read_examples(folder, region, are_mirrored=mirrored) if folder else ({}, {}, {})
        pictures: dict[str, list[Any]]
        pictures, spare = learning.choose(found, wanted)
        checks = read_examples(check, region) if check else None
        untaught.update(checks.untaught if checks else others)
        held_out: dict[str, list[Any]] = dict(
            (checks.check or checks.learn) if checks else _only(split, wanted) or spare
        )
        classifier = opened(site, name, view, list(found))
        version = classifier.store.version()
        for each in list(held_out):
            if len(version.classes) == 1 and name_key(each) != name_key(version.class_names[0]):
                untaught[each] = held_out.pop(each)  # what a classifier of one class should call unknown
            else:
                version.class_index(each)
        if learning.folder is None:
            shown = list(dict.fromkeys(version.class_names[version.class_index(each)] for each in wanted))
            pictures = guided.capture(classifier, shown or version.class_names, learning.shots, learning.countdown)
        flags, is_left_over = classifier.flags(learning.folder)._replace(has_more=bool(spare)), not (checks or split)
        yield classifier, replace(lesson, pictures=pictures, held_out=held_out, is_left_over=is_left_over, flags=flags)

    with behind_inference():
        results = [_teach(*each, source, untaught) for each in list(from_table(labels) if labels else through_view())]
    if not all(results):
        raise Exit(NOT_ACTIVATED)


def add_class(
    learning: Learning,
    source: Source,
    engines: options.Engines,
    name: ClassName,
    domain: Annotated[str | None, Option(help="Where they were taken. Default: the domain learned last.")] = None,
) -> None:
    """Add a class, from the camera or from its folder of pictures. The method is by default the active version's."""
    options.at_most_one(camera=source.camera, from_=learning.folder)
    site, chosen, view = source.locate(engines)
    version = (classifier := Classifier(site, classifier=chosen, view=view)).store.version()
    name = clean_class_names([*version.class_names, name])[-1]
    lesson = replace(
        learning.lesson(domain or version.latest_domain), method=learning.method or version.method, new_class=name
    )
    with behind_inference():
        if learning.folder is None:
            pictures: dict[str, list[Any]] = guided.capture(classifier, [name], learning.shots, learning.countdown)
        else:
            found = read_class(learning.folder, name, version.class_names, classifier.framing.unturned_region)
            pictures = learning.choose({name: found})[0]
        if not _teach(classifier, replace(lesson, pictures=pictures), source):
            raise Exit(NOT_ACTIVATED)


def correct(
    source: Source,
    engines: options.Engines,
    label: Annotated[str, Argument(help="The right class.")],
    path: Annotated[
        Path | None, Argument(help="A picture of the whole frame. Default: what the camera shows now.")
    ] = None,
    domain: Annotated[str | None, Option(help="Default: the known domain that the picture is most like.")] = None,
) -> None:
    """Put one wrong answer right, in about a second. A running process follows at once."""
    options.at_most_one(path=path, camera=source.camera)
    site, name, view = source.locate(engines)
    version = (classifier := Classifier(site, classifier=name, view=view)).store.version()
    # One picture of a fault is too little for a lesson, which would cost a classifier of what is normal dearly.
    is_new = version.knows_only_normal and name_key(label) not in map(name_key, version.class_names)
    if not is_new:
        version.class_index(label)
    if path is None:
        with closing(open_camera(site, classifier.require_view().camera)) as camera:
            require_real_picture(frame := camera.fresh_frame(), camera.address)
    crop = classifier.framing.crop(path, version.cut) if path else classifier.require_view().shot(frame, version.cut)
    if is_new:
        classifier.name_class(label)
        note(f"Added the class {label!r}, which only its corrected pictures will read as.")
    done = classifier.correct(crop, label, domain=domain)
    if not done.activated:
        anyway = f"To use it anyway: `{source.rollback_command(classifier, str(done.version))}`."
        report(done, source.as_json, f"Refused: {' '.join(done.objections)} {anyway}")
        raise Exit(NOT_ACTIVATED)
    was, now = ("unknown" if each is None else repr(each) for each in (done.was, done.now))
    outcome = f"It read {now} already." if was == now else f"It read {was}, and now reads {now}."
    if not done.fixed:
        outcome = f"It still reads {now}{f' ({done.reason})' * bool(done.reason)}."
    outcome += "".join(f" It takes the place of the correction in version {number}." for number in done.replaced)
    deed = "Corrected the picture to" if done.fixed else "Noted the picture as"
    back = source.rollback_command(classifier, *[str(version.number)] * is_new)
    undo = f"Version {done.version} is active. `{back}` undoes it."
    report(done, source.as_json, f"{deed} {done.label!r} in {done.domain!r}. {outcome} {undo}")


def merge(
    which: options.Which,
    files: Annotated[list[Path], Argument(help="Files from `save`.")],
    check: options.Check = None,
    view: options.View = None,
) -> None:
    """Add what other devices learned to this classifier, as a new version. What they share counts once."""
    site, given = which.find()
    name, home = site.choose_classifier(given, view)
    done = which.open(view).merge(*files, check=check) if check else merge_versions(Home(home), files)
    classifier = Classifier(site, classifier=name)
    gains = [f"shots: {done.shots}", *[f"corrections: {done.corrections}"] * bool(done.corrections)]
    gains += [f"{word}: {quoted(own)}" for word, own in (("domains", done.domains), ("classes", done.classes)) if own]
    undo, anyway = which.rollback_command(classifier), which.rollback_command(classifier, str(done.version))
    if done.objections:
        words = f"Refused: {done.objections[0]} Roll it back where it was taught, or use it anyway: `{anyway}`."
    elif done.changed:
        words = f"Version {done.version} is active. New {'; '.join(gains)}. `{undo}` undoes it."
        words += f" {costs_in_words(done.costs)}" if done.costs else ""
        if done.after is None:
            words += " Sums can miss a loss: `merge --check DIR` measures it on your pictures."
        else:
            words += f" On the pictures of {check}: {done.before:.1f}% before, {done.after:.1f}% after."
    else:
        words = f"Version {done.version} holds all of that already, so nothing was changed."
    report(done, which.as_json, words)
    if not done.activated:
        raise Exit(NOT_ACTIVATED)


def _only(pictures: Mapping[str, Item], names: Iterable[str]) -> dict[str, Item]:
    wanted = set(map(name_key, names))
    return {name: own for name, own in pictures.items() if not wanted or name_key(name) in wanted}


def _tell_of_own_shots(result: LearnResult, tell: Callable[[str], None]) -> None:
    if result.report:
        right, shots = result.report.right, result.report.images
        tell(f"It gets {right} of {shots} of its own shots right when each is left out, which is no accuracy.")
    for shot in result.suspects[:_MOST_SUSPECTS]:
        sureness = max(shot.probabilities.values())
        tell(f"Check {shot.name}: it is labelled {shot.label!r}, and looks like {shot.answer!r} ({sureness:.0%}).")
    if len(result.suspects) > _MOST_SUSPECTS:
        tell(f"{len(result.suspects) - _MOST_SUSPECTS} more labels are suspect; --json lists them all.")
    if result.suspects:
        tell(f"If a label is wrong, {'roll back, ' * result.activated}put it right, and learn again.")


def _teach(
    classifier: Classifier, lesson: Lesson, source: Source, untaught: dict[str, list[Any]] | None = None
) -> bool:
    """Whether its version is active."""

    def tell_first(first: LearnResult) -> None:
        note(f"Version {first.version}, from the lesson's sums, is active already. Checking it further.")

    found_before = classifier.store.version().found_region
    if not classifier.site.setup().is_lone:
        note(f"Teaching the classifier {classifier.name!r}.")
    try:
        with progress_bar() as progress:
            result = classifier.prepare(lesson).run(progress, tell_first)
    finally:  # also after Ctrl-C in the second phase
        if source.camera is not None:
            remember_camera(classifier.site, is_chosen=True)
    tell = note if source.as_json else say
    tell(
        f"Learned {result.domain!r} from {result.images} pictures in {result.seconds:.1f} s: "
        f"{result.method}, {result.backbone}, {result.engine} {result.precision} on {result.device}."
    )
    if result.found_region and result.found_region != found_before:
        tell(f"It reads only the part {result.found_region} of the picture, which tells the classes apart better.")
        shown = [own[0] for own in map(list, lesson.pictures.values()) if own] if sys.stderr.isatty() else []
        guided.preview([*classifier.framing.crops(shown, classifier.store.home.read(result.version).cut)])
    if result.after is None and not untaught:
        tell("There is no accuracy before and after, since that takes pictures from another time: `learn --check DIR`.")
    elif result.after is not None:
        before = "nothing learned" if result.before is None else f"{result.before:.1f}%"
        tell(
            f"On {result.checked_images} pictures that it did not train on: {before} before, {result.after:.1f}% after."
        )
    for name, own in untaught.items() if untaught and result.activated else ():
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
        anyway = source.rollback_command(classifier, str(result.version))
        tell(f"Version {result.version} is stored but not active. Learn again, or use it anyway: `{anyway}`.")
    show_advice(result.advice, tell)
    if source.as_json:
        emit(asdict(result) | {"classifier": classifier.name})
    return result.activated
