"""The system, its cameras, power and memory, its site and its engines. No camera is opened, so `serve` may run."""

import os
import platform
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE
from edge_fsdil.core.release import major_minor, release
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import Purpose, Recipe
from edge_fsdil.engines.selection import verdict_for
from edge_fsdil.engines.table import EngineSettings, candidates, require_library
from edge_fsdil.measure import telemetry
from edge_fsdil.measure.bench.benchmark import home_backbone
from edge_fsdil.measure.doctor.findings import Checks, Finding, Findings, examine, ok, problem, warning
from edge_fsdil.measure.doctor.libraries import LIBRARY_CHECKS
from edge_fsdil.model.readout import PROMPTED
from edge_fsdil.model.weights import has_weights
from edge_fsdil.site.config import Setup
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import Home

_HOT_CELSIUS = 90
_AMPLE_GB = 4
_LEAST_FREE_BYTES = 1 << 28

Wanted = tuple[str | None, int | None]  # a backbone's name and image size, as far as they were given


def diagnose(folder: Path | None, is_site: bool, flags: dict[str, Any], tested: Wanted | None) -> Findings:
    """Every check in turn. The self-test of a `tested` backbone builds every engine afresh."""
    settings, home = EngineSettings(), folder
    stored: Checks = {}
    try:
        site = SiteFolder(folder, flags, needs_view=not is_site)
        if is_site:
            site.require_started()
        settings, stored = site.engine, _site_checks(site)
        home = next((path for path in site.homes().values() if Home(path).exists()), site.path)
    except EdgeFsdilError as error:
        yield Finding("settings", "problem", error.cause, error.next_step)
    yield from examine({"system": _system, "device config": partial(_device_config, settings), "camera": _cameras})
    yield from examine({"power": partial(_power, settings), "memory": _memory, **LIBRARY_CHECKS, **stored})
    if tested:
        yield from examine({"self-test": partial(_self_test, home, tested, settings)})


def _system() -> Findings:
    yield ok(
        f"edge-fsdil {release()}, Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}"
    )
    yield ok(hardware.describe())
    if not hardware.board():
        return
    l4t = hardware.l4t_release()
    yield ok(f"{hardware.board()}, L4T {l4t or 'unknown'}")
    if l4t and major_minor(l4t) < (36, 4):
        yield problem(f"L4T {l4t} is older than JetPack 6.1.", "Flash JetPack 6.1 or later.")
    if hardware.gpu() is None:
        yield problem(
            "CUDA does not start, so this Jetson runs on its CPU.",
            "Run `sudo usermod -aG video,render $USER`, and log in again. A service needs both groups in its unit, "
            "and a container needs --runtime nvidia and --group-add for each.",
        )


def _device_config(settings: EngineSettings) -> Findings:
    yield ok(f"{settings.device_config or hardware.detected_name()}: {settings.device.description}")
    if hardware.board() == hardware.UNNAMED_JETSON and not settings.device_config:
        yield warning(
            "This Jetson's model is hidden, as in a container, so it has the smallest board's settings.",
            f"Set EDGE_FSDIL_DEVICE_CONFIG to one of {', '.join(hardware.shipped_names())}.",
        )


def _cameras() -> Findings:
    devices = sorted(hardware.ROOT.glob("dev/video[0-9]*"))
    if not devices:
        yield ok("No local camera; network cameras need none.")
    for device in devices:
        name = hardware.system_file(f"sys/class/video4linux/{device.name}/name")
        if not os.access(device, os.R_OK | os.W_OK):
            yield problem(
                f"/dev/{device.name} may not be opened.", "Run `sudo usermod -aG video $USER`, and log in again."
            )
        elif name.startswith("vi-output"):
            yield warning(
                f"/dev/{device.name} is a raw CSI sensor, which reads as green by number.", "Use --camera csi://0."
            )
            if not (hardware.ROOT / "tmp/argus_socket").exists():
                yield problem(
                    "The CSI daemon's socket is missing.",
                    "Run `sudo systemctl restart nvargus-daemon`; give a container /tmp/argus_socket.",
                )
        else:
            yield ok(f"/dev/{device.name}: {name}")


def _power(settings: EngineSettings) -> Findings:
    if not hardware.board():
        return
    meter = telemetry.PowerMeter(settings.device.power_rails)
    mode, celsius = telemetry.power_mode(), telemetry.hottest_celsius()
    if meter.reason:
        yield warning(
            f"Power is unavailable: {meter.reason}.",
            "Give a container /sys, or set power_rails in a --device-config file.",
        )
    if mode and not mode.startswith("MAXN"):
        yield warning(
            f"The power mode {mode} caps the clocks.",
            "For full speed, find MAXN's number in /etc/nvpmodel.conf and run `sudo nvpmodel -m NUMBER`.",
        )
    if celsius and celsius > _HOT_CELSIUS:
        yield warning(f"The board is at {celsius:.0f} °C, near where it slows down.", "Improve the cooling.")
    yield ok(f"Mode {mode or 'unknown'}; rails {', '.join(meter.rails)}")


def _memory() -> Findings:
    free = psutil.virtual_memory().available / 2**30
    if free < _AMPLE_GB:
        yield warning(
            f"{free:.1f} GB is free, and building or learning ViT-B/16 can need more.",
            "Stop the desktop, or use facebook/dinov2-small.",
        )
    else:
        yield ok(f"{free:.1f} GB free")
    disks = [line.split()[0] for line in hardware.system_file("proc/swaps").splitlines()[1:] if "zram" not in line]
    container_forbids_swap = hardware.system_file("sys/fs/cgroup/memory.swap.max") == "0"
    if disks and not container_forbids_swap:
        yield warning(
            f"Swap on {', '.join(disks)} can put frames on disk.",
            "Run under tools/edge-fsdil.service or compose.yaml, which forbid swap and core dumps.",
        )


def _site_checks(site: SiteFolder) -> Checks:
    if not (site.path / SITE_FILE).exists() and list(site.homes().values()) == [site.path.resolve()]:
        return {"home": partial(_home, Home(site.path))}
    homes = {f"classifier {name}": partial(_home, Home(path)) for name, path in site.homes().items()}
    return {"site": partial(_site, site.path, site.setup()), **homes}


def _site(folder: Path, setup: Setup) -> Findings:
    yield ok(f"Cameras: {len(setup.cameras)}; views: {len(setup.views)}; classifiers: {len(setup.homes)}")
    if unused := [name for name in setup.cameras if not setup.views_of(name)]:
        yield warning(f"No view looks through {quoted(unused)}.", "Add a view on the page, or in site.toml.")
    if _is_open_to_others(folder / SITE_FILE):
        yield warning("Other users may read the token and passwords in site.toml.", "Run `chmod 600` on it.")
    yield from _room(folder, "The site is read-only or its disk is nearly full, so edits and the history may be lost.")


def _home(home: Home) -> Findings:
    if not home.exists():
        yield ok("No classifier yet.")
        return
    version = home.active()
    yield ok(f"Version {version.number} on {version.backbone}")
    for number in home.numbers():
        try:
            home.read(number)
        except EdgeFsdilError as error:
            state = "is damaged" if isinstance(error, DamagedError) else "cannot be read"
            yield warning(f"Version {number} {state}.", "Check the disk, and keep a copy with `edge-fsdil save`.")
    if not has_weights(version.backbone):
        yield warning(
            "The backbone's weights are missing or damaged.",
            "They are fetched when next needed; offline, load a file from `save --with-backbone`.",
        )
    if any(map(_is_open_to_others, (home.version_path(version.number), home.path / CONFIG_FILE))):
        yield warning("Other users may read the versions, or the passwords in config.toml.", "Run `chmod 600` on them.")
    yield from _room(home.path, "The home is read-only or its disk is nearly full, so learning may fail.")


def _is_open_to_others(file: Path) -> bool:
    return file.exists() and bool(file.stat().st_mode & 0o077)


def _room(folder: Path, if_none: str) -> Findings:
    if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        yield warning(if_none, "Free some space, or correct the permissions.")


def _self_test(home: Path | None, tested: Wanted, settings: EngineSettings) -> Findings:
    """Every engine that this device could use, built afresh and compared with PyTorch."""
    from edge_fsdil.model.loading import obtain_backbone

    backbone = obtain_backbone(*home_backbone(home, *tested))
    yield ok(f"{backbone}, weights {backbone.sha256[:12]}")
    builds: list[tuple[str, Purpose, tuple[str, ...]]] = [
        ("inference", "inference", ()),
        ("inference with prompts", "inference", (PROMPTED,)),
        ("learning", "learning", ()),
    ]
    if backbone.has_text:
        builds.append(("learning in the text tower", "learning", ("text",)))
    for title, purpose, wanted in builds:
        for choice in candidates(purpose, settings):
            recipe = Recipe(backbone, choice, purpose, settings.device, wanted)
            yield from examine({f"{title}, {choice}": partial(_engine, recipe)})


def _engine(recipe: Recipe) -> Findings:
    try:
        require_library(recipe.choice)
    except EdgeFsdilError as error:
        yield warning(f"Not tested: {error.cause}", error.next_step)
        return
    verdict = verdict_for(recipe, rebuild=True)
    if not verdict.failure:
        yield ok("Worst cosine: " + ", ".join(f"{what} {cosine:.6f}" for what, cosine in verdict.cosines.items()))
    elif verdict.broke_at is not None:
        yield problem(verdict.failure, verdict.next_step)
    else:
        note = problem if recipe.choice.precision == "fp32" else warning
        yield note(f"Rejected: {verdict.failure}", "It will not be used. Please report this.")
