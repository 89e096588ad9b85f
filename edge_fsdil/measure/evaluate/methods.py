"""Every method that `evaluate` takes, by name. Those that only vary how the papers' own models train are here."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.measure.evaluate import peers, published
from edge_fsdil.measure.evaluate.comparison import Comparison
from edge_fsdil.prompts.methods import Task, Trainer
from edge_fsdil.prompts.pgo_ben import Parameters, PgoBen, PgoNames, PromptModel, divergence, stacked, stored
from edge_fsdil.prompts.vprompt import VPrompt
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version

_TEMPERATURE = 2.0
_FISHER = ".fisher"  # a suffix, so that the class matrix's gains a row with each class, as the matrix does
_FISHER_IMAGES = 32
_STIFFEST = 250.0  # past about 1 / learning rate, a spring makes SGD diverge


class Finetune(PgoBen):
    """Cross-entropy over every class."""

    fixed = {"projection": False, "average": "none", "mask_absent": False}


class FinetuneTasks(VPrompt):
    """The same for new classes: one prompt and a linear head."""

    fixed = {"pool": 1, "mask_absent": False}


class Lwf(Finetune):
    """Learning without forgetting (Li and Hoiem): cross-entropy plus distillation from the previous model."""

    defaults = Finetune.defaults | {"penalty": 1.0}

    def consults_teacher(self) -> bool:
        return True

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        (loss,) = super().losses(logits, labels, None)
        if teacher is not None:
            weight = self.used["penalty"] * _TEMPERATURE**2
            loss = loss + weight * divergence(teacher / _TEMPERATURE, logits / _TEMPERATURE)
        return [loss]


class Ewc(Finetune):
    """Elastic weight consolidation (Kirkpatrick et al.), online: a spring on each parameter, as stiff as its Fisher."""

    defaults = Finetune.defaults | {"penalty": 100.0}

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._fisher = stacked(_fisher_in(self.start), self.model.device)
        self._anchors = stacked(self.start, self.model.device)

    def direction(self, gradients: list[Parameters]) -> Parameters:
        (direction,) = gradients
        for kind, fisher in self._fisher.items():
            stiffness = (self.used["penalty"] * fisher).clamp(max=_STIFFEST)
            direction[kind] = direction[kind] + stiffness * (self.model.parameters[kind].detach() - self._anchors[kind])
        return direction


def _fisher_in(state: Arrays) -> Arrays:
    return {name.removesuffix(_FISHER): array for name, array in state.items() if name.endswith(_FISHER)}


def with_fisher(task: Task, trained: Version) -> Version:
    """Add this lesson's Fisher information, from labels drawn from the model itself, to the earlier lessons'."""
    model = PromptModel(task.parent, trained.state, task.bench.towers())
    random, generator = np.random.default_rng(task.settings.seed), torch.Generator().manual_seed(task.settings.seed)
    indices = random.permutation(len(task.lesson))[:_FISHER_IMAGES]

    def losses(logits: Tensor, part: slice) -> list[Tensor]:
        drawn = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=generator)[:, 0]
        return [F.cross_entropy(logits, drawn.to(model.device))]

    fisher = {name: 0 * array for name, array in stored(model.parameters).items()} | _fisher_in(task.parent.state)
    for index in indices:
        (gradients,) = model.gradients(torch.tensor(task.lesson.batch([index]), device=model.device), losses)
        fisher = {name: fisher[name] + gradient**2 / len(indices) for name, gradient in stored(gradients).items()}
    return replace(trained, state=trained.state | {name + _FISHER: value for name, value in fisher.items()})


TRAINERS: dict[str, type[Trainer] | None] = {  # these make versions, through the product's own learner
    DEFAULT_METHOD: PgoNames,
    "pgo-ben": PgoBen,
    SUMS_ONLY: None,
    "vprompt": VPrompt,
    "zero-shot": None,
    "base-only": PgoBen,
    "finetune": Finetune,
    "lwf": Lwf,
    "ewc": Ewc,
}
COMPARISONS: dict[str, type[Comparison]] = {
    "l2p": published.L2p,
    "dualprompt": published.DualPrompt,
    "s-prompt": published.SPrompt,
    "coda-prompt": published.CodaPrompt,
    "cp-prompt": published.CpPrompt,
    "inflora": published.InfLora,
    "dytox": published.DyTox,
    "frigate": peers.Frigate,
    "visionstate": peers.VisionState,
}
METHOD_NAMES = (*TRAINERS, *COMPARISONS)

Given = str | type[Comparison]  # a name, a class, or FILE.py:CLASS


def find_method(given: Given) -> tuple[str, type[Comparison] | None]:
    """Its name, and its class unless it makes versions."""
    if given in METHOD_NAMES:
        return str(given), COMPARISONS.get(str(given))
    found: object = given
    if isinstance(given, str):
        file, _, name = given.rpartition(":")
        if not file.endswith(".py"):
            raise EdgeFsdilError(
                f"Unknown method {given!r}.", f"Choose from {', '.join(METHOD_NAMES)}, or give FILE.py:CLASS."
            )
        if not Path(file).is_file():
            raise EdgeFsdilError(f"There is no file {file}.", "Check the path in --methods.")
        found = runpy.run_path(file).get(name)
    if not (isinstance(found, type) and issubclass(found, Comparison)):
        raise EdgeFsdilError(
            f"{given} is not a subclass of edge_fsdil.Comparison.", "docs/evaluate.md shows how to add a method."
        )
    return found.__name__, found
