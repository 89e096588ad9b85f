"""`Classifier` and `Site`: the public surface, which the commands and routes use too."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, overload
from weakref import WeakSet

from edge_fsdil.answering import Answer, Prediction, answers
from edge_fsdil.classifier import transfer
from edge_fsdil.classifier.classifier import Correction, CorrectionInfo, VersionInfo
from edge_fsdil.classifier.explanation import Explanation, explain
from edge_fsdil.classifier.export import Exported, export_model
from edge_fsdil.classifier.lesson import LearnResult, Lesson, LessonRun, OnFirst
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import clean_class_names, name_key, refuse_reserved
from edge_fsdil.core.paths import StrPath
from edge_fsdil.engines.encoder import Runtime
from edge_fsdil.learning import edits
from edge_fsdil.learning.merging import checked_merge
from edge_fsdil.learning.report import Flags, Score
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.pictures.crops import Color, Crop, Picture
from edge_fsdil.pictures.region import parse_area
from edge_fsdil.site.config import Sight, View, choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.labelled import Labelled, examples_of, folder_of, is_several
from edge_fsdil.site.scoring import flags_of, score_pictures, score_table
from edge_fsdil.site.status import SiteStatus, Status, site_status, status_of
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Reading, only_changes
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress, no_progress

AreaLike = str | Sequence[float] | Sequence[Sequence[float]]  # x, y, width and height, or four corners
Folder = StrPath | SiteFolder | None

log = logging.getLogger(__name__)


def _find_classifier(
    folder: Folder, classifier: str | None, view: str | None, options: dict[str, Any]
) -> tuple[SiteFolder, str, Path]:
    """The site, the classifier's name and its home, which may be empty. `folder` is the site's or the home."""
    site, own = (folder, None) if isinstance(folder, SiteFolder) else SiteFolder.of_classifier(folder, options)
    return site, *site.choose_classifier(classifier or own, view)


class Classifier(AbstractContextManager["Classifier"]):
    """Classifies with the active version, and follows it and the site's settings as they change. Safe across threads.

    `home` is a lone home, a site's folder or one of its homes. `classifier` and `view` choose among several; whole
    pictures are turned and cut as that view's frames are. Keyword `options` override the settings, such as `engine`.
    Every failure raises `EdgeFsdilError`.
    """

    def __init__(
        self,
        home: Folder = None,
        *,
        classifier: str | None = None,
        view: str | None = None,
        _unsaved: Version | None = None,
        **options: Any,
    ) -> None:
        self.site, self.name, self.home = _find_classifier(home, classifier, view, options)
        self.store = self.site.store(self.home, _unsaved)
        self._view = view

    @classmethod
    def create(
        cls,
        home: Folder,
        classes: Iterable[str],
        backbone: str = DEFAULT_BACKBONE,
        image_size: int | None = None,
        *,
        defer: bool = False,
        classifier: str | None = None,
        view: str | None = None,
        **options: Any,
    ) -> "Classifier":
        """Start a home at version 0. With `defer`, nothing is written until the first `learn` has a version."""
        site, name, path = _find_classifier(home, classifier, view, options)
        Home(path).require_empty()
        if isinstance(classes, str):
            raise EdgeFsdilError("The classes are one string.", 'Pass a list, such as ["open", "closed"].')
        names = clean_class_names(classes)
        refuse_reserved(*names)
        from edge_fsdil.learning.first_version import first_version

        version = first_version(names, os.fspath(backbone), image_size)
        if not defer:
            Home(path).start(version)
        return cls(site, classifier=name, view=view, _unsaved=version if defer else None)

    @classmethod
    def load(cls, home: Folder, file: StrPath, *, classifier: str | None = None, **options: Any) -> "Classifier":
        """Activate a saved version in a home, which may be new. A new lone home takes its region too."""
        site, name, path = _find_classifier(home, classifier, None, options)
        is_new = not Home(path).exists()
        with site.following_classes(path):
            region = transfer.load_version(Home(path), Path(file)).region
        loaded = cls(site, classifier=name)
        if is_new and region and site.setup().is_flat and not loaded.framing.region:
            loaded.set_region(region)
        elif stale := loaded.status().stale_domains:
            log.warning("This version learned %s through another region than is watched here.", ", ".join(stale))
        return loaded

    @property
    def framing(self) -> Framing:
        return self._sight().framing

    @property
    def runtime(self) -> Runtime:
        """What `predict` runs on. The first use opens the engine, and builds it if it is not cached."""
        return self.store.encoder(self.store.version()).runtime

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, picture: Picture | Crop, color: Color = ..., *, region: AreaLike | None = ...
    ) -> Prediction: ...

    @overload
    def predict(
        self, picture: Iterable[Picture | Crop], color: Color = ..., *, region: AreaLike | None = ...
    ) -> list[Prediction]: ...

    def predict(
        self, picture: Any, color: Color = "rgb", *, region: AreaLike | None = None
    ) -> Prediction | list[Prediction]:
        """Classify an array, a PIL image, a file or its bytes; a list or a stacked array of them gives a list.

        `color` is an array's channel order. `region` takes the place of the view's own for this call.
        """
        framing = None if region is None else replace(self.framing, region=parse_area(region))
        pictures = picture if is_several(picture) else [picture]
        predictions = [each.prediction for each in self.answer(pictures, framing, color)]
        return predictions if pictures is picture else predictions[0]

    def answer(
        self, pictures: Iterable[Picture | Crop], framing: Framing | None = None, color: Color = "rgb"
    ) -> Iterator[Answer]:
        """Under the view's thresholds and, unless another is given, its framing."""
        version, sight = self.store.version(), self._sight()
        crops = (framing or sight.framing).crops(pictures, version.cut, color)
        return answers(version, self.store.encoder(version), ((crop, sight.demands) for crop in crops))

    def explain(self, picture: Picture | Crop, color: Color = "rgb") -> Explanation:
        """The answer, with maps of where the picture is unusual and of what spoke for its class."""
        version, sight = self.store.version(), self._sight_for("explained")
        crop = sight.framing.crop(picture, version.cut, color)
        return explain(version, self.store.encoder(version), crop, sight.demands)

    def score(self, pictures: Labelled, color: Color = "rgb", *, progress: Progress = no_progress) -> Score:
        """The error report, under the view's thresholds. Of a folder with splits, the validation split is scored."""
        flags = self.flags(folder_of(pictures))
        return score_pictures(self.store, self._sight_for("scored"), pictures, color, flags, progress)

    def learn(
        self,
        domain: str,
        pictures: Labelled,
        *,
        method: str | None = None,
        check: Labelled | None = None,
        force: bool = False,
        afresh: bool = False,
        color: Color = "rgb",
        progress: Progress = no_progress,
        on_first: OnFirst = None,
        **settings: Any,
    ) -> LearnResult:
        """Learn a domain, and activate the result unless the guard objects.

        A version from the sums is active at once, which `on_first` hears of; trained prompts replace it where
        they help. A first lesson that nobody waits for makes only the version of its `method`.
        `check` holds pictures for the accuracy before and after. `afresh` forgets the earlier lessons. `settings` are
        `epochs`, `seed` and the rest of docs/settings.md. `progress` gets a stage's name, its steps done and in all.
        """
        shots, split, _ = examples_of(pictures, self.framing)
        held_out, flags = examples_of(check, self.framing).held_out if check else split, self.flags(folder_of(pictures))
        lesson = Lesson(domain, shots, held_out, method, settings, force=force, afresh=afresh, color=color, flags=flags)
        return self.prepare(lesson).teach(progress, on_first)

    def flags(self, files: Path | None = None) -> Flags:
        return flags_of(self.site, self.name, self._view, files)

    def prepare(self, lesson: Lesson, unfinished: LessonRun | None = None) -> LessonRun:
        lesson, sight = replace(lesson, flags=lesson.flags or self.flags()), self._sight()
        return LessonRun(self.store, lesson, sight.framing, sight.demands.unknown_threshold, unfinished)

    def correct(
        self, picture: Picture | Crop, label: str, *, domain: str | None = None, color: Color = "rgb"
    ) -> Correction:
        """Give one picture, and those very like it, their right class, as a version that `rollback` undoes.

        It is not activated if the guard objects. `domain` is by default the known one that the picture is most like.
        """
        crop = self.framing.crop(picture, self.store.version().cut, color)
        return self.store.correct(crop, label, domain, self._sight().demands)

    def add_class(
        self,
        name: str,
        pictures: Iterable[Picture | Crop],
        *,
        domain: str | None = None,
        method: str | None = None,
        force: bool = False,
        color: Color = "rgb",
        progress: Progress = no_progress,
        on_first: OnFirst = None,
        **settings: Any,
    ) -> LearnResult:
        """Add a class from pictures taken in `domain`, by default the one that was learned last."""
        version, shots = self.store.version(), examples_of({name: pictures}, self.framing).learn
        refuse_reserved(name)
        domain, method = domain or version.latest_domain, method or version.method
        lesson = Lesson(domain, shots, method=method, settings=settings, force=force, color=color, new_class=name)
        return self.prepare(lesson).teach(progress, on_first)

    def name_class(self, name: str) -> Status:
        """Add a class of which there are no pictures yet. It is never the answer until a lesson has shown it."""
        self.store.name_class(name)
        return self.status()

    def remove_class(self, name: str) -> Status:
        with self.site.following_classes(self.home):
            self.store.written_home().update(lambda active: edits.without_class(active, name))
        return self.status()

    def rename_class(self, old: str, new: str) -> Status:
        refuse_reserved(new)
        with self.site.following_classes(self.home):
            self.store.written_home().update(lambda active: edits.renamed(active, old, new))
        return self.status()

    def set_region(self, region: AreaLike | None) -> Status:
        """Watch x, y, width and height, as fractions of the frame, or four corners; None watches all of it."""
        area = None if region is None else parse_area(region if isinstance(region, str) else list(region))
        self.site.change_view(self.require_view().name, None, {"region": area and list(area)})
        return self.status()

    def set_least_confidence(self, name: str, share: float) -> None:
        """For the view that was named, or all of the classifier's. With 0, the class has none."""
        version = self.store.version()
        name = version.class_names[version.class_index(name)]
        for view in [self.require_view()] if self._view else self.site.setup().views_using(self.home):
            least = {key: own for key, own in view.least_confidence.items() if name_key(key) != name_key(name)}
            if share:
                least[name] = share
            self.site.change_view(view.name, None, {"least_confidence": least or None})

    def require_view(self) -> View:
        """The one that was named, or the classifier's only one."""
        views = {view.name: view for view in self.site.setup().views_using(self.home)}
        return views[choose_name(self._view, views, "view")]

    def status(self) -> Status:
        return status_of(self.store, self.site.setup(), self._sight())

    def history(self) -> list[VersionInfo]:
        return list(map(self.store.describe, self.store.home.numbers()))

    def corrections(self) -> list[CorrectionInfo]:
        """Those that the active version holds. `drop_correction` takes any of them."""
        version = self.store.version()
        numbered = (point for point in version.corrections if point.number is not None)
        return [CorrectionInfo(each.number or 0, version.class_name(each.class_id), each.domain) for each in numbered]

    def rollback(self, version: int | None = None) -> Status:
        """Activate the version before the active one, or any that `history` lists."""
        with self.site.following_classes(self.home):
            self.store.rollback(version)
        return self.status()

    def drop_correction(self, version: int) -> Status:
        """Take away the correction that made this version, and keep everything since."""
        self.store.written_home().update(lambda active: edits.without_correction(active, version))
        return self.status()

    def pin(self, version: int, pinned: bool = True) -> None:
        """Keep a version for good, or no longer."""
        self.store.home.pin(version, pinned)

    def save(self, file: StrPath, with_backbone: bool = False) -> None:
        """Write the active version as one file. The settings, such as the camera and the broker, are not in it."""
        transfer.save_version(self.store.version(), Path(file).absolute(), with_backbone)

    def merge(self, *files: StrPath, check: Labelled | None = None) -> transfer.Merged:
        """Add what these saved versions learned, as one new version. What they share with this one counts once.

        It is not activated if it is worse on the pictures to `check` with.
        """
        home, sight = self.store.written_home(), self._sight()
        held_out = examples_of(check, sight.framing).held_out if check else {}

        def checked(own: Version, draft: Version) -> Version:
            shots, bench = Shots(own, held_out, sight.framing), self.store.bench(own, no_progress)
            return checked_merge(own, draft, shots, bench, sight.demands.unknown_threshold)

        return transfer.merge_versions(home, [Path(file) for file in files], check=checked if held_out else None)

    def export(
        self, out: StrPath, format: str = "onnx", *, with_corrections: bool = False, with_text: bool = False
    ) -> Exported:
        """Write a model that runs without this package; returns what it was checked on, and what it left out."""
        version, sight = self.store.version(), self._sight_for("given to the export")
        out, engine = Path(out).absolute(), self.store.engine_in_use()
        return export_model(version, out, format, engine, sight.framing, sight.demands, with_corrections, with_text)

    def close(self) -> None:
        """Free the engine. A later call opens it again."""
        self.store.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sight(self) -> Sight:
        return self.site.setup().sight(self.home, self._view)

    def _sight_for(self, purpose: str) -> Sight:
        sight = self._sight()
        if sight.view is None and len(sight.framing.watched) > 1:
            log.warning(
                "Several views share %r, so pictures %s must be cut out already. Else name a view.", self.name, purpose
            )
        return sight


class Site(AbstractContextManager["Site"]):
    """The cameras, views and classifiers of a site's folder or a lone home. It follows edits and new versions.

    Keyword `options` override the settings. Every failure raises `EdgeFsdilError`.
    """

    def __init__(self, folder: StrPath | None = None, **options: Any) -> None:
        self._folder, self._loops = SiteFolder(folder, options), WeakSet[FrameLoop]()
        self._folder.require_started()

    def readings(self, frames: int | None = None, *, changes: bool = False) -> Generator[Reading, None, None]:
        """A reading for each view and look, or only the `changes` of state. `frames` ends it after that many looks."""
        with closing(FrameLoop(self._folder)) as loop:
            self._loops.add(loop)
            yield from only_changes(loop.watch(frames)) if changes else loop.watch(frames)

    def play(
        self, paths: StrPath | Iterable[StrPath], camera: str | None = None, *, changes: bool = False
    ) -> Generator[Reading, None, None]:
        """Readings of pictures, folders and recordings, through the views of a camera, which stays closed."""
        listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        readings = FrameLoop(self._folder, camera=camera).play([Path(path) for path in listed])
        yield from only_changes(readings) if changes else readings

    def score(
        self,
        frames: StrPath | None,
        labels: StrPath,
        *,
        camera: str | None = None,
        view: str | None = None,
        classifier: str | None = None,
        progress: Progress = no_progress,
    ) -> dict[str, Score]:
        """Each classifier's error report, from a folder of whole frames and a table of frame, view and label.

        With no `frames`, the table names times in Frigate's recordings.
        """
        only = {"camera": camera, "view": view, "classifier": classifier}
        return score_table(self._folder, None if frames is None else Path(frames), Path(labels), only, progress)

    def classifier(self, name: str | None = None, view: str | None = None) -> Classifier:
        """By the name that its views give it, or by a view. Neither is needed where there is one."""
        return Classifier(self._folder, classifier=name, view=view)

    def status(self) -> SiteStatus:
        return site_status(self._folder)

    def close(self) -> None:
        """End `readings`, from any thread, and release the cameras."""
        for loop in list(self._loops):
            loop.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
