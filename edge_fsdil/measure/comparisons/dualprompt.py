"""DualPrompt (Wang et al., 2022): a general prefix in layers 1-2, and in layers 3-5 the expert whose key is nearest.

Departure: a stage's key is not trained, but set to where the matching loss is least, the direction of its mean query.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.measure.comparisons.comparison import Comparison, LinearHead
from edge_fsdil.workbench.shots import Shots

GENERAL_LAYERS, ALL_LAYERS = 2, 5
GENERAL_LENGTH = 3  # for keys, and as many for values


class DualPrompt(Comparison):
    defaults = {"learning_rate": 0.005, "prompt_length": 20}  # the expert's, of which half is for keys
    decays, spread = False, 3**-0.5  # as uniform between −1 and 1

    def start(self) -> None:
        layers = range(min(GENERAL_LAYERS, self.towers.layers))
        self.general = [self.new_tokens(2, GENERAL_LENGTH, layer=layer) for layer in layers]
        self.experts: list[list[Tensor]] = []
        self.keys: list[Tensor] = []
        self.head = LinearHead(self)

    def learn(self, lesson: Shots) -> None:
        layers, half = range(GENERAL_LAYERS, min(ALL_LAYERS, self.towers.layers)), -(-self.used["prompt_length"] // 2)
        expert = [self.new_tokens(2, half, layer=layer) for layer in layers]
        self.experts.append(expert)
        self.keys.append(F.normalize(self.queries(lesson).mean(dim=0), dim=0))
        self.fit(
            lesson,
            [*self.general, *expert, *self.head.parameters],
            lambda images, labels: self.cross_entropy(self.logits_with(images, expert), labels, lesson),
        )

    def logits(self, images: Tensor) -> Tensor:
        chosen = (self.query(images) @ torch.stack(self.keys).T).argmax(dim=1)
        return self.logits_with(images, [torch.stack(layer)[chosen] for layer in zip(*self.experts, strict=True)])

    def logits_with(self, images: Tensor, expert: list[Tensor]) -> Tensor:
        return self.head(self.towers.embed(images, prefixes=[*self.general, *expert]))
