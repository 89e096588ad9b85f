"""Every engine that this device could use, built afresh and compared with PyTorch."""

from collections.abc import Iterator

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.cache import verdict_for
from edge_fsdil.engines.device_config import load_device_config
from edge_fsdil.engines.interface import Purpose, Recipe
from edge_fsdil.engines.selection import candidates, require_library
from edge_fsdil.measure.doctor import Finding, Level
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.readout import PROMPTED
from edge_fsdil.site.config import Config


def self_test(backbone: Backbone, config: Config) -> Iterator[Finding]:
    device = load_device_config(config.device_config)
    yield Finding("self-test", "ok", f"{backbone}, weights {backbone.sha256[:12]}")
    builds: list[tuple[str, Purpose, tuple[str, ...]]] = [
        ("inference", "inference", ()),
        ("inference with prompts", "inference", (PROMPTED,)),
        ("learning", "learning", ()),
    ]
    if backbone.has_text:
        builds.append(("learning in the text tower", "learning", ("text",)))
    for title, purpose, wanted in builds:
        for choice in candidates(purpose, device, config.engine, config.precision):
            name = f"{title}, {choice}"
            try:
                require_library(choice)
            except EdgeFsdilError as error:
                yield Finding(name, "warning", f"Not tested: {error.cause}", error.next_step)
                continue
            try:
                verdict = verdict_for(Recipe(backbone, choice, purpose, device, wanted), rebuild=True)
            except EdgeFsdilError as error:
                yield Finding(name, "problem", error.cause, error.next_step)
                continue
            if verdict.failure and verdict.broke_at is not None:
                yield Finding(name, "problem", verdict.failure, verdict.next_step)
            elif verdict.failure:
                level: Level = "problem" if choice.precision == "fp32" else "warning"
                yield Finding(name, level, f"Rejected: {verdict.failure}", "It will not be used. Please report this.")
            else:
                cosines = ", ".join(f"{what} {cosine:.6f}" for what, cosine in verdict.cosines.items())
                yield Finding(name, "ok", f"Worst cosine: {cosines}")
