"""`evaluate`, from its arguments to its results, for Python and for the command."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import write_atomically
from edge_fsdil.core.paths import StrPath
from edge_fsdil.core.release import release
from edge_fsdil.measure.evaluate.evaluation import Evaluation, Run, source_digest
from edge_fsdil.measure.evaluate.methods import Given, find_method
from edge_fsdil.measure.evaluate.presets import preset_protocol
from edge_fsdil.measure.evaluate.protocol import METRICS, OUTCOMES, Protocol, class_protocol, domain_protocol
from edge_fsdil.measure.plots import plot_evaluation
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.version import DEFAULT_METHOD
from edge_fsdil.workbench.workbench import Progress, no_progress

MOST_COMBINATIONS = 100

log = logging.getLogger(__name__)


def evaluate(
    folder: StrPath,
    methods: Given | Sequence[Given] = (),
    *,
    domains: Sequence[str] | None = None,
    tasks: int | None = None,
    preset: str | None = None,
    shots: int | Sequence[int] = (),
    base_shots: int | None = None,
    seeds: int | Sequence[int] = 0,
    backbone: str | None = None,
    image_size: int | None = None,
    out: StrPath | None = None,
    home: StrPath | None = None,
    engine: str | None = None,
    precision: str | None = None,
    device_config: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Run a protocol, and return what results.json holds. A list among the `settings` is swept."""
    counts, seed_list = _listed(shots), _listed(seeds)
    given = [*counts, *([] if base_shots is None else [base_shots])]
    if not seed_list or not all(isinstance(count, int) and count > 0 for count in given):
        raise EdgeFsdilError("Shots are whole numbers from 1 up, and a seed is needed.", "Correct them.")
    paper = _protocol(Path(folder), domains, tasks, preset)
    wanted = _listed(methods) or list(paper.published) or [DEFAULT_METHOD]
    kinds, counts = dict(map(find_method, wanted)), counts or [paper.usual_shots]
    if len(kinds) < len(wanted):
        raise EdgeFsdilError("Two of the methods have the same name.", "Rename one of their classes.")
    variants = _swept(Settings().changed(paper.settings), settings or {})
    seeded = {suffix: [own.changed({"seed": seed}) for seed in seed_list] for suffix, own in variants.items()}
    protocol = replace(
        paper,
        backbone=backbone or paper.backbone,
        image_size=image_size or (paper.image_size if backbone in (None, paper.backbone) else None),
        base_shots=None if paper.adds_classes else base_shots,
    )
    site = SiteFolder(home, {"engine": engine, "precision": precision, "device_config": device_config})
    with nullcontext(out) if out else TemporaryDirectory() as place:
        evaluation = Evaluation(protocol, site.engine, Path(place, "runs"), progress)
        loaded = evaluation.first.backbone
        if "zero-shot" in kinds and not loaded.has_text:
            raise EdgeFsdilError(f"{loaded.name} has no text tower, so it has no zero-shot.", "Leave that method out.")
        as_published = paper.backbone, paper.image_size, None, paper.usual_shots, Settings().changed(paper.settings)
        results = _described(evaluation, Path(folder), variants)
        results |= {"preset": preset, "shots": [count or "all" for count in counts], "seeds": seed_list}
        rows = list(product(counts, kinds, variants))
        by_shots: dict[str, Any] = {}
        for done, (count, name, suffix) in enumerate(rows, 1):
            if suffix:
                log.info("%s%s:", name, suffix)
            runs = [evaluation.run(name, kinds[name], count, each) for each in seeded[suffix]]
            as_run = loaded.name, loaded.image_size, protocol.base_shots, count, variants[suffix]
            published = paper.published.get(name) if as_run == as_published else None
            by_shots.setdefault(str(count or "all"), {})[name + suffix] = _summary(runs) | {"published": published}
            results |= {
                "learning_engine": str(evaluation.bench.choice) if evaluation.bench.choice else None,
                "finished": done == len(rows),
                "methods": next(iter(by_shots.values())),
                "by_shots": by_shots,
            }
            write_atomically(Path(place, "results.json"), json.dumps(results, indent=1).encode())
    if out:
        plot_evaluation(results, Path(out))
    return results


def _listed(given: Any) -> list[Any]:
    return list(dict.fromkeys(given)) if isinstance(given, list | tuple | range) else [given]


def _protocol(folder: Path, domains: Sequence[str] | None, tasks: int | None, preset: str | None) -> Protocol:
    if bool(domains) + (tasks is not None) + bool(preset) > 1:
        raise EdgeFsdilError("Domains, tasks and a preset cannot be used together.", "Give one of them.")
    if preset:
        return preset_protocol(folder, preset)
    return domain_protocol(folder, _listed(domains or ())) if tasks is None else class_protocol(folder, tasks)


def _swept(start: Settings, given: Mapping[str, Any]) -> dict[str, Settings]:
    """Every combination of the given settings, by what its swept ones add to a method's name."""
    if "seed" in given:
        raise EdgeFsdilError("`evaluate` takes no setting `seed`.", "Give its seeds with --seeds.")
    lists = {key: _listed(values) for key, values in given.items()}
    if not 0 < (count := math.prod(map(len, lists.values()))) <= MOST_COMBINATIONS:
        raise EdgeFsdilError(
            f"The settings make {count:,} combinations, and 1 to {MOST_COMBINATIONS} are allowed.", "Change the lists."
        )
    swept = [key for key, values in lists.items() if len(values) > 1]
    choices = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    return {"".join(f" {key}={own[key]}" for key in swept): start.changed(own) for own in choices}


def _summary(runs: list[Run]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    figures = [run.outcomes | {key: metric(run.matrix) for key, metric in METRICS.items()} for run in runs]
    for key in (*OUTCOMES, *METRICS):
        values = [value for own in figures if (value := own[key]) is not None]
        summary[key] = round(fmean(values), 2) if values else None
        summary[f"{key}_std"] = round(stdev(values), 2) if len(values) > 1 else None
    return summary | {
        "matrix": [np.mean(rows, axis=0).round(2).tolist() for rows in zip(*(run.matrix for run in runs), strict=True)],
        "seconds": round(fmean(run.seconds for run in runs), 1),
        "runs": msgspec.to_builtins(runs),
    }


def _described(evaluation: Evaluation, folder: Path, variants: dict[str, Settings]) -> dict[str, Any]:
    """What it ran on. Each run has the settings that methods choose for themselves."""
    stages, backbone = evaluation.protocol.stages, evaluation.first.backbone
    values = {key: _listed([getattr(own, key) for own in variants.values()]) for key in Settings.__struct_fields__}
    return {
        "version": release(),
        "source": source_digest(),
        "data": {
            "folder": str(folder.resolve()),
            "fingerprint": evaluation.fingerprint,
            "train": [sum(map(len, stage.train.values())) for stage in stages],
            "test": [sum(map(len, stage.test.values())) for stage in stages],
        },
        "backbone": backbone.name,
        "image_size": backbone.image_size,
        "engine": evaluation.choice.engine,
        "precision": evaluation.choice.precision,
        "stages": [stage.name for stage in stages],
        "base_shots": evaluation.protocol.base_shots or "all",
        "settings": {key: own if own[1:] else own[0] for key, own in values.items() if own != [None] and key != "seed"},
    }
