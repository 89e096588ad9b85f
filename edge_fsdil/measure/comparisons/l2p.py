"""Learning to prompt (Wang et al.): each image takes the pool's four prompts whose keys are nearest."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays, normalize
from edge_fsdil.core.prompts import Prompts
from edge_fsdil.learning.vprompt import BATCH, VPrompt

TOP, KEY_WEIGHT = 4, 1.0


@dataclass(frozen=True, eq=False)
class NearestPrompts(Prompts):
    def tokens_for(self, scores: Array) -> Array:
        chosen = self.tokens[np.argsort(-scores, axis=1)[:, :TOP], 0]  # [images, top, length, width]
        return chosen.reshape(len(scores), 1, -1, chosen.shape[-1])


class L2p(VPrompt):
    default_pool, default_rate = 10, 0.03

    def rate(self) -> float:
        """L2P's authors quote their rates for a batch of 256, and their code scales them."""
        return super().rate() * BATCH / 256

    def select(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        keys = F.normalize(self.theta["keys"], dim=-1)
        similarity, chosen = torch.topk(queries @ keys.T, min(TOP, len(keys)))
        return self.theta["pool"][chosen, 0].flatten(1, 2)[:, None], KEY_WEIGHT * (1 - similarity).sum(dim=1).mean()

    def prompts(self, state: Arrays) -> Prompts:
        return NearestPrompts(state["pool"], normalize(state["keys"]))
