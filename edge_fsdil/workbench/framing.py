"""How a whole picture becomes a classifier's input. Every picture that is no camera's frame comes through here."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice

from edge_fsdil.cameras.scene import Scene
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.hardware import cpu_count
from edge_fsdil.head.sums import Outline
from edge_fsdil.pictures.crops import Color, Crop, Cut, CutOut, Picture, to_pixels
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.pixels import Pixels
from edge_fsdil.pictures.region import Area, Region, within
from edge_fsdil.versions.version import WHOLE_FRAME

_DECODED_AT_ONCE = min(4, cpu_count())


@dataclass(frozen=True)
class Framing:
    region: Area | None = None
    rotation: int = 0
    watched: frozenset[Outline] = frozenset()  # the regions of all of the classifier's views
    scene: Scene | None = field(default=None, compare=False)  # of its camera, if it has one view
    first_region: Area | None = None  # as in View

    def crop(self, picture: Picture | Crop, cut: Cut, color: Color = "rgb") -> Crop:
        if isinstance(picture, Crop):
            return self._cut_again(picture, cut)._replace(region=self.region_of(picture))
        if isinstance(picture, CutOut):
            frame, area = Frame(picture.read(), 0, 0), within(None, cut.part)
        else:
            frame, area = self._steady(self.whole(picture, color)), within(self.region, cut.part)
        return Crop(
            frame.pixels.crop(area, cut.size),
            None,
            self.region_of(picture),
            None,
            cut.part,
            doubt=frame.doubt_about(area),
        )

    def crops(self, pictures: Iterable[Picture | Crop], cut: Cut, color: Color = "rgb") -> Iterator[Crop]:
        """In their order. A large file takes longer to decode than to classify, so a few are decoded at once."""
        crop = partial(self.crop, cut=cut, color=color)
        for are_files, run in groupby(pictures, lambda each: isinstance(each, str | bytes | os.PathLike)):
            if not are_files:  # their owner may fill the same array again
                yield from map(crop, run)
                continue
            while files := list(islice(run, 4 * _DECODED_AT_ONCE)):
                with ThreadPoolExecutor(_DECODED_AT_ONCE) as decoders:
                    crops = list(decoders.map(crop, files) if len(files) > 1 else map(crop, files))
                yield from crops

    def whole(self, picture: Picture | Crop, color: Color = "rgb") -> Pixels:
        """Of a picture that `is_whole`."""
        if isinstance(picture, Crop):
            return to_pixels(picture.detail or b"")
        return to_pixels(picture, color).turned(self.rotation)

    @property
    def unturned_region(self) -> Area | None:
        """Where to look for change in a video's own frames; a turned view's part of them is not worked out."""
        return None if self.rotation else self.region

    @property
    def known_rotation(self) -> int | None:
        return self.rotation if self.scene else None

    def region_of(self, picture: Picture | Crop) -> Area | None:
        own = self.first_region or self.region
        if not isinstance(picture, Crop):
            return own
        is_from_camera = picture.time is not None  # a file that is not cut may be cut out already
        return picture.region or own or (Region(*WHOLE_FRAME) if is_from_camera else None)

    def _steady(self, pixels: Pixels) -> Frame:
        return self.scene.steady(Frame(pixels, 0, 0)) if self.scene else Frame(pixels, 0, 0)

    def _cut_again(self, crop: Crop, cut: Cut) -> Crop:
        """Its own pixels are sharper than its detail, so they stay unless another part is wanted, or it has moved."""
        if crop.detail:
            detail = to_pixels(crop.detail)
            steady = self._steady(detail).pixels if is_whole(crop) else detail
            if steady is not detail or crop.part != cut.part:
                return crop._replace(pixels=steady.crop(cut.part, cut.size), part=cut.part)
        if crop.part != cut.part:
            raise EdgeFsdilError("That picture was cut out for another version of the classifier.", "Take it again.")
        return crop


def is_whole(picture: Picture | Crop) -> bool:
    """Whether all that the camera saw can be had from it."""
    return bool(picture.detail and not picture.region) if isinstance(picture, Crop) else not isinstance(picture, CutOut)
