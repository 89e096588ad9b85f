"""PGO-BEn (Mukherjee et al., Algorithm 1), and the default's form of it. Its parameters θ are stored as:

vision.L, text.L        a layer's tokens [slots, width], on the side that has its own
projector.L.weight/bias makes the other side's four tokens from the first four of them, repeated if there are fewer
context                 added to the text's first tokens; starts as "a photo of a"
scale.vision, scale.text  fixed factors from θ's size to each layer's own
class.weight            the class matrix of a tower without text; a class not yet seen has a zero row

While learning, each kind is one tensor on the device with a row for each layer, so that a step takes a few large
operations. Each such row is one of the paper's parameters. No step reads a value back from the device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays, normalize
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.gradients import GradientPass, pulled_back
from edge_fsdil.engines.selection import Towers
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import PROMPT_LENGTH, Prompts, Tokens, pack_texts, text_chunks
from edge_fsdil.model.tower import tensors
from edge_fsdil.prompts.methods import PER_CLASS, Settings, Task, Trainer
from edge_fsdil.prompts.training import MASKED, Batch, Batches, ImageSide, once_for_each_view
from edge_fsdil.versions.version import Version

FEW_SHOTS = 8
_MOST_BATCHES = 4  # in an epoch of the default, whose step costs the same for any number of pictures
_NOISE = 1e-4  # a knowledge gradient this much shorter than the task's is rounding error, and has no direction
CLASS_MATRIX = PER_CLASS + "weight"
SIDES = ("vision", "text")
_SPREAD = 0.02  # the size of token that the paper's learning rate suits
_STORED_NAMES = {
    "vision": "vision.{layer}",
    "text": "text.{layer}",
    "projector.weight": "projector.{layer}.weight",
    "projector.bias": "projector.{layer}.bias",
    "context": "context",
    CLASS_MATRIX: CLASS_MATRIX,
}

Parameters = dict[str, Tensor]
Losses = Callable[[Tensor, slice], Sequence[Tensor]]  # from a chunk's logits, and its place in the batch


class PgoBen(Trainer):
    """Comparisons change `consults_teacher`, `losses` and `direction`."""

    defaults = {"prompt_length": PROMPT_LENGTH}
    reads_images = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.start = starting_state(task, SIDES if self.reads_images else ("text",))
        parent, towers = task.parent, task.bench.towers(self.reads_images)
        self.model = PromptModel(parent, self.start, towers, self.reads_images)
        # A class that did not appear is no evidence against itself; with one class, only the others can be.
        absent = np.full(len(parent.classes), self.settings.mask_absent and len(self.lesson.present) > 1)
        absent[self.lesson.present] = False
        self._absent = torch.tensor(absent, device=self.model.device)
        self._teacher = None
        if has_teacher(task) and self.consults_teacher():  # the parent, with a row for each class that is new
            rows = {name: self.start[name] for name in self.start.keys() & {CLASS_MATRIX}}
            previous = PromptModel(parent, parent.state | rows, towers, self.reads_images)
            self._teacher = once_for_each_view(previous.frozen())

    def train(self) -> Version:
        task, settings, theta = self.task, self.settings, self.model.parameters
        embeddings = None if self.reads_images else task.embeddings
        batches = Batches(self.lesson, settings, self.used, self.model.device, task.bench.progress, embeddings)
        shares = average_shares(len(batches), settings) if has_teacher(task) else [1.0] * len(batches)
        average = {name: tensor.detach().clone() for name, tensor in theta.items()}
        velocities = {name: torch.zeros_like(tensor) for name, tensor in theta.items()}
        for batch, share in zip(batches, shares, strict=True):
            for name, direction in self.direction(self._gradients(batch)).items():
                parameter, velocity = theta[name].detach(), velocities[name]
                if name in SIDES:
                    direction = clipped(direction, parameter, settings.clip)
                # SGD by hand: torch.optim would import the compiler, which takes seconds.
                velocity.mul_(settings.momentum).add_(direction).add_(parameter, alpha=settings.weight_decay)
                parameter.sub_(velocity, alpha=self.used["learning_rate"] * batch.decay)
                average[name].lerp_(parameter, share)  # equation 5
        self.model.parameters = average
        return self.model.deploy()

    def consults_teacher(self) -> bool:
        return self.settings.projection

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        """Cross-entropy and the divergence, each summed over the images. They are never added together."""
        task_loss = F.cross_entropy(logits.masked_fill(self._absent, MASKED), labels, reduction="sum")
        return [task_loss] if teacher is None else [task_loss, divergence(teacher, logits)]

    def direction(self, gradients: list[Parameters]) -> Parameters:
        if len(gradients) == 1:
            return gradients[0]
        task, knowledge = gradients
        return {name: project(task[name], knowledge[name], self.settings.conflict_angle) for name in task}

    def _gradients(self, batch: Batch) -> list[Parameters]:
        teacher = self._teacher(batch) if self._teacher else None

        def losses(logits: Tensor, part: slice) -> list[Tensor]:
            summed = self.losses(logits, batch.labels[part], None if teacher is None else teacher[part])
            return [loss / len(batch.labels) for loss in summed]

        return self.model.gradients(batch.images, losses)


class PgoNames(PgoBen):
    """The default, whose prompts only the text tower sees. A tower without text trains its class matrix instead.

    No picture's features move. So the sums never go stale and add up across devices, a frame costs no more, and a step
    needs only the embeddings that the lesson has already.
    """

    defaults = {}
    reads_images = False

    @staticmethod
    def schedule(pictures: int) -> dict[str, float]:
        return PgoBen.schedule(pictures) | {"batch": max(8, math.ceil(pictures / _MOST_BATCHES))}


def has_teacher(task: Task) -> bool:
    """A first domain has only cross-entropy, unless it is few-shot and zero-shot CLIP can teach it."""
    if task.parent.lessons:
        return True
    is_few_shot = np.bincount(task.lesson.labels).max() <= FEW_SHOTS
    return bool(task.parent.backbone.has_text and task.settings.zero_shot_teacher and is_few_shot)


def divergence(teacher: Tensor, logits: Tensor) -> Tensor:
    """Equation 1: KL(previous ‖ current)."""
    return F.kl_div(logits.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum")


def project(task: Tensor, knowledge: Tensor, angle: float = 90.0) -> Tensor:
    """Equations 2 and 3: g ← g − (g·k / ‖k‖²) k where they are more than `angle` degrees apart."""
    g, k = task.flatten(1), knowledge.flatten(1)
    agreement, g_length, k_length = torch.linalg.vecdot(g, k), g.norm(dim=1), k.norm(dim=1)
    has_direction = (k_length > _NOISE * g_length) & (k_length.square() >= torch.finfo(k.dtype).tiny)
    conflicts = agreement < math.sin(math.radians(90 - angle)) * g_length * k_length  # the cosine, and exactly 0 at 90°
    shares = torch.where(conflicts & has_direction, agreement / k_length.square(), 0)
    return torch.addcmul(g, shares[:, None], k, value=-1).view_as(task)


def clipped(direction: Tensor, tokens: Tensor, clip: float) -> Tensor:
    """No longer than `clip` times each layer's tokens [depth, slots, width]; 0 is no limit.

    Now and then a token's gradient is tens of times its usual length, and one such step can ruin a run.
    """
    longest, length = clip * tokens.norm(dim=(1, 2), keepdim=True), direction.norm(dim=(1, 2), keepdim=True)
    return direction * torch.where((longest > 0) & (length > longest), longest / length, 1)


def average_shares(steps: int, settings: Settings) -> list[float]:
    """Equation 4: α_t / (α_0 + … + α_t) for t = 1…T, with α_t = Beta(β, β).pdf((t + 0.5) / (T + 1)).

    α_0 is the start's. The other averages are the paper's ablations.
    """
    if settings.average != "beta":
        return [1 - settings.ema_decay if settings.average == "ema" else 1.0] * steps
    places = [(step + 0.5) / (steps + 1) for step in range(steps + 1)]
    alphas = [(4 * x * (1 - x)) ** (settings.beta - 1) for x in places]  # the density's constant cancels
    return [alpha / total if total else 1.0 for alpha, total in zip(alphas, accumulate(alphas), strict=True)][1:]


def starting_state(task: Task, sides: Sequence[str] = SIDES) -> Arrays:
    """The parent's parameters, with new prompts unless it has some on each of these sides."""
    parent, state = task.parent, dict(task.parent.state)
    if not parent.backbone.has_text:
        matrix = state.get(CLASS_MATRIX, np.zeros((len(parent.classes), task.embeddings.shape[-1]))).copy()
        for label in task.lesson.present:
            if not matrix[label].any():
                matrix[label] = normalize(task.embeddings[task.lesson.labels == label].mean(axis=(0, 1)))
        state[CLASS_MATRIX] = matrix
    sides = [side for side in sides if side == "vision" or parent.backbone.has_text]
    if any(f"scale.{side}" not in state for side in sides):
        neutral = {
            side: state["neutral.text"] if side == "text" else neutral_vision_tokens(parent.backbone) for side in sides
        }
        state = {name: array for name, array in state.items() if not name.startswith("text.")}
        state |= _new_prompts(neutral, task.settings)
    return {name: array.astype(np.float32) for name, array in state.items()}


def _new_prompts(neutral: Arrays, settings: Settings) -> Arrays:
    """Neutral tokens make the first step start from the pretrained model; random ones first throw it off."""
    random = np.random.default_rng(settings.seed)
    depth = min(settings.depth, *map(len, neutral.values()))
    lengths = {"vision": settings.prompt_length or PROMPT_LENGTH, "text": PROMPT_LENGTH}
    if len(neutral) > 1 and settings.direction == "text-to-vision" and lengths["vision"] != PROMPT_LENGTH:
        raise EdgeFsdilError(
            f"With direction=text-to-vision, the prompts are made from the text's {PROMPT_LENGTH} tokens.",
            "Leave prompt_length out, or choose another direction.",
        )
    state, tokens = {}, {}
    for side, layers in neutral.items():
        scale = layers[:depth].std(axis=(1, 2)) / _SPREAD
        scale[(scale == 0) | (settings.start == "random")] = 1
        noise = random.normal(0, _SPREAD, (depth, lengths[side], layers.shape[-1]))
        state[f"scale.{side}"] = scale
        if settings.start == "random":
            tokens[side] = noise
        else:
            plain = layers[:depth, _cycle(lengths[side], PROMPT_LENGTH)] / scale[:, None, None]
            tokens[side] = plain + 0.3 * noise if side == "vision" else plain
    if len(neutral) == 1 or settings.direction == "none":
        return state | {f"{side}.{layer}": tokens[side][layer] for side in tokens for layer in range(depth)}
    source, target = settings.direction.split("-to-")
    bound = tokens[source].shape[-1] ** -0.5
    for layer, (own, wanted) in enumerate(zip(tokens[source], tokens[target], strict=True)):
        given = own[_cycle(PROMPT_LENGTH, len(own))]
        weight = random.uniform(-bound, bound, (wanted.shape[-1], given.shape[-1]))
        bias = random.uniform(-bound, bound, wanted.shape[-1])
        if settings.start == "neutral":  # the least change to the projector that gives the wanted tokens
            correction = np.linalg.pinv(np.c_[given, np.ones(len(given))]) @ (wanted - given @ weight.T - bias)
            weight, bias = weight + correction[:-1].T, bias + correction[-1]
        state |= {f"{source}.{layer}": own, f"projector.{layer}.weight": weight, f"projector.{layer}.bias": bias}
    return state


def _cycle(count: int, length: int) -> list[int]:
    return [index % length for index in range(count)]


class TextSide:
    def __init__(self, towers: Towers[GradientPass], texts: Sequence[Tokens]) -> None:
        shape = towers.recipe.backbone.architecture.text
        assert shape is not None
        self._learner = towers.opened["text"]
        parts = text_chunks(texts, towers.recipe.config.text_chunk_tokens)
        self._chunks = [(part, tensors(pack_texts(shape, texts[part]), self._learner.device)) for part in parts]

    def embed(self, tokens: Tensor) -> Tensor:
        """The class matrix for tokens [depth, slots, width]."""
        self._tokens = tokens.detach()[None]
        return torch.cat([self._learner.embed(packed, self._tokens) for _, packed in self._chunks])

    def backward(self, cotangents: Tensor) -> Tensor:
        """[losses, classes, embedding] → [losses, depth, slots, width], for the latest `embed`."""
        gradients = []
        for position, (part, packed) in enumerate(reversed(self._chunks)):
            if position > 0:  # the engine holds only the last chunk's activations
                self._learner.embed(packed, self._tokens)
            gradients.append(self._learner.token_gradients(cotangents[:, part]))
        return torch.cat(gradients, dim=1).sum(dim=1)


def stacked(state: Arrays, device: torch.device) -> Parameters:
    """θ from its stored form."""
    parameters = {}
    for kind, pattern in _STORED_NAMES.items():
        names = dict.fromkeys(pattern.format(layer=layer) for layer in range(len(state)))
        if rows := [state[name] for name in names if name in state]:
            parameters[kind] = torch.tensor(np.stack(rows), device=device)
    return parameters


def stored(parameters: Parameters) -> Arrays:
    return {
        _STORED_NAMES[kind].format(layer=layer): row
        for kind, tensor in parameters.items()
        for layer, row in enumerate(tensor.detach().cpu().numpy())
    }


class PromptModel:
    """θ, and the gradients of several losses with respect to it."""

    def __init__(
        self, version: Version, state: Arrays, towers: Towers[GradientPass], reads_images: bool = True
    ) -> None:
        """Without `reads_images`, its images are embeddings already."""
        self.device = (towers.opened.get("text") or towers.opened["image"]).device
        self.parameters = {kind: tensor.requires_grad_() for kind, tensor in stacked(state, self.device).items()}
        self._fixed = {name: array for name, array in state.items() if name.startswith(("scale.", "neutral."))}
        factors = {side: state[f"scale.{side}"] for side in SIDES if f"scale.{side}" in state}
        self._factors = tensors(factors, self.device)
        self._version, self._scale = version, version.backbone.architecture.logit_scale
        self._images = ImageSide(towers) if reads_images else None
        self._texts = (
            TextSide(towers, [entry.tokens for entry in version.classes]) if version.backbone.has_text else None
        )
        self._known = np.ones(len(version.classes), bool) if self._texts else state[CLASS_MATRIX].any(axis=1)
        self._unknown = torch.tensor(~self._known, device=self.device)

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """From images to logits, as a teacher: the class matrix is computed once."""
        tokens, classes = self._tokens("vision").detach(), self._class_matrix(self._class_source())
        return lambda images: self._logits(self._images.embed(images, tokens) if self._images else images, classes)

    def gradients(self, images: Tensor, losses: Losses) -> list[Parameters]:
        """One set of gradients for each loss, summed over every chunk."""
        tokens, source = self._tokens("vision"), self._class_source()
        classes = self._class_matrix(source).requires_grad_()
        if self._images is None:
            values = losses(self._logits(images, classes), slice(None))
            d_classes = torch.stack([torch.autograd.grad(loss, classes, retain_graph=True)[0] for loss in values])
            return [self._by_parameter([source], [each]) for each in self._source_gradients(d_classes)]
        class_cotangents = []

        def cotangents(embeddings: Tensor, part: slice) -> Tensor:
            values = losses(self._logits(embeddings, classes), part)
            pairs = [torch.autograd.grad(loss, (embeddings, classes), retain_graph=True) for loss in values]
            class_cotangents.append(torch.stack([pair[1] for pair in pairs]))
            return torch.stack([pair[0] for pair in pairs])

        # With two classes, a loss sees only the difference between their logits.
        axis = F.normalize(classes[1] - classes[0], dim=0).detach() if len(classes) == 2 else None
        d_tokens = self._images.backward(images, tokens.expand(len(images), -1, -1, -1), cotangents, axis).sum(dim=1)
        d_source = self._source_gradients(torch.stack(class_cotangents).sum(dim=0))
        return [self._by_parameter((tokens, source), pair) for pair in zip(d_tokens, d_source, strict=True)]

    def deploy(self) -> Version:
        """Inference needs only the vision tokens and the class matrix."""
        matrix = self._class_matrix(self._class_source()).cpu().numpy()[self._known]
        head = Linear.of(self._scale * matrix, self._version.class_ids[self._known])
        prompts = Prompts(self._tokens("vision").detach().cpu().numpy())
        return replace(self._version, state=self._fixed | stored(self.parameters), prompts=prompts, own_head=head)

    def _source_gradients(self, d_classes: Tensor) -> Tensor:
        return self._texts.backward(d_classes) if self._texts else d_classes

    def _by_parameter(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Parameters:
        return dict(zip(self.parameters, pulled_back(outputs, cotangents, [*self.parameters.values()]), strict=True))

    def _tokens(self, side: str) -> Tensor:
        """[depth, slots, width]"""
        theta = self.parameters
        if side not in self._factors:
            return torch.zeros(0, PROMPT_LENGTH, self._version.backbone.architecture.image.width, device=self.device)
        if side in theta:
            tokens = theta[side]
        else:
            own = theta["text" if side == "vision" else "vision"]
            given = own.repeat(1, -(-PROMPT_LENGTH // own.shape[1]), 1)[:, :PROMPT_LENGTH]
            tokens = (theta["projector.weight"] @ given.mT).mT + theta["projector.bias"][:, None]
        return tokens * self._factors[side][:, None, None]

    def _class_source(self) -> Tensor:
        """What the class matrix is made from: the text tower's tokens, or the matrix itself."""
        if self._texts is None:
            return F.normalize(self.parameters[CLASS_MATRIX][0], dim=-1)
        if "text" not in self._factors:
            return self.parameters["context"]
        tokens = self._tokens("text")
        return torch.cat([tokens[:1] + self.parameters["context"], tokens[1:]])

    def _class_matrix(self, source: Tensor) -> Tensor:
        return self._texts.embed(source) if self._texts else source.detach()

    def _logits(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        return (self._scale * embeddings @ classes.T).masked_fill(self._unknown, MASKED)
