"""The commands that measure a method or this device, and change no home: evaluate, bench and doctor."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from edge_fsdil.cli import options
from edge_fsdil.cli.options import Backbone, Engines, Epochs, ImageSize, Output, Where, words
from edge_fsdil.cli.terminal import emit, note, progress_bar, say, table
from edge_fsdil.site.folder import SiteFolder

_FIGURES = ("right", "unknown", "wrong", "aa", "fa", "final", "forgetting")
_PRESETS = "domainnet, core50, cddb-hard, split-cifar100, imagenet-r or 5-datasets."
_METHODS = (
    "pgo-lda, pgo-ben, lda, vprompt, zero-shot, base-only, finetune, lwf, ewc, l2p, dualprompt, "
    "s-prompt, coda-prompt, cp-prompt, inflora, dytox, frigate, visionstate, or your own as FILE.py:CLASS."
)


def evaluate(
    output: Output,
    engines: Engines,
    folder: Annotated[Path, Argument(metavar="DIR", help="DIR/<domain>/{train,test}/<class>/, or a preset's layout.")],
    domains: Annotated[str | None, Option(help="Their order. Default: the largest, then by name.")] = None,
    preset: Annotated[str | None, Option(help=_PRESETS)] = None,
    tasks: Annotated[
        int | None, Option(min=1, help="Add the classes of DIR/{train,test}/<class>/ in this many steps.")
    ] = None,
    shots: Annotated[
        str | None, Option(help="Per class, such as 1,2,4,8. Default: 4 for domains, all for tasks.")
    ] = None,
    base_shots: Annotated[
        int | None, Option(min=1, help="Per class in the first domain; 4 is the owner's protocol. Default: all.")
    ] = None,
    methods: Annotated[str | None, Option(help=_METHODS)] = None,
    seeds: Annotated[str, Option(help="Such as 0,1,2.")] = "0",
    backbone: Backbone = None,
    image_size: ImageSize = None,
    epochs: Epochs = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting from docs/settings.md. A list, as 0.3,1, is swept."),
    ] = None,
    out: Annotated[Path | None, Option(help="For results.json and plots. The same command resumes from it.")] = None,
    home: options.Home = None,
) -> None:
    """Run the papers' domain- or class-incremental protocol. No home is changed."""
    options.at_most_one(domains=domains, preset=preset, tasks=tasks)
    counts = _numbers(shots, "--shots", least=1) if shots else []
    seed_list = _numbers(seeds, "--seeds", least=0)
    settings = {"epochs": epochs} | {key: words(values) for key, values in options.pairs(assignments).items()}
    from edge_fsdil.measure.evaluate import api

    with progress_bar() as progress:
        results = api.evaluate(
            folder,
            words(methods),
            domains=words(domains),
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
            **engines.settings,
        )
    if out:
        note(f"Results and plots are in {out}.")
    emit(results) if output.as_json else _show_evaluation(results)


def _numbers(text: str, flag: str, least: int) -> list[int]:
    if not words(text) or not all(word.isdecimal() and int(word) >= least for word in words(text)):
        raise BadParameter(f"{flag} takes whole numbers from {least} up, separated by commas.")
    return list(map(int, words(text)))


def _show_evaluation(results: dict[str, Any]) -> None:
    engine, stages = f"{results['engine']} {results['precision']}", results["stages"]
    say(f"{results['backbone']} at {results['image_size']} px, {engine}; seeds {results['seeds']}")
    totals, tested_on, has_published = [], {}, False
    for shots, methods in results["by_shots"].items():
        for name, summary in methods.items():
            matrix = zip(stages, summary["matrix"], strict=True)
            rows = ([stage, *map("{:.1f}".format, accuracies)] for stage, accuracies in matrix)
            table([f"{name}, {shots} shots, after", *stages], rows)
            say()
            totals.append([name, shots, *(_figure(summary, key) for key in _FIGURES), summary["seconds"]])
            tested_on[name] = summary["runs"][0]["tested_on"]
            has_published |= bool(summary["published"])
    table(["Method", "Shots", "Right", "Unknown", "Wrong", "AA*", "FA*", "Final", "Forgetting", "Seconds"], totals)
    for place in dict.fromkeys(tested_on.values()):
        if not place.startswith(f"{engine} "):
            say(f"{', '.join(name for name, own in tested_on.items() if own == place)}: {place}.")
    if results["preset"] and not has_published:
        note("No published figure is shown: none is for these methods with this backbone, size, shots and settings.")


def _figure(summary: dict[str, Any], key: str) -> str | None:
    if summary[key] is None:
        return None
    spread, published = summary[f"{key}_std"], (summary["published"] or {}).get(key)
    ours = f"{summary[key]:.2f}" + ("" if spread is None else f" ± {spread:.2f}")
    return ours + (f" (published: {published})" if published else "")


def bench(
    output: Output,
    engines: Engines,
    backbone: Annotated[str | None, Option(help="Default: the home's, else CLIP's.")] = None,
    image_size: ImageSize = None,
    folder: Annotated[
        Path | None, Option("--from", help="Teach four shots of each class in this folder. Default: drawn ones.")
    ] = None,
    video: Annotated[Path | None, Option(help="Take frames from this file, not from those.")] = None,
    frames: Annotated[int, Option(min=2, help="Frames timed on each engine.")] = 100,
    learning: Annotated[bool, Option(help="Also time learning.")] = True,
    compare: Annotated[
        bool, Option("--compare", help="Time the default beside open_clip and OpenVINO, in place of every engine.")
    ] = False,
    plot: Annotated[Path | None, Option(help="Draw the results into this PNG, SVG or PDF file.")] = None,
    home: options.Home = None,
) -> None:
    """Measure latency, start-up, learning time, memory and power on each engine. No home is changed."""
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise BadParameter("--plot takes a .png, .svg or .pdf file in a folder that exists.")
    if compare and (backbone or image_size or plot):
        raise BadParameter("--compare has its own backbone and sizes, and draws no plot.")
    from edge_fsdil.measure.bench.benchmark import Sample, home_backbone, run_benchmark, run_comparison

    settings, sample = SiteFolder(home, engines.settings).engine, Sample.of(folder, video)
    if compare:
        results = run_comparison(settings, sample, frames, learning)
        emit(results) if output.as_json else _show_comparison(results)
        return
    results = run_benchmark(home_backbone(home, backbone, image_size), settings, sample, frames, learning)
    if plot:
        from edge_fsdil.measure.plots import plot_benchmark

        plot_benchmark(results, plot)
    emit(results) if output.as_json else _show_benchmark(results)


def _show_comparison(results: dict[str, Any]) -> None:
    times = results["times"]

    def show(peer: str, described: str, ratios: dict[str, dict[str, float]]) -> None:
        say(f"Beside {described}, on {results['hardware']}")
        rows = [[peer, *times[peer].values()]]
        for name, own in ratios.items():
            rows.append([name, *(f"{times[name][key]} ({ratio}×)" for key, ratio in own.items())])
        table(["", *times[peer]], rows)

    show("open_clip", "open_clip's ViT-B/16 at 224 px in FP32", results["ratios"])
    if results["bare_tower"]:
        show(results["bare_tower"], "its bare tower at the default size", results["ratios_to_bare_tower"])
    for name, engines in results["engines"].items():
        say(f"At {name}: {results['layers'][name]} layers, {'; learning with '.join(engines)}.")
    say("at_once_ms is for each of 40 pictures. A step at equal work is pgo-ben's; the default's has no image tower.")


def _show_benchmark(results: dict[str, Any]) -> None:
    say(f"{results['backbone']} at {results['image_size']} px, {results['layers']} layers, on {results['hardware']}")
    keys = ["engine", "precision", "device", "p50_ms", "p90_ms", "p99_ms", "at_once_ms", "fps", "startup_s", "swap_ms"]
    keys += ["peak_memory_mb", "watts", "joules_per_frame"]
    rows = []
    for engine in results["engines"]:
        stages = " / ".join(str(stage["p50_ms"]) for stage in engine["stages"].values())
        rows.append([*(engine[key] for key in keys), stages])
    table([*keys, "engine / host ms"], rows)
    if results["learning"]:
        say()
        table(list(results["learning"][0]), (list(row.values()) for row in results["learning"]))
    power = results["power"]
    say(f"Power: {' + '.join(power['rails'])}." if power["available"] else f"Power: unavailable; {power['reason']}.")
    say(f"Power mode: {results['power_mode'] or 'unavailable'}.")
    say(f"Hottest zone, in °C: {results['temperature_c'] or 'unavailable'}.")
    for skipped in results["skipped"]:
        note(f"Not measured: {skipped}")


def doctor(
    where: Where,
    engines: Engines,
    self_test: Annotated[
        bool, Option("--self-test", help="Also build every engine, and check its outputs and gradients.")
    ] = False,
    backbone: Annotated[
        str | None, Option(help="For --self-test. Default: the first classifier's, else CLIP's.")
    ] = None,
    image_size: ImageSize = None,
) -> None:
    """Check this device and name each cure. The report holds no passwords, so it can go into a bug tracker."""
    from edge_fsdil.measure.doctor.device import diagnose

    tested = (backbone, image_size) if self_test else None
    findings = list(diagnose(where.folder, where.folder != where.home, engines.settings, tested))
    is_healthy = all(finding.level != "problem" for finding in findings)
    lines = (line for finding in findings for line in str(finding).splitlines())
    where.report({"ok": is_healthy, "findings": findings}, *lines)
    if not is_healthy:
        raise Exit(1)
