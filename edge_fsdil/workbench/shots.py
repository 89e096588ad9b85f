"""Labelled pictures, in memory only."""

import copy
import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_IMAGES_PER_LEARN
from edge_fsdil.core.names import name_key
from edge_fsdil.head.sums import Outline
from edge_fsdil.pictures.crops import Color, Crop, Cut, Enclosed, Picture
from edge_fsdil.pictures.likeness import is_unchanged, share_a_scene, thumbnail
from edge_fsdil.versions.version import Version, outline
from edge_fsdil.workbench.framing import Framing, is_whole

_CACHE_BYTES = 1 << 30  # past it, files are decoded again each epoch
_MOST_COMPARED = 256  # earlier shots, among which each one's twin is looked for
_MOST_OUTLINES, _MOST_REGISTERED = 64, 32
_MOST_NEAR = 0.25
_MOMENT_SECONDS = 2.0  # between two shots of one burst, at most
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
        self._class_names, self.cut, self._color = version.class_names, version.cut, color
        self.places = np.arange(len(labels))  # among the whole, with which a part shares the next three
        self._decoded: dict[int, Array] = {}
        self.doubts: dict[int, str | None] = {}  # of those that were decoded
        self.seen: dict[str, dict[tuple[int, int], tuple[Array, Array]]] = {}  # features, by prompts, place and view

    def __len__(self) -> int:
        return len(self.labels)

    def part(self, indices: Array) -> "Shots":
        some = copy.copy(self)
        some.pictures, some.labels = [self.pictures[index] for index in indices], self.labels[indices]
        some.present, some.places = np.unique(some.labels), self.places[indices]
        vars(some).pop("twins", None)
        return some

    def cut_as(self, cut: Cut) -> "Shots":
        if cut == self.cut:
            return self
        others = self.part(np.arange(len(self)))
        vars(others).update(cut=cut, _decoded={}, doubts={}, seen={})
        return others

    @property
    def can_be_cut_again(self) -> bool:
        return all(each.detail for each in self.pictures if isinstance(each, Crop))

    def show_scene(self) -> None:
        """Let the camera's scene learn from them, so that they and later pictures are put in one place."""
        some, framing = self.part(self.sample(_MOST_REGISTERED)), self.framing
        if framing.scene and all(map(is_whole, some.pictures)):
            framing.scene.learn_from(lambda at: framing.whole(some.pictures[at], self._color), some.labels)

    def thumbnails(self) -> Array:
        return np.stack([thumbnail(self.pixels(index)) for index in range(len(self))])

    def apart_from(self, shots: "Shots") -> "Shots | None":
        """Those that are no shot's neighbour. None if many are, since the rest would then be the hard ones."""
        are_near = share_a_scene(self.thumbnails(), shots.part(shots.sample(_MOST_COMPARED)).thumbnails()).any(axis=1)
        return self.part(np.flatnonzero(~are_near)) if are_near.mean() <= _MOST_NEAR else None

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
        if isinstance(picture, Crop) and not picture.detail and picture.part == self.cut.part:
            return picture.pixels
        if (pixels := self._decoded.get(place := int(self.places[index]))) is None:
            pixels, self.doubts[place] = (crop := self.framing.crop(picture, self.cut, self._color)).pixels, crop.doubt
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
            alike = owners[:count][is_unchanged(thumbnails[:count], small)]
            clashes += [(other, index) for other in alike.tolist() if self.labels[other] != label]
            if (own := alike[self.labels[alike] == label]).size:
                firsts[index] = own[0]
            else:
                thumbnails[count % _MOST_COMPARED], owners[count % _MOST_COMPARED], count = small, index, count + 1
        return Twins(firsts, clashes)

    @property
    def moments(self) -> Array:
        """For each shot, the first of its moment: of its twins, and of the burst that a view took it in."""
        firsts, latest = self.twins.firsts.copy(), dict[tuple[int, str | None], tuple[float, int]]()
        timed = (
            (each.time, at, each.view) for at, each in enumerate(self.pictures) if isinstance(each, Crop) and each.time
        )
        for time, at, view in sorted(timed):
            last, first = latest.get(key := (self.labels[at], view), (-math.inf, at))
            if time - last <= _MOMENT_SECONDS:
                firsts[firsts == firsts[[at, first]].max()] = firsts[[at, first]].min()
            latest[key] = time, at
        return firsts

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

    def label_of(self, index: int) -> str:
        return self._class_names[self.labels[index]]

    def describe(self, index: int) -> str:
        """A shot, in words that let its owner find it."""
        picture, label = self.pictures[index], self.labels[index]
        if isinstance(picture, str | os.PathLike | Enclosed):
            return str(picture)
        return f"shot {index - np.searchsorted(self.labels, label) + 1} of {self.label_of(index)!r}"
