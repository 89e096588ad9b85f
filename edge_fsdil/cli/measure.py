"""evaluate and bench."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from edge_fsdil.cli import options
from edge_fsdil.cli.output import emit, note, progress_bar, say, table
from edge_fsdil.core.paths import home_path
from edge_fsdil.site.config import read_config


def evaluate(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="DIR/<domain>/{train,test}/<class>/, or a preset's layout.")
    ],
    domains: Annotated[str | None, Option("--domains", help="Their order. Default: the largest, then by name.")] = None,
    preset: Annotated[
        str | None, Option("--preset", help="domainnet, core50, cddb-hard, split-cifar100, imagenet-r or 5-datasets.")
    ] = None,
    tasks: Annotated[
        int | None, Option("--tasks", min=1, help="Add the classes of DIR/{train,test}/<class>/ in this many steps.")
    ] = None,
    shots: Annotated[
        str | None, Option("--shots", help="Per class, such as 1,2,4,8. Default: 4 for domains, all for tasks.")
    ] = None,
    base_shots: Annotated[
        int | None,
        Option("--base-shots", min=1, help="Per class in the first domain; 4 is the owner's protocol. Default: all."),
    ] = None,
    methods: Annotated[
        str | None,
        Option(
            "--methods",
            help="pgo-lda, pgo-ben, lda, vprompt, zero-shot, base-only, finetune, lwf, ewc, l2p, dualprompt, "
            "s-prompt, coda-prompt, cp-prompt, inflora, dytox, frigate, visionstate, or your own as FILE.py:CLASS.",
        ),
    ] = None,
    seeds: Annotated[str, Option("--seeds", help="Such as 0,1,2.")] = "0",
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    epochs: options.Epochs = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting from docs/method.md; a list such as beta=0.3,1 is swept."),
    ] = None,
    out: Annotated[
        Path | None, Option("--out", help="For results.json and plots. The same command resumes from it.")
    ] = None,
    home: options.Home = None,
    as_json: options.Json = False,
    engine: options.Engine = None,
    precision: options.Precision = None,
    device_config: options.DeviceConfig = None,
) -> None:
    """Run the papers' domain- or class-incremental protocol. No home is changed."""
    options.at_most_one(domains=domains, preset=preset, tasks=tasks)
    counts, seed_list = options.numbers(shots, "--shots", 1) if shots else [], options.numbers(seeds, "--seeds", 0)
    settings = {"epochs": epochs} | {key: options.words(values) for key, values in options.pairs(assignments).items()}
    from edge_fsdil.measure import api

    with progress_bar() as progress:
        results = api.evaluate(
            folder,
            options.words(methods),
            domains=options.words(domains),
            tasks=tasks,
            preset=preset,
            shots=counts,
            base_shots=base_shots,
            seeds=seed_list,
            backbone=backbone,
            image_size=image_size,
            out=out,
            home=home,
            settings=settings,
            progress=progress,
            **options.engine_flags(engine, precision, device_config),
        )
    if out:
        note(f"Results and plots are in {out}.")
    emit(results) if as_json else _show_evaluation(results)


def _show_evaluation(results: dict[str, Any]) -> None:
    def cell(summary: dict[str, Any], key: str) -> str | None:
        if summary[key] is None:
            return None
        spread, published = summary[f"{key}_std"], (summary["published"] or {}).get(key)
        ours = f"{summary[key]:.2f}" + ("" if spread is None else f" ± {spread:.2f}")
        return ours + (f" (published: {published})" if published else "")

    say(
        f"{results['backbone']} at {results['image_size']} px, {results['engine']} {results['precision']}; "
        f"seeds {results['seeds']}"
    )
    keys = ("right", "unknown", "wrong", "aa", "fa", "final", "forgetting")
    entries = [
        (shots, name, summary) for shots, methods in results["by_shots"].items() for name, summary in methods.items()
    ]
    for shots, name, summary in entries:
        rows = (
            [stage, *(f"{value:.1f}" for value in row)]
            for stage, row in zip(results["stages"], summary["matrix"], strict=True)
        )
        table([f"{name}, {shots} shots, after", *results["stages"]], rows)
        say("")
    table(
        ["Method", "Shots", "Right", "Unknown", "Wrong", "AA*", "FA*", "Final", "Forgetting", "Seconds"],
        ([name, shots, *(cell(summary, key) for key in keys), summary["seconds"]] for shots, name, summary in entries),
    )
    tested_on = {name: summary["runs"][0]["tested_on"] for _, name, summary in entries}
    for place in dict.fromkeys(tested_on.values()):
        if not place.startswith(f"{results['engine']} {results['precision']} "):
            say(f"{', '.join(name for name, own in tested_on.items() if own == place)}: {place}.")
    if results["preset"] and not any(summary["published"] for _, _, summary in entries):
        note("No published figure is shown: none is for these methods with this backbone, size, shots and settings.")


def bench(
    backbone: Annotated[str | None, Option("--backbone", help="Default: the home's, else CLIP's.")] = None,
    image_size: options.ImageSize = None,
    folder: Annotated[
        Path | None, Option("--from", help="Teach four shots of each class in this folder. Default: drawn ones.")
    ] = None,
    video: Annotated[Path | None, Option("--video", help="Take frames from this file, not from those.")] = None,
    frames: Annotated[int, Option("--frames", min=2, help="Frames timed on each engine.")] = 100,
    learning: Annotated[bool, Option(help="Also time learning.")] = True,
    compare: Annotated[
        bool, Option("--compare", help="Time the default beside open_clip and OpenVINO, in place of every engine.")
    ] = False,
    plot: Annotated[Path | None, Option("--plot", help="Draw the results into this PNG, SVG or PDF file.")] = None,
    home: options.Home = None,
    as_json: options.Json = False,
    engine: options.Engine = None,
    precision: options.Precision = None,
    device_config: options.DeviceConfig = None,
) -> None:
    """Measure latency, start-up, learning time, memory and power on each engine. No home is changed."""
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise typer.BadParameter("--plot takes a .png, .svg or .pdf file in a folder that exists.")
    from edge_fsdil.measure.benchmark import Sample, home_backbone, run_benchmark, run_comparison

    config = read_config(home_path(home), **options.engine_flags(engine, precision, device_config))
    if compare:
        if backbone or image_size or plot:
            raise typer.BadParameter("--compare has its own backbone and sizes, and draws no plot.")
        results = run_comparison(config, Sample.of(folder, video), frames, learning)
        emit(results) if as_json else _show_comparison(results)
        return
    results = run_benchmark(
        home_backbone(home, backbone, image_size), config, Sample.of(folder, video), frames, learning
    )
    if plot:
        from edge_fsdil.measure.plots import plot_benchmark

        plot_benchmark(results, plot)
    emit(results) if as_json else _show_benchmark(results)


def _show_comparison(results: dict[str, Any]) -> None:
    times, bare = results["times"], results["bare_tower"]
    peers = {"open_clip": ("open_clip's ViT-B/16 at 224 px in FP32", results["ratios"])}
    if bare:
        peers[bare] = "its bare tower at the default size", results["ratios_to_bare_tower"]
    for peer, (described, ratios) in peers.items():
        say(f"Beside {described}, on {results['hardware']}")
        ours = (
            [name, *(f"{times[name][key]} ({ratio}×)" for key, ratio in row.items())] for name, row in ratios.items()
        )
        table(["", *times[peer]], [[peer, *times[peer].values()], *ours])
    for name, engines in results["engines"].items():
        say(f"At {name}: {results['layers'][name]} layers, {'; learning with '.join(engines)}.")
    say("at_once_ms is for each of 40 pictures. A step at equal work is pgo-ben's; the default's has no image tower.")


def _show_benchmark(results: dict[str, Any]) -> None:
    say(f"{results['backbone']} at {results['image_size']} px, {results['layers']} layers, on {results['hardware']}")
    keys = [
        "engine",
        "precision",
        "device",
        "p50_ms",
        "p90_ms",
        "p99_ms",
        "at_once_ms",
        "fps",
        "startup_s",
        "swap_ms",
        "peak_memory_mb",
        "watts",
        "joules_per_frame",
    ]
    table(
        [*keys, "engine / host ms"],
        (
            [*(row[key] for key in keys), " / ".join(str(stage["p50_ms"]) for stage in row["stages"].values())]
            for row in results["engines"]
        ),
    )
    if results["learning"]:
        say("")
        table(list(results["learning"][0]), (list(row.values()) for row in results["learning"]))
    power = results["power"]
    say(f"Power: {' + '.join(power['rails'])}." if power["available"] else f"Power: unavailable; {power['reason']}.")
    say(f"Power mode: {results['power_mode'] or 'unavailable'}.")
    say(f"Hottest zone, in °C: {results['temperature_c'] or 'unavailable'}.")
    for skipped in results["skipped"]:
        note(f"Not measured: {skipped}")
