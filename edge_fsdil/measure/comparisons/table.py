"""Every method that `evaluate` takes, by name."""

import runpy
from pathlib import Path

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.measure.comparisons.coda_prompt import CodaPrompt
from edge_fsdil.measure.comparisons.comparison import Comparison
from edge_fsdil.measure.comparisons.cp_prompt import CpPrompt
from edge_fsdil.measure.comparisons.dualprompt import DualPrompt
from edge_fsdil.measure.comparisons.dytox import DyTox
from edge_fsdil.measure.comparisons.inflora import InfLora
from edge_fsdil.measure.comparisons.l2p import L2p
from edge_fsdil.measure.comparisons.peers import Frigate, VisionState
from edge_fsdil.measure.comparisons.s_prompt import SPrompt
from edge_fsdil.prompts.methods import METHODS

COMPARISONS: dict[str, type[Comparison]] = {
    "l2p": L2p,
    "dualprompt": DualPrompt,
    "s-prompt": SPrompt,
    "coda-prompt": CodaPrompt,
    "cp-prompt": CpPrompt,
    "inflora": InfLora,
    "dytox": DyTox,
    "frigate": Frigate,
    "visionstate": VisionState,
}
# The others make versions, through the product's own learner.
METHOD_NAMES = (*METHODS, "zero-shot", "base-only", "finetune", "lwf", "ewc", *COMPARISONS)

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
