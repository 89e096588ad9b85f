"""How much of a picture can be had back from a home that learned it as a lone shot, or as one of eight.

A linear decoder from features to pixels is fitted on the pictures in DIR and on drawn signs. It is then given the class
means that the home stored for two other signs and for each PICTURE. The sheet has four rows: the pictures, and what
the embedding alone, the whole read-out and a correction give back. Look at it: no figure says what can be made out.

`of_one_picture` is the share of a picture's pixel variance that comes back from each kind of stored mean. Each folder
in DIR counts as a class, and those with nine pictures or more lend eight that the decoder has not seen.
"""

import argparse
import json
import string
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edge_fsdil import Classifier
from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.head.corrections import sketch_of
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.folders import picture_files
from edge_fsdil.versions.version import Version

DECODED_SIZE, SHOWN_SIZE = 56, 168
_SIGN_SHARE = 0.2  # of the decoder's pictures
_RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0)  # times the features' mean variance; held-out pictures choose


def sign(text: str, size: int) -> Array:
    """Black on white, and as large as fits, like a number plate that fills the region."""
    image = Image.new("RGB", (size, size), "white")
    font = ImageFont.load_default(1.4 * size / (len(text) + 0.5))
    ImageDraw.Draw(image).text((size / 2, size / 2), text, "black", font, anchor="mm")
    return np.asarray(image)


def decoder_pictures(folder: Path, count: int, size: int, left_out: list[Path]) -> tuple[Array, Array]:
    """Also returns a number for each picture's folder, which is −1 for a sign."""
    random, taken = np.random.default_rng(0), {file.resolve() for file in left_out}
    files = [file for file in picture_files(folder) if file.resolve() not in taken]
    files = [files[index] for index in random.permutation(len(files))[:count]]
    pictures = [prepare(file, size) for file in files]
    folders = np.unique([str(file.parent) for file in files], return_inverse=True)[1]
    for _ in range(round(_SIGN_SHARE * len(pictures))):
        letters = random.choice(list(string.ascii_uppercase + string.digits), random.choice([3, 7]))
        pictures.append(sign("".join(letters), size))
    order = random.permutation(len(pictures))
    return np.stack(pictures)[order], np.append(folders, [-1] * (len(pictures) - len(files)))[order]


def decode(features: Array, pixels: Array, wanted: Array) -> tuple[Array, float]:
    """Ridge regression in its dual form. Also returns the share of the held-out pixels' variance that it explains."""
    held, centre, grey = len(features) // 10, features.mean(axis=0), pixels.mean(axis=0)
    known, checks = features[held:] - centre, features[:held] - centre
    variances, axes = np.linalg.eigh(known @ known.T)
    targets = axes.T @ (pixels[held:] - grey)

    def predicted(rows: Array, ridge: float) -> Array:
        return grey + (rows @ known.T @ axes / (variances + ridge * variances.mean())) @ targets

    errors = {ridge: float(((predicted(checks, ridge) - pixels[:held]) ** 2).mean()) for ridge in _RIDGES}
    best = min(errors, key=errors.__getitem__)
    return predicted(wanted - centre, best), 1 - errors[best] / float(((pixels[:held] - grey) ** 2).mean())


def of_one_picture(version: Version, features: Array, pixels: Array, folders: Array) -> dict[str, float]:
    """The decoder of corrections is fitted on corrections, as by someone who knows how they are stored."""
    groups = [own[:8] for folder in range(folders.max() + 1) if len(own := np.flatnonzero(folders == folder)) > 8]
    if not groups:
        return {}
    members = np.concatenate(groups[: len(features) // 32 + 1])
    rest = np.setdiff1d(np.arange(len(features)), members)
    kept = sketch_of(features, version.spans)
    found = {"correction": decode(kept[rest], pixels[rest], kept[members])[0]}
    whole = decode(features[rest], pixels[rest], features[members])[0]
    for shots in (1, 2, 8):  # the decoder is linear, so a mean decodes to the mean
        found[f"lesson of {shots}"] = whole.reshape(-1, shots, whole.shape[1]).mean(axis=1).repeat(shots, axis=0)
    variance = float(((pixels[members] - pixels[rest].mean(axis=0)) ** 2).sum())
    return {name: round(1 - float(((each - pixels[members]) ** 2).sum()) / variance, 3) for name, each in found.items()}


def resized(pixels: Array, size: int) -> Array:
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))


def measure(home: Path, arguments: argparse.Namespace) -> None:
    size = arguments.image_size
    secrets = [*(prepare(file, size) for file in arguments.pictures), sign("K7X", size), sign("AB12CDE", size)]
    lesson = {f"class {index}": [secret] for index, secret in enumerate(secrets)}
    classifier = Classifier.create(home, lesson, arguments.backbone, size)
    classifier.learn("one shot each", lesson, method="lda", force=True)
    version = classifier.store.version()
    tower = classifier.store.encoder(version)
    stored = version.lessons[0].means

    images, folders = decoder_pictures(arguments.folder, arguments.count, size, arguments.pictures)
    features = np.concatenate([version.see(tower.see, images[some])[0] for some in chunks(len(images), 32)])
    pixels = np.stack([resized(image, DECODED_SIZE).ravel() for image in images]).astype(np.float32)
    rows, explained = [secrets], {}
    for name, kept in {
        "embedding": lambda rows: rows[:, version.spans[-1]],
        "read-out": lambda rows: rows,
        "correction": lambda rows: sketch_of(rows, version.spans),
    }.items():
        decoded, explained[name] = decode(kept(features), pixels, kept(stored))
        rows.append(list(decoded.clip(0, 255).astype(np.uint8).reshape(-1, DECODED_SIZE, DECODED_SIZE, 3)))
    Image.fromarray(np.vstack([np.hstack([resized(each, SHOWN_SIZE) for each in row]) for row in rows])).save(
        arguments.out
    )
    shares = {name: round(share, 2) for name, share in explained.items()}
    figures = {"pixel_variance_explained": shares, "of_one_picture": of_one_picture(version, features, pixels, folders)}
    print(json.dumps({"runtime": str(tower.runtime), "pictures": len(images), **figures}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("pictures", type=Path, nargs="*", metavar="PICTURE")
    parser.add_argument("--out", type=Path, required=True, help="The sheet, such as sheet.png.")
    parser.add_argument("--count", type=int, default=2500, help="The most pictures to take from DIR.")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--image-size", type=int, default=160)
    with TemporaryDirectory() as place:
        measure(Path(place), parser.parse_args())
