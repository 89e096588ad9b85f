"""The frozen towers as learning sees them, opened when first needed."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from edge_fsdil.core.arrays import Array, checksum, chunks
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.engines.interface import Choice
from edge_fsdil.engines.selection import Towers, select
from edge_fsdil.head.sums import Encoded
from edge_fsdil.head.trial import STRANGERS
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
    """Sums and accuracies come from `encoder`, the engine that will classify, rounding errors and all."""

    def __init__(self, encoder: Encoder, progress: Progress = no_progress) -> None:
        self.encoder, self.progress = encoder, progress
        self._towers: dict[tuple[str, ...], Towers] = {}
        self.choice: Choice | None = None  # the learning engine, once one was needed

    def towers(self, with_image: bool = True) -> Towers:
        """The default's prompts need only the text tower, which is far quicker to check."""
        wanted = () if with_image or not self.encoder.backbone.has_text else ("text",)
        if wanted not in self._towers:
            self._towers[wanted] = select(self.encoder.backbone, "learning", self.encoder.settings, wanted)
        self.choice = self._towers[wanted].recipe.choice
        return self._towers[wanted]

    def see(self, version: Version, images: Array) -> tuple[Array, Array]:
        """Their features and patches."""
        return version.see(self.encoder.see, images)

    def in_turn(self, version: Version, shots: Shots, stage: str) -> Iterator[Encoded]:
        """Of any number of pictures, some at a time."""
        return (self.encode(version, shots, stage, part=part) for part in chunks(len(shots), _AT_ONCE))

    def strangers(self, version: Version, beside: Shots) -> Encoded:
        """Drawn pictures of nothing that anyone would teach."""
        size, part = version.cut
        drawn = [Crop(stranger_picture(seed, size), part=part) for seed in range(STRANGERS)]
        shots = Shots(version, {version.class_names[0]: drawn})
        shots.places, shots.seen = -1 - shots.places, beside.seen  # so that a lesson's phases read them once
        return self.encode(version, shots, None)

    def encode(
        self, version: Version, shots: Shots, stage: str | None, views: int = 1, part: slice = slice(None)
    ) -> Encoded:
        """As far as there is room, no picture goes through the tower twice under the same prompts."""
        kept = shots.seen.setdefault(checksum(b"", [("", version.prompts.tokens)]), {})
        indices = range(len(shots))[part]
        seen = {(at, view): kept.get((shots.places[at], view)) for at, view in product(indices, range(views))}
        unread = [key for key, found in seen.items() if found is None]
        for some in (unread[chunk] for chunk in chunks(len(unread), self.encoder.settings.device.image_chunk)):
            images = np.stack([view_of(shots.pixels(at), view) for at, view in some])
            for (at, view), features, patches in zip(some, *self.see(version, images), strict=True):
                seen[at, view] = found = features, patches.astype(np.float16)
                if len(kept) * (features.nbytes + patches.nbytes) < _MOST_KEPT_BYTES:
                    kept[shots.places[at], view] = found
            if stage:
                self.progress(stage, at + 1 if view == views - 1 else at, len(shots))
        features, patches = (np.stack(each) for each in zip(*seen.values(), strict=True))
        features, patches = (each.reshape(len(indices), views, *each.shape[1:]) for each in (features, patches))
        return Encoded(features, patches, version.class_ids[shots.labels[part]])
