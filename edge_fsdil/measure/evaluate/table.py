"""Every method that `evaluate` takes, by name."""

import runpy
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.measure.evaluate import finetuning, peers, published
from edge_fsdil.measure.evaluate.comparison import Comparison
from edge_fsdil.prompts.pgo_ben import PgoBen, PgoNames
from edge_fsdil.prompts.task import Trainer
from edge_fsdil.prompts.vprompt import VPrompt
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY

TRAINERS: dict[str, type[Trainer] | None] = {  # these make versions, through the product's own learner
    DEFAULT_METHOD: PgoNames,
    "pgo-ben": PgoBen,
    SUMS_ONLY: None,
    "vprompt": VPrompt,
    "zero-shot": None,
    "base-only": PgoBen,
    "finetune": finetuning.Finetune,
    "lwf": finetuning.Lwf,
    "ewc": finetuning.Ewc,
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
