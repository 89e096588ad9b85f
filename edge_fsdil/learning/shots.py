"""Labelled pictures, in memory only."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from edge_fsdil.cameras.likeness import are_unchanged, thumbnail
from edge_fsdil.cameras.pictures import Color, Crop, Picture, to_pixels
from edge_fsdil.cameras.pixels import Pixels
from edge_fsdil.cameras.region import Area, Region
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_IMAGES_PER_LEARN
from edge_fsdil.core.names import name_key
from edge_fsdil.engines.hardware import cpu_count
from edge_fsdil.head.sums import Outline
from edge_fsdil.versions.version import WHOLE_FRAME, Version, outline

_CACHE_BYTES = 1 << 30  # past it, files are decoded again each epoch
_MOST_COMPARED = 256  # earlier shots, among which each one's twin is looked for
_MOST_OUTLINES = 64
_DECODED_AT_ONCE = min(4, cpu_count())
# After the shot itself: a shift to the right and down and a zoom, as shares of the side; brightness and contrast.
_VIEWS = ((0.035, 0.01, 1.0, 1.2, 0.9), (-0.025, 0.025, 0.95, 0.8, 1.0), (-0.01, -0.035, 1.05, 1.0, 1.2))
VIEWS = 1 + len(_VIEWS)

Item = TypeVar("Item")
PicturesByClass = Mapping[str, Iterable[Picture | Crop]]


def relit(pixels: Array, brightness: float, contrast: float) -> Array:
    level = pixels.mean()
    return (((np.arange(256) - level) * contrast + level) * brightness).round().clip(0, 255).astype(np.uint8)[pixels]


def view_of(pixels: Array, view: int) -> Array:
    """A picture as the same camera might take it again. View 0 is the picture itself."""
    if view == 0:
        return pixels
    (right, down, zoom, *light), size, margin = _VIEWS[view - 1], len(pixels), len(pixels) // 8 + 1
    padded = Image.fromarray(np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), "edge"))
    x, y, half = margin + size * (0.5 + right), margin + size * (0.5 + down), size * zoom / 2
    moved = padded.resize((size, size), Image.Resampling.BICUBIC, (x - half, y - half, x + half, y + half))
    return relit(np.asarray(moved), *light)


class Twins(NamedTuple):
    """Shots between which nothing changed but the sensor's noise, by the frame loop's own measure."""

    firsts: Array  # for each shot, the first of its twins in its class, which may be itself
    clashes: list[tuple[int, int]]  # twins with two labels


def choose_shots(
    pictures: Mapping[str, Sequence[Item]], shots: int | None, seed: int
) -> tuple[dict[str, list[Item]], dict[str, list[Item]]]:
    """That many of each class at random, or all; and the rest, shuffled."""
    random, chosen, rest = np.random.default_rng(seed), {}, {}
    for name, own in pictures.items():
        order = random.permutation(len(own))
        chosen[name] = [own[index] for index in sorted(order[:shots])]
        rest[name] = [own[index] for index in order[len(chosen[name]) :]]
    return chosen, rest


@dataclass(frozen=True)
class Framing:
    """How a whole picture becomes a classifier's input. Every picture that is no camera's frame comes through here."""

    region: Area | None = None
    rotation: int = 0
    watched: frozenset[Outline] = frozenset()  # the regions of all of the classifier's views
    steady: Callable[[Pixels], Pixels] | None = field(default=None, compare=False)  # makes up for a moved camera

    def crop(self, picture: Picture | Crop, size: int, color: Color = "rgb") -> Crop:
        if isinstance(picture, Crop):
            return picture._replace(region=self.region_of(picture))
        pixels = to_pixels(picture, color).turned(self.rotation)
        return Crop((self.steady(pixels) if self.steady else pixels).crop(self.region, size), region=self.region)

    def crops(self, pictures: Iterable[Picture | Crop], size: int, color: Color = "rgb") -> Iterator[Crop]:
        """In their order. A large file takes longer to decode than to classify, so a few are decoded at once."""
        crop = partial(self.crop, size=size, color=color)
        for are_files, run in groupby(pictures, lambda each: isinstance(each, str | bytes | os.PathLike)):
            if not are_files:  # their owner may fill the same array again
                yield from map(crop, run)
                continue
            while files := list(islice(run, 4 * _DECODED_AT_ONCE)):
                with ThreadPoolExecutor(_DECODED_AT_ONCE) as decoders:
                    crops = list(decoders.map(crop, files) if len(files) > 1 else map(crop, files))
                yield from crops

    @property
    def unturned_region(self) -> Area | None:
        """Where to look for change in a video's own frames; a turned view's part of them is not worked out."""
        return None if self.rotation else self.region

    def region_of(self, picture: Picture | Crop) -> Area | None:
        if not isinstance(picture, Crop):
            return self.region
        is_from_camera = picture.time is not None  # a file that is not cut may be cut out already
        return picture.region or self.region or (Region(*WHOLE_FRAME) if is_from_camera else None)


class Shots:
    def __init__(
        self, version: Version, pictures: PicturesByClass, framing: Framing | None = None, color: Color = "rgb"
    ) -> None:
        self.pictures: list[Picture | Crop] = []
        labels: list[int] = []
        for name in sorted(pictures, key=version.class_index):
            self.pictures.extend(pictures[name])
            labels += [version.class_index(name)] * (len(self.pictures) - len(labels))
        if not 0 < len(labels) <= MAX_IMAGES_PER_LEARN:
            raise EdgeFsdilError(
                f"There are {len(labels):,} pictures, and 1 to {MAX_IMAGES_PER_LEARN:,} are needed.",
                "Give a few for each class; --shots N takes N from each folder.",
            )
        self.labels = np.array(labels)  # indices into the version's classes
        self.present = np.unique(self.labels)
        self.framing = framing or Framing()
        self._class_names, self._size, self._color = version.class_names, version.backbone.image_size, color
        self.places = np.arange(len(labels))  # among the whole, with which a part shares the next two
        self._decoded: dict[int, Array] = {}
        self.seen: dict[
            str, dict[tuple[int, int], tuple[Array, Array]]
        ] = {}  # the workbench's, by prompts, place and view

    def __len__(self) -> int:
        return len(self.labels)

    def part(self, indices: Array) -> "Shots":
        some = copy.copy(self)
        some.pictures, some.labels = [self.pictures[index] for index in indices], self.labels[indices]
        some.present, some.places = np.unique(some.labels), self.places[indices]
        vars(some).pop("twins", None)
        return some

    def sample(self, most: int) -> Array:
        """Indices at even steps through each class. A rare class gets as many as a common one, if it has them."""
        classes = sorted((np.flatnonzero(self.labels == label) for label in self.present), key=len)
        chosen: list[int] = []
        for done, own in enumerate(classes):
            count = min(len(own), (most - len(chosen)) // (len(classes) - done))
            chosen += own[evenly(len(own), count)].tolist()
        return np.sort(np.array(chosen, int))

    def pixels(self, index: int) -> Array:
        picture = self.pictures[index]
        if isinstance(picture, Crop):
            return picture.pixels
        if (pixels := self._decoded.get(place := int(self.places[index]))) is None:
            pixels = self.framing.crop(picture, self._size, self._color).pixels
            if len(self._decoded) * pixels.nbytes < _CACHE_BYTES:
                self._decoded[place] = pixels
        return pixels

    @cached_property
    def twins(self) -> Twins:
        firsts, clashes, count = np.arange(len(self)), [], 0
        thumbnails = np.zeros((_MOST_COMPARED, *thumbnail(self.pixels(0)).shape), np.int16)
        owners = np.zeros(_MOST_COMPARED, int)
        for index, label in enumerate(self.labels):
            small = thumbnail(self.pixels(index))
            alike = owners[:count][are_unchanged(thumbnails[:count], small)]
            clashes += [(other, index) for other in alike.tolist() if self.labels[other] != label]
            if (own := alike[self.labels[alike] == label]).size:
                firsts[index] = own[0]
            else:
                thumbnails[count % _MOST_COMPARED], owners[count % _MOST_COMPARED], count = small, index, count + 1
        return Twins(firsts, clashes)

    @property
    def outlines(self) -> tuple[Outline, ...]:
        """Of the regions through which they were seen."""
        return tuple(dict.fromkeys(outline(self.framing.region_of(each)) for each in self.pictures))[-_MOST_OUTLINES:]

    def id_in(self, domain: str) -> int:
        """The same for the same pictures under the same labels, in any order and on any device."""
        names = [name_key(name).encode() for name in self._class_names]
        shots = (
            hashlib.sha256(self.pixels(at).tobytes()).digest() + names[label] for at, label in enumerate(self.labels)
        )
        digests = (hashlib.sha256(each).digest() for each in (name_key(domain).encode(), *sorted(shots)))
        return int.from_bytes(hashlib.sha256(b"".join(digests)).digest()[:8], "big") >> 2

    def batch(self, indices: Sequence[int] | Array) -> Array:
        return np.stack([self.pixels(int(index)) for index in indices])

    def describe(self, index: int) -> str:
        """A shot, in words that let its owner find it."""
        picture, label = self.pictures[index], self.labels[index]
        if isinstance(picture, str) or hasattr(picture, "__fspath__"):
            return str(picture)
        return f"shot {index - np.searchsorted(self.labels, label) + 1} of {self._class_names[label]!r}"
