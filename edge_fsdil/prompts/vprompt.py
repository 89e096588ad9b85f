"""VPrompt: a pool of prompts that each image mixes by a variational distribution, and a linear head.

pool [M, 1, length, width], keys [M, embedding], class.linear [classes, embedding], class.bias [classes]
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays, normalize
from edge_fsdil.head.sums import shares_of
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.prompts.augment import Views
from edge_fsdil.prompts.methods import Task, Trained
from edge_fsdil.prompts.optimizer import Schedule
from edge_fsdil.prompts.prompt_model import MASKED, ImageSide
from edge_fsdil.versions.version import Version

EPOCHS, BATCH = 5, 16
_LEAST_STEPS = 40  # a handful of shots would otherwise get five steps
_REHEARSAL_STEPS = 200


class VPrompt:
    def __init__(self, task: Task) -> None:
        self.task, self.settings, self.lesson = task, task.settings, task.lesson
        self.used = task.settings.filled(self.defaults(len(task.lesson)))
        start, self._learner = self._starting_state(), task.bench.towers().image
        self.theta = {name: tensor.requires_grad_() for name, tensor in self._learner.tensors(start).items()}
        self._images, self._views = (
            ImageSide(task.bench.towers()),
            Views(self.lesson, self.settings, self._learner.device),
        )
        self._scale = task.parent.backbone.architecture.embedding_width**0.5  # a class token's length before L2
        self._queries: dict[tuple[int, int], Tensor] = {}
        self._rehearses = len(self.lesson.present) == 1 and bool(task.parent.lessons) and "pool" in task.parent.state
        self._known = np.count_nonzero(start["class.linear"], axis=1) > 0
        self._known[self.lesson.present] = True
        masked = ~self._known
        if self.settings.mask_absent and not self._rehearses:  # or the head forgets earlier tasks
            masked[:] = True
            masked[self.lesson.present] = False
        self._masked = self._on_device(masked)

    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        epochs = max(EPOCHS, _LEAST_STEPS // -(-pictures // BATCH))
        return {"epochs": epochs, "batch": BATCH, "learning_rate": 0.005, "prompt_length": 10, "pool": 20}

    def train(self) -> Trained:
        epochs, batch, rate = (self.used[key] for key in ("epochs", "batch", "learning_rate"))
        optimizer = torch.optim.Adam(self.theta.values(), rate)
        if self._rehearses:
            self._fit_lone_class(optimizer)
        else:
            for view, indices in Schedule(len(self.lesson), epochs, batch, self.settings, self.task.bench.progress):
                optimizer.zero_grad()
                self._accumulate(view, indices)
                optimizer.step()
        state, known = {name: tensor.detach().cpu().numpy() for name, tensor in self.theta.items()}, self._known
        head = Linear.of(
            self._scale * state["class.linear"][known], self.task.parent.class_ids[known], state["class.bias"][known]
        )
        return Trained(state, self.prompts(state), head)

    def select(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's tokens, the q-weighted sum of the pool, and the loss λ·KL(q ‖ uniform)."""
        log_q = (queries @ F.normalize(self.theta["keys"], dim=-1).T / self.settings.temperature).log_softmax(dim=-1)
        divergence = (log_q.exp() * (log_q + np.log(log_q.shape[1]))).sum(dim=-1).mean()
        return torch.tensordot(log_q.exp(), self.theta["pool"], dims=1), self.settings.kl_weight * divergence

    def prompts(self, state: Arrays) -> Prompts:
        keys = state["keys"] / np.linalg.norm(state["keys"], axis=-1, keepdims=True)
        return Prompts(state["pool"], keys / np.float32(self.settings.temperature))

    def _accumulate(self, view: int, indices: Array) -> None:
        images, labels = self._views.batch(view, indices)
        tokens, pool_loss = self.select(self._query(view, indices, images))

        def cotangents(embeddings: Tensor, part: slice) -> Tensor:
            (F.cross_entropy(self._logits(embeddings), labels[part], reduction="sum") / len(indices)).backward()
            assert embeddings.grad is not None
            return embeddings.grad[None]

        d_tokens = self._images.backward(images, tokens, cotangents)[0]
        ((tokens * d_tokens).sum() + pool_loss).backward()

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

    def _query(self, view: int, indices: Array, images: Tensor) -> Tensor:
        keys = self._views.keys(view, indices)
        if keys[0] not in self._queries:
            unprompted = self.theta["pool"][0, :0]
            self._queries.update(zip(keys, self._images.embed(images, unprompted), strict=True))
        return torch.stack([self._queries[key] for key in keys])

    def _on_device(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._learner.device)

    def _starting_state(self) -> Arrays:
        parent, settings = self.task.parent, self.settings
        if "pool" in parent.state:
            return parent.state
        architecture, random = parent.backbone.architecture, np.random.default_rng(settings.seed)
        pool = self.used["pool"]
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
    root = np.concatenate(
        [share**0.5 * each.axes[:, span] for share, each in zip(shares_of(lessons), lessons, strict=True)]
    )
    rows = random.integers(len(means), size=count)
    return normalize(means[rows] + random.standard_normal((count, len(root))) @ root).astype(np.float32), labels[rows]
