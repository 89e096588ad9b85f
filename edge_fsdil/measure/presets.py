"""The papers' datasets in their official layouts, with the papers' settings and published figures."""

import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.measure.archives import cifar_pictures, idx_pictures, svhn_pictures, unpickled
from edge_fsdil.measure.protocol import Pictures, Protocol, Stage, class_stages
from edge_fsdil.sources.folders import class_folders, picture_files, require_pictures

_CORE50_CLASSES = (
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
_TRAIN_SHARE = 0.8  # where a dataset has no split of its own


def _domains(stages: list[Stage], aa: float, fa: float, zero_shot: float) -> Protocol:
    published = {"pgo-ben": {"aa": aa, "fa": fa}, "zero-shot": {"aa": zero_shot}}
    return Protocol(
        stages, settings={"epochs": 20, "zero_shot_teacher": False, "start": "random", "clip": 0}, published=published
    )


def _classes(stages: list[Stage], epochs: int, rate: float, **published: tuple[float, float]) -> Protocol:
    figures = {method: {"final": final, "forgetting": lost} for method, (final, lost) in published.items()}
    return Protocol(
        stages,
        True,
        "google/vit-base-patch16-224",
        {"epochs": epochs, "learning_rate": rate, "batch": 16, "start": "random"},
        figures,
    )


def _cut(pictures: Pictures) -> tuple[Pictures, Pictures]:
    """Each list's beginning for training, and its end for testing."""
    ends = {name: int(len(own) * _TRAIN_SHARE) for name, own in pictures.items()}
    return {name: own[: ends[name]] for name, own in pictures.items()}, {
        name: own[ends[name] :] for name, own in pictures.items()
    }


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
    """Each clip is cut by time: neighbouring frames are nearly the same picture."""
    stages = []
    for session in (f"s{number}" for number in range(1, 9)):
        stage = Stage(session, {}, {})
        for index in range(50):
            name = _CORE50_CLASSES[index // 5]
            train, test = _cut({name: require_pictures(folder / session / f"o{index + 1}")})
            stage.train.setdefault(name, []).extend(train[name])
            stage.test.setdefault(name, []).extend(test[name])
        stages.append(stage)
    return _domains(stages, 87.38, 83.81, 12.67)


def _cddb_hard(folder: Path) -> Protocol:
    def split(path: Path) -> Pictures:
        files = require_pictures(path)
        return {
            name: [file for file in files if mark in file.parts]
            for name, mark in (("real", "0_real"), ("fake", "1_fake"))
        }

    order = ("gaugan", "biggan", "wild", "whichfaceisreal", "san")
    return _domains(
        [Stage(name, split(folder / name / "train"), split(folder / name / "val")) for name in order],
        83.69,
        76.79,
        56.32,
    )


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
            "Unpack the official download there; docs/evaluate.md shows each layout.",
        ) from error
