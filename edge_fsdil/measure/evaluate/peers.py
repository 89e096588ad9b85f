"""The recipes of two other products: a small head on a frozen network, retrained on every picture so far.

These are not the products. Neither is rounded to 8 bits here, as they are there.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor, nn

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.measure.evaluate.comparison import Comparison
from edge_fsdil.model.backbone import SMALL_BACKBONE
from edge_fsdil.model.inputs import Prompts, prompt_inputs
from edge_fsdil.model.loading import load_weights, obtain_backbone
from edge_fsdil.model.tower import make_tower, tensors
from edge_fsdil.pictures.crops import Picture, prepare, to_pixels
from edge_fsdil.workbench.shots import Shots

IMAGE_SIZE = 224

Network = Callable[[Picture], Tensor]


class Peer(Comparison):
    """It has a network of its own, which takes the pictures at another size."""

    least_confidence: float  # under which the product gives no state, by default

    def start(self) -> None:
        self._kept: dict[int, list[Tensor]] = {}

    def learn(self, lesson: Shots) -> None:
        for label, picture in zip(lesson.labels.tolist(), lesson.pictures, strict=True):
            self._kept.setdefault(label, []).append(self._features(picture))
        features = torch.stack([row for own in self._kept.values() for row in own])
        labels = torch.tensor([label for label, own in enumerate(self._kept.values()) for _ in own])
        torch.manual_seed(self.settings.seed)  # only the first run draws numbers to make the network
        self._head = self.trained_head(features, labels, len(self._kept)).eval()

    def predict(self, pictures: Sequence[Picture]) -> list[int]:
        labels = list(self._kept)
        return [labels[int(self._head(self._features(picture)).argmax())] for picture in pictures]

    def are_sure(self, pictures: Sequence[Picture]) -> list[bool]:
        return [bool(self._head(self._features(each)).softmax(-1).max() >= self.least_confidence) for each in pictures]

    @torch.no_grad()
    def _features(self, picture: Any) -> Tensor:
        return _features_of_file(self.network(), picture) if isinstance(picture, Path) else self.network()(picture)

    @staticmethod
    @abstractmethod
    def network() -> Network: ...

    @staticmethod
    @abstractmethod
    def trained_head(features: Tensor, labels: Tensor, classes: int) -> nn.Module: ...


@cache
def _features_of_file(network: Network, file: Path) -> Tensor:
    return network(file)


class Frigate(Peer):
    """Its own network is Keras's MobileNetV2 at width 0.35, which timm lacks. It also withholds a fifth."""

    least_confidence = 0.8
    NETWORK = "mobilenetv3_small_050.lamb_in1k"
    description = f"Frigate's recipe on timm/{NETWORK} at {IMAGE_SIZE} px, keeping every picture"

    @staticmethod
    @cache
    def network() -> Network:
        import timm.data

        try:
            model = timm.create_model(Frigate.NETWORK, pretrained=True, num_classes=0).eval()
        except Exception as error:  # the hub's client raises many kinds
            raise EdgeFsdilError(
                f"Cannot get timm/{Frigate.NETWORK}: {summarize(error)}.",
                "Check the connection, or leave this method out.",
            ) from error
        mean, spread = (torch.tensor(timm.data.resolve_model_data_config(model)[key]) for key in ("mean", "std"))

        def features(picture: Picture) -> Tensor:
            pixels = (torch.tensor(prepare(picture, IMAGE_SIZE)) / 255 - mean) / spread
            return model(pixels.permute(2, 0, 1)[None])[0]

        return features

    @staticmethod
    def trained_head(features: Tensor, labels: Tensor, classes: int) -> nn.Module:
        hidden, output = nn.Linear(features.shape[1], 128), nn.Linear(128, classes)
        for layer in (hidden, output):  # as Keras starts them
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        head = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(0.3), output)
        optimizer = torch.optim.Adam(head.parameters(), lr=0.001, eps=1e-7)
        for _ in range(50):
            for batch in torch.randperm(len(labels)).split(16):
                optimizer.zero_grad()
                F.cross_entropy(head(features[batch]), labels[batch]).backward()
                optimizer.step()
        return head


class VisionState(Peer):
    """The class token beside the mean patch of a letterboxed picture, and class-balanced logistic regression."""

    least_confidence = 0.7
    C = 30  # as in scikit-learn: the weight of the loss against half the squared length of the coefficients
    description = f"VisionState's recipe on {SMALL_BACKBONE} at {IMAGE_SIZE} px, keeping every picture"

    @staticmethod
    @cache
    def network() -> Network:
        backbone = obtain_backbone(SMALL_BACKBONE, IMAGE_SIZE)
        tower = make_tower(backbone, load_weights(backbone), "image")
        unprompted = prompt_inputs(Prompts.none(tower.shape).tokens[:, :0], tower.shape.layers, 1)

        def features(picture: Picture) -> Tensor:
            boxed = np.asarray(ImageOps.pad(to_pixels(picture).image(), (IMAGE_SIZE, IMAGE_SIZE), color="grey"))
            tokens = tower.tokens(tensors(unprompted | {"image": boxed[None]}))
            return F.normalize(torch.cat([tokens[0, 0], tokens[0, 1:].mean(dim=0)]), dim=0)

        return features

    @staticmethod
    def trained_head(features: Tensor, labels: Tensor, classes: int) -> nn.Module:
        head, balance = nn.Linear(features.shape[1], classes), len(labels) / (classes * torch.bincount(labels))
        penalty = 1.0 if classes == 2 else 0.5  # two classes get one row there, which is the difference of these two
        optimizer = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            missed = F.cross_entropy(head(features), labels, balance, reduction="sum")
            total = missed + penalty / VisionState.C * head.weight.square().sum()
            total.backward()
            return total

        optimizer.step(loss)
        return head
