"""The frozen towers as learning sees them, opened when first needed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from edge_fsdil.core.arrays import Array, checksum, chunks
from edge_fsdil.engines.device_config import DeviceConfig
from edge_fsdil.engines.interface import Choice
from edge_fsdil.engines.selection import Towers, select
from edge_fsdil.head.sums import Encoded
from edge_fsdil.head.trial import STRANGERS
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.inputs import See
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.drawn import stranger_picture
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.shots import Shots, view_of

_MOST_KEPT_BYTES = 1 << 28  # of what the tower made of a lesson's pictures
_AT_ONCE = 256  # pictures, of a lesson that may not fit in memory

Progress = Callable[[str, int, int], None]  # the stage, steps done, steps in all


def no_progress(stage: str, done: int, total: int) -> None:
    pass


class Workbench:
    """Sums and accuracies come from `deployed`, the engine that will classify, rounding errors and all."""

    def __init__(
        self,
        backbone: Backbone,
        config: DeviceConfig,
        deployed: See,
        engine: str = "auto",
        precision: str = "auto",
        progress: Progress = no_progress,
    ) -> None:
        self.backbone, self.config, self.progress = backbone, config, progress
        self._deployed, self._engine, self._precision = deployed, engine, precision
        self._towers: dict[tuple[str, ...], Towers] = {}
        self.choice: Choice | None = None  # the learning engine, once one was needed

    def towers(self, with_image: bool = True) -> Towers:
        """The default's prompts need only the text tower, which is far quicker to check."""
        wanted = () if with_image or not self.backbone.has_text else ("text",)
        if wanted not in self._towers:
            self._towers[wanted] = select(self.backbone, "learning", self.config, self._engine, self._precision, wanted)
        self.choice = self._towers[wanted].recipe.choice
        return self._towers[wanted]

    def see(self, version: Version, images: Array) -> tuple[Array, Array]:
        """Their features and patches."""
        return version.see(self._deployed, images)

    def encode(self, version: Version, shots: Shots, stage: str, views: int = 1) -> Encoded:
        return self._encode(version, shots, views, partial(self._advance, stage, 0, len(shots)))

    def in_turn(self, version: Version, shots: Shots, stage: str) -> Iterator[Encoded]:
        """Of any number of pictures, some at a time."""
        for part in chunks(len(shots), _AT_ONCE):
            some = shots.part(np.arange(part.start, part.stop))
            yield self._encode(version, some, 1, partial(self._advance, stage, part.start, len(shots)))

    def strangers(self, version: Version, beside: Shots) -> Encoded:
        """Drawn pictures of nothing that anyone would teach."""
        size, part = version.cut
        drawn = [Crop(stranger_picture(seed, size), part=part) for seed in range(STRANGERS)]
        shots = Shots(version, {version.class_names[0]: drawn})
        shots.places, shots.seen = -1 - shots.places, beside.seen  # so that a lesson's phases read them once
        return self._encode(version, shots, 1, lambda done: None)

    def _advance(self, stage: str, start: int, total: int, done: int) -> None:
        self.progress(stage, start + done, total)

    def _encode(self, version: Version, shots: Shots, views: int, advance: Callable[[int], None]) -> Encoded:
        """As far as there is room, no picture goes through the tower twice under the same prompts."""
        kept = shots.seen.setdefault(checksum(b"", [("", version.prompts.tokens)]), {})
        keys = [(place, view) for place in shots.places.tolist() for view in range(views)]
        seen = {key: kept[key] for key in keys if key in kept}
        unread = [at for at, key in enumerate(keys) if key not in seen]
        for some in (unread[part] for part in chunks(len(unread), self.config.image_chunk)):
            images = np.stack([view_of(shots.pixels(at // views), at % views) for at in some])
            for at, features, patches in zip(some, *self.see(version, images), strict=True):
                seen[keys[at]] = features, patches.astype(np.float16)
                if len(kept) * (features.nbytes + patches.nbytes) < _MOST_KEPT_BYTES:
                    kept[keys[at]] = seen[keys[at]]
            advance((some[-1] + 1) // views)
        features, patches = (np.stack(each) for each in zip(*map(seen.__getitem__, keys), strict=True))
        features, patches = (each.reshape(len(shots), views, *each.shape[1:]) for each in (features, patches))
        return Encoded(features, patches, version.class_ids[shots.labels])
