"""VPrompt: a pool of prompts that each image mixes by a variational distribution, and a linear head.

pool [M, 1, length, width], keys [M, embedding], class.linear [classes, embedding], class.bias [classes]
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays, normalize
from edge_fsdil.head.sums import shares_of
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.prompts.methods import Task, Trainer
from edge_fsdil.prompts.training import MASKED, Batch, Batches, ImageSide, once_for_each_view
from edge_fsdil.versions.version import Version

EPOCHS, BATCH = 5, 16
_LEAST_STEPS = 40  # a handful of shots would otherwise get five steps
_REHEARSAL_STEPS = 200


class VPrompt(Trainer):
    defaults = {"prompt_length": 10, "pool": 20}

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        parent, present, towers = task.parent, task.lesson.present, task.bench.towers()
        start = parent.state if "pool" in parent.state else self._new_state()
        self._images, self._device = ImageSide(towers), towers.opened["image"].device
        self.theta = {name: self._on_device(array).requires_grad_() for name, array in start.items()}
        self._query = once_for_each_view(lambda images: self._images.embed(images, self.theta["pool"][0, :0]))
        self._scale = parent.backbone.architecture.embedding_width**0.5  # a class token's length before L2
        self._rehearses = len(present) == 1 and bool(parent.lessons) and "pool" in parent.state
        is_present = np.isin(np.arange(len(parent.classes)), present)
        self._known = start["class.linear"].any(axis=1) | is_present
        masks_absent = self.settings.mask_absent and not self._rehearses  # or the head forgets earlier tasks
        self._masked = self._on_device(~is_present if masks_absent else ~self._known)

    @staticmethod
    def schedule(pictures: int) -> dict[str, float]:
        epochs = max(EPOCHS, _LEAST_STEPS // math.ceil(pictures / BATCH))
        return {"epochs": epochs, "batch": BATCH, "learning_rate": 0.005}

    def train(self) -> Version:
        optimizer = torch.optim.Adam(self.theta.values(), self.used["learning_rate"])
        if self._rehearses:
            self._fit_lone_class(optimizer)
        else:
            for batch in Batches(self.lesson, self.settings, self.used, self._device, self.task.bench.progress):
                optimizer.zero_grad()
                self._accumulate_gradients(batch)
                optimizer.step()
        state, known = {name: tensor.detach().cpu().numpy() for name, tensor in self.theta.items()}, self._known
        keys = normalize(state["keys"]) / np.float32(self.settings.temperature)
        weight, bias = self._scale * state["class.linear"][known], state["class.bias"][known]
        head = Linear.of(weight, self.task.parent.class_ids[known], bias)
        return replace(self.task.parent, state=state, prompts=Prompts(state["pool"], keys), own_head=head)

    def _accumulate_gradients(self, batch: Batch) -> None:
        """Each image's tokens are the q-weighted sum of the pool. The loss is cross-entropy + λ·KL(q ‖ uniform)."""
        scores = self._query(batch) @ F.normalize(self.theta["keys"], dim=-1).T
        log_q = (scores / self.settings.temperature).log_softmax(dim=-1)
        divergence = (log_q.exp() * (log_q + np.log(log_q.shape[1]))).sum(dim=-1).mean()
        tokens = torch.tensordot(log_q.exp(), self.theta["pool"], dims=1)

        def cotangents(embeddings: Tensor, part: slice) -> Tensor:
            (F.cross_entropy(self._logits(embeddings), batch.labels[part], reduction="sum") / len(tokens)).backward()
            assert embeddings.grad is not None
            return embeddings.grad[None]

        d_tokens = self._images.backward(batch.images, tokens, cotangents)[0]
        ((tokens * d_tokens).sum() + self.settings.kl_weight * divergence).backward()

    def _fit_lone_class(self, optimizer: torch.optim.Optimizer) -> None:
        """With no other class in the lesson, only the head learns, against embeddings drawn from the sums."""
        random = np.random.default_rng(self.settings.seed)
        shots, labels = self._on_device(self.task.embeddings[:, 0]), self._on_device(self.lesson.labels)
        for _ in range(_REHEARSAL_STEPS):
            optimizer.zero_grad()
            old, old_labels = map(self._on_device, rehearsed(self.task.parent, 4 * BATCH, random))
            new_loss = F.cross_entropy(self._logits(shots), labels)
            (F.cross_entropy(self._logits(old), old_labels) + new_loss / len(old_labels.unique())).backward()
            optimizer.step()

    def _logits(self, embeddings: Tensor) -> Tensor:
        logits = F.linear(self._scale * embeddings, self.theta["class.linear"], self.theta["class.bias"])
        return logits.masked_fill(self._masked, MASKED)

    def _on_device(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _new_state(self) -> Arrays:
        parent, settings, pool = self.task.parent, self.settings, self.used["pool"]
        architecture, random = parent.backbone.architecture, np.random.default_rng(settings.seed)
        tokens = random.uniform(-1, 1, (pool, 1, self.used["prompt_length"], architecture.image.width))
        if settings.start == "neutral":
            neutral = np.resize(neutral_vision_tokens(parent.backbone)[0], tokens.shape[-2:])
            tokens = neutral + 0.5 * neutral.std() * tokens
        state = {
            "pool": tokens,
            "keys": random.uniform(-1, 1, (pool, architecture.embedding_width)),
            "class.linear": np.zeros((len(parent.classes), architecture.embedding_width)),
            "class.bias": np.zeros(len(parent.classes)),
        }
        return {name: array.astype(np.float32) for name, array in state.items()}


def rehearsed(version: Version, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Unit embeddings, and their indices into the version's classes."""
    lessons, span = version.lessons, version.spans[-1]
    means = np.concatenate([lesson.means[:, span] for lesson in lessons])
    labels = np.searchsorted(version.class_ids, np.concatenate([lesson.class_ids for lesson in lessons]))
    shares = zip(shares_of(lessons), lessons, strict=True)
    root = np.concatenate([share**0.5 * lesson.axes[:, span] for share, lesson in shares])
    rows = random.integers(len(means), size=count)
    return normalize(means[rows] + random.standard_normal((count, len(root))) @ root).astype(np.float32), labels[rows]
