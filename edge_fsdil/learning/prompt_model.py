"""PGO-BEn's parameters θ, and the gradients of several losses with respect to them.

vision.L, text.L        a layer's tokens [slots, width], on the side that has its own
projector.L.weight/bias makes the other side's tokens from them
context                 added to the text's first tokens; starts as "a photo of a"
scale.vision, scale.text  fixed factors from θ's size to each layer's own
class.weight            the class matrix of a tower without text; a class not yet seen has a zero row
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.head import Head
from edge_fsdil.core.prompts import PROMPT_LENGTH, Prompts
from edge_fsdil.core.version import Version
from edge_fsdil.engines.selection import Towers
from edge_fsdil.learning.method import Trained
from edge_fsdil.learning.prompted_towers import ImageSide, TextSide
from edge_fsdil.learning.starting_state import CLASS_MATRIX

MASKED = -1e4  # a logit that takes no part
_PARTS = ("vision.", "text.", "projector.", "context", CLASS_MATRIX)

Parameters = dict[str, Tensor]
Losses = Callable[[Tensor, slice], Sequence[Tensor]]  # from a chunk's logits, and its place in the batch


class PromptModel:
    def __init__(self, version: Version, state: Arrays, towers: Towers) -> None:
        self.parameters = {
            name: torch.tensor(array, requires_grad=True) for name, array in state.items() if name.startswith(_PARTS)
        }
        self._fixed = {name: array for name, array in state.items() if name.startswith(("scale.", "neutral."))}
        self._version, self._scale = version, version.backbone.architecture.logit_scale
        self._depth = sum(f"vision.{layer}" in state or f"text.{layer}" in state for layer in range(len(state)))
        self._images = ImageSide(towers)
        self._texts = TextSide(towers, [entry.tokens for entry in version.classes]) if towers.text else None
        self.known = torch.ones(len(version.classes), dtype=torch.bool)
        if self._texts is None:
            self.known = torch.from_numpy(state[CLASS_MATRIX].any(axis=1))

    def frozen(self) -> Callable[[Array], Tensor]:
        """From images to logits, as a teacher: the class matrix is computed once."""
        tokens, classes = self._tokens("vision").detach().numpy(), self._class_matrix(self._class_source())
        return lambda images: self._logits(self._images.embed(images, tokens), classes)

    def gradients(self, images: Array, losses: Losses) -> list[Parameters]:
        """One set of gradients for each loss, summed over every chunk."""
        tokens, source = self._tokens("vision"), self._class_source()
        classes = self._class_matrix(source).requires_grad_()
        class_cotangents = []

        def cotangents(embeddings: Tensor, part: slice) -> Tensor:
            values = losses(self._logits(embeddings, classes), part)
            pairs = [torch.autograd.grad(loss, (embeddings, classes), retain_graph=True) for loss in values]
            class_cotangents.append(torch.stack([pair[1] for pair in pairs]))
            return torch.stack([pair[0] for pair in pairs])

        d_tokens = self._images.backward(images, tokens.expand(len(images), -1, -1, -1), cotangents).sum(dim=1)
        d_classes = torch.stack(class_cotangents).sum(dim=0)
        d_source = self._texts.backward(d_classes) if self._texts else d_classes
        parameters = list(self.parameters.values())
        gradients = (
            torch.autograd.grad((tokens, source), parameters, pair, retain_graph=True)
            for pair in zip(d_tokens, d_source, strict=True)
        )
        return [dict(zip(self.parameters, values, strict=True)) for values in gradients]

    def deploy(self) -> Trained:
        """Inference needs only the vision tokens and the class matrix."""
        matrix = self._class_matrix(self._class_source())[self.known].numpy()
        head = Head.of(self._scale * matrix, self._version.class_ids[self.known.numpy()])
        state = {name: tensor.detach().numpy() for name, tensor in self.parameters.items()}
        return Trained(self._fixed | state, Prompts(self._tokens("vision").detach().numpy()), head)

    def _tokens(self, side: str) -> Tensor:
        """[depth, slots, width]"""
        theta, other = self.parameters, "text" if side == "vision" else "vision"
        if self._depth == 0:
            return torch.zeros(0, PROMPT_LENGTH, self._version.backbone.architecture.image.width)
        layers = [
            theta[f"{side}.{layer}"]
            if f"{side}.0" in theta
            else F.linear(
                theta[f"{other}.{layer}"], theta[f"projector.{layer}.weight"], theta[f"projector.{layer}.bias"]
            )
            for layer in range(self._depth)
        ]
        return torch.stack(layers) * torch.tensor(self._fixed[f"scale.{side}"])[:, None, None]

    def _class_source(self) -> Tensor:
        """What the class matrix is made from: the text tower's tokens, or the matrix itself."""
        if self._texts is None:
            return F.normalize(self.parameters[CLASS_MATRIX], dim=-1)
        context = self.parameters["context"][None]
        if self._depth == 0:
            return context
        tokens = self._tokens("text")
        return torch.cat([tokens[:1] + context, tokens[1:]])

    def _class_matrix(self, source: Tensor) -> Tensor:
        return self._texts.embed(source) if self._texts else source.detach()

    def _logits(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        return (self._scale * embeddings @ classes.T).masked_fill(~self.known, MASKED)
