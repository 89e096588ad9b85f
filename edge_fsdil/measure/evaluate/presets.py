"""The papers' datasets in their official layouts, with the papers' settings and published figures."""

import gzip
import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.measure.evaluate.protocol import Pictures, Protocol, Stage, class_stages
from edge_fsdil.pictures.folders import class_folders, picture_files, require_pictures

_CORE50_KINDS = (
    "plug adapter",
    "mobile phone",
    "scissors",
    "light bulb",
    "can",
    "glasses",
    "ball",
    "marker",
    "cup",
    "remote control",
)
_VIT = "google/vit-base-patch16-224"
_TRAIN_SHARE = 0.8  # where a dataset has no split of its own


def _domains(stages: list[Stage], aa: float, fa: float, zero_shot: float | None = None) -> Protocol:
    """Only DomainNet's published zero-shot figure is for "a photo of a …", which is what we ask."""
    published = {"pgo-ben": {"aa": aa, "fa": fa}} | ({"zero-shot": {"aa": zero_shot}} if zero_shot else {})
    settings = {"epochs": 20, "zero_shot_teacher": False, "start": "random", "clip": 0}
    return Protocol(stages, settings=settings, published=published, image_size=224)


def _classes(stages: list[Stage], epochs: int, rate: float, **published: tuple[float, float]) -> Protocol:
    figures = {method: {"final": final, "forgetting": lost} for method, (final, lost) in published.items()}
    settings = {"epochs": epochs, "learning_rate": rate, "batch": 16, "start": "random"}
    return Protocol(stages, adds_classes=True, backbone=_VIT, settings=settings, published=figures, image_size=224)


def _cut(pictures: Pictures) -> tuple[Pictures, Pictures]:
    """Each list's beginning for training, and its end for testing."""
    ends = {name: int(len(own) * _TRAIN_SHARE) for name, own in pictures.items()}
    train = {name: own[: ends[name]] for name, own in pictures.items()}
    return train, {name: own[ends[name] :] for name, own in pictures.items()}


def _domainnet(folder: Path) -> Protocol:
    def listed(domain: str, split: str) -> Pictures:
        pictures: Pictures = {}
        for line in (folder / f"{domain}_{split}.txt").read_text(encoding="utf-8-sig").splitlines():
            if line.strip():
                path = folder / line.rsplit(maxsplit=1)[0]
                pictures.setdefault(path.parent.name, []).append(path)
        return pictures

    order = ("real", "painting", "clipart", "sketch", "quickdraw", "infograph")
    return _domains([Stage(name, listed(name, "train"), listed(name, "test")) for name in order], 74.93, 64.48, 69.05)


def _core50(folder: Path) -> Protocol:
    """Each of the 50 objects is a class. A clip is cut by time: neighbouring frames are nearly the same picture."""
    names = [f"{kind} {number}" for kind in _CORE50_KINDS for number in range(1, 6)]
    stages = []
    for session in (f"s{number}" for number in range(1, 9)):
        clips = {name: require_pictures(folder / session / f"o{index}") for index, name in enumerate(names, 1)}
        stages.append(Stage(session, *_cut(clips)))
    return _domains(stages, 87.38, 83.81)


def _cddb_hard(folder: Path) -> Protocol:
    def split(path: Path) -> Pictures:
        files = require_pictures(path)
        return {name: [file for file in files if mark in file.parts] for name, mark in marks.items()}

    marks, order = {"real": "0_real", "fake": "1_fake"}, ("gaugan", "biggan", "wild", "whichfaceisreal", "san")
    stages = [Stage(name, split(folder / name / "train"), split(folder / name / "val")) for name in order]
    return _domains(stages, aa=83.69, fa=76.79)


def _split_cifar100(folder: Path) -> Protocol:
    folder = _inside(folder, "cifar-100-python")
    names = unpickled(folder / "meta")["fine_label_names"]
    train, test = (cifar_pictures([folder / split], "fine_labels", names) for split in ("train", "test"))
    return _classes(class_stages(train, test, 10), 5, 0.03, vprompt=(89.28, 4.08), l2p=(83.96, 6.32))


def _imagenet_r(folder: Path) -> Protocol:
    random = np.random.default_rng(0)
    pictures = class_folders(_inside(folder, "imagenet-r"))
    shuffled = {name: [own[index] for index in random.permutation(len(own))] for name, own in pictures.items()}
    return _classes(class_stages(*_cut(shuffled), 10), 50, 0.005, vprompt=(72.04, 7.81))


def _five_datasets(folder: Path) -> Protocol:
    def names(dataset: str) -> list[str]:
        return [f"{dataset} {label}" for label in range(10)]

    def idx(dataset: str) -> Stage:
        raw = _inside(folder / dataset, "raw")
        return Stage(dataset, idx_pictures(raw, "train", names(dataset)), idx_pictures(raw, "t10k", names(dataset)))

    cifar, svhn = folder / "cifar-10-batches-py", _inside(folder, "SVHN")
    batches = [cifar / f"data_batch_{number}" for number in range(1, 6)], [cifar / "test_batch"]
    letters = {  # a few of notMNIST's files are empty
        f"notMNIST {letter}": [
            file for file in picture_files(folder / "notMNIST_small" / letter) if file.stat().st_size
        ]
        for letter in "ABCDEFGHIJ"
    }
    stages = [
        Stage("SVHN", *(svhn_pictures(svhn / f"{split}_32x32.mat", names("SVHN")) for split in ("train", "test"))),
        idx("MNIST"),
        Stage("CIFAR-10", *(cifar_pictures(paths, "labels", names("CIFAR-10")) for paths in batches)),
        Stage("notMNIST", *_cut(letters)),
        idx("FashionMNIST"),
    ]
    return _classes(stages, 5, 0.03, vprompt=(90.74, 3.97))


def _inside(folder: Path, name: str) -> Path:
    """The folder that an archive unpacks to, or its parent."""
    return folder / name if (folder / name).is_dir() else folder


PRESETS: dict[str, Callable[[Path], Protocol]] = {
    "domainnet": _domainnet,
    "core50": _core50,
    "cddb-hard": _cddb_hard,
    "split-cifar100": _split_cifar100,
    "imagenet-r": _imagenet_r,
    "5-datasets": _five_datasets,
}


def preset_protocol(folder: Path, preset: str) -> Protocol:
    if preset.lower() not in PRESETS:
        raise EdgeFsdilError(f"Unknown preset {preset!r}.", f"Choose one of {', '.join(PRESETS)}.")
    try:
        return PRESETS[preset.lower()](folder)
    except (OSError, KeyError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise EdgeFsdilError(
            f"Cannot read {getattr(error, 'filename', None) or folder} as {preset}: {summarize(error)}.",
            "Unpack the official download there. docs/evaluate.md shows each layout.",
        ) from error


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles, which could run any code if they were loaded freely."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("numpy", "_codecs") and name in ("_reconstruct", "ndarray", "dtype", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def unpickled(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(_ArraysOnly(file, encoding="latin1").load())


def cifar_pictures(paths: Iterable[Path], label_key: str, names: Sequence[str]) -> Pictures:
    batches = [unpickled(path) for path in paths]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _by_class(images, np.concatenate([batch[label_key] for batch in batches]), names)


def idx_pictures(folder: Path, split: str, names: Sequence[str]) -> Pictures:
    """MNIST's format, compressed or not."""

    def read(stem: str, header: int) -> Array:
        plain, packed = folder / stem, folder / f"{stem}.gz"
        content = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = read(f"{split}-images-idx3-ubyte", 16).reshape(-1, 28, 28)
    return _by_class(images, read(f"{split}-labels-idx1-ubyte", 8), names)


def svhn_pictures(path: Path, names: Sequence[str]) -> Pictures:
    stored = load_library("scipy.io").loadmat(path)
    return _by_class(stored["X"].transpose(3, 0, 1, 2), stored["y"].ravel() % 10, names)  # it calls zero 10


def _by_class(images: Array, labels: Array, names: Sequence[str]) -> Pictures:
    return {name: list(images[labels == label]) for label, name in enumerate(names)}
