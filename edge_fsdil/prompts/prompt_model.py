"""PGO-BEn's parameters θ, and the gradients of several losses with respect to them.

vision.L, text.L        a layer's tokens [slots, width], on the side that has its own
projector.L.weight/bias makes the other side's four tokens from the first four of them, repeated if there are fewer
context                 added to the text's first tokens; starts as "a photo of a"
scale.vision, scale.text  fixed factors from θ's size to each layer's own
class.weight            the class matrix of a tower without text; a class not yet seen has a zero row

That is how they are stored. While learning, each kind is one tensor on the device with a row for each layer, so that a
step takes a few large operations.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays, chunks, normalize
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.gradients import GradientPass, pulled_back
from edge_fsdil.engines.selection import Towers
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.calibration import neutral_vision_tokens
from edge_fsdil.model.inputs import PROMPT_LENGTH, Prompts, Tokens, pack_texts, text_chunks
from edge_fsdil.prompts.task import PER_CLASS, Task, Trained
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.settings import Settings

CLASS_MATRIX = PER_CLASS + "weight"
SIDES = ("vision", "text")
MASKED = -1e4  # a logit that takes no part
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


class ImageSide:
    def __init__(self, towers: Towers[GradientPass]) -> None:
        self._learner, self._chunk = towers.image, towers.recipe.config.image_chunk

    def embed(self, images: Tensor, tokens: Tensor) -> Tensor:
        """With the same tokens [depth, slots, width] for all."""
        parts = images.split(self._chunk)
        return torch.cat([self._learner.embed({"image": part}, tokens.expand(len(part), -1, -1, -1)) for part in parts])

    def backward(
        self, images: Tensor, tokens: Tensor, cotangents: Callable[[Tensor, slice], Tensor], axis: Tensor | None = None
    ) -> Tensor:
        """Gradients [losses, images, depth, slots, width] for tokens [images, depth, slots, width].

        `cotangents` turns a chunk's embeddings into each loss's gradient for them.
        Where all of those lie along one unit `axis`, a single pass back serves every loss.
        """
        gradients = []
        for part in chunks(len(images), self._chunk):
            embeddings = self._learner.embed({"image": images[part]}, tokens[part]).requires_grad_()
            wanted = cotangents(embeddings, part)
            if axis is None:
                gradients.append(self._learner.token_gradients(wanted))
            else:
                along = self._learner.token_gradients(axis.expand_as(wanted[:1]))
                gradients.append((wanted @ axis)[..., None, None, None] * along)
        return torch.cat(gradients, dim=1)


class TextSide:
    def __init__(self, towers: Towers[GradientPass], texts: Sequence[Tokens]) -> None:
        shape = towers.recipe.backbone.architecture.text
        assert towers.text is not None and shape is not None
        self._learner = towers.text
        parts = text_chunks(texts, towers.recipe.config.text_chunk_tokens)
        self._chunks = [(part, self._learner.tensors(pack_texts(shape, texts[part]))) for part in parts]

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
    def __init__(
        self, version: Version, state: Arrays, towers: Towers[GradientPass], reads_images: bool = True
    ) -> None:
        """Without `reads_images`, its images are embeddings already."""
        learner = towers.text or towers.image
        self.device = learner.device
        self.parameters = {kind: tensor.requires_grad_() for kind, tensor in stacked(state, self.device).items()}
        self._fixed = {name: array for name, array in state.items() if name.startswith(("scale.", "neutral."))}
        self._factors = learner.tensors({side: state[f"scale.{side}"] for side in SIDES if f"scale.{side}" in state})
        self._version, self._scale = version, version.backbone.architecture.logit_scale
        self._images = ImageSide(towers) if reads_images else None
        self._texts = TextSide(towers, [entry.tokens for entry in version.classes]) if towers.text else None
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

    def deploy(self) -> Trained:
        """Inference needs only the vision tokens and the class matrix."""
        matrix = self._class_matrix(self._class_source()).cpu().numpy()[self._known]
        head = Linear.of(self._scale * matrix, self._version.class_ids[self._known])
        prompts = Prompts(self._tokens("vision").detach().cpu().numpy())
        return Trained(self._fixed | stored(self.parameters), prompts, head)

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
