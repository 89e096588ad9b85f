"""The system, its cameras, power and memory, its site and its engines. No camera is opened, so `serve` may run."""

import os
import platform
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import quoted
from edge_fsdil.core.paths import CONFIG_FILE, SITE_FILE
from edge_fsdil.core.release import major_minor, release
from edge_fsdil.engines import hardware
from edge_fsdil.engines.cache import verdict_for
from edge_fsdil.engines.hardware import detected_name, load_device_config, shipped_names
from edge_fsdil.engines.interface import Purpose, Recipe
from edge_fsdil.engines.table import candidates, require_library
from edge_fsdil.measure import telemetry
from edge_fsdil.measure.doctor.findings import Checks, Finding, Notes, examine, ok, problem, warning
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.readout import PROMPTED
from edge_fsdil.model.weights import read_weights
from edge_fsdil.site.config import Config, Setup
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.file import DamagedError
from edge_fsdil.versions.store import Home

_HOT_CELSIUS = 90
_AMPLE_GB = 4
_LEAST_FREE_BYTES = 1 << 28


def machine_checks(config: Config) -> Checks:
    return {
        "system": _system,
        "device config": lambda: _device_config(config),
        "camera": _cameras,
        "power": lambda: _power(config),
        "memory": _memory,
    }


def _system() -> Notes:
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


def _device_config(config: Config) -> Notes:
    name = config.device_config or detected_name()
    yield ok(f"{name}: {load_device_config(name).description}")
    if hardware.board() == hardware.UNNAMED_JETSON and not config.device_config:
        yield warning(
            "This Jetson's model is hidden, as in a container, so it has the smallest board's settings.",
            f"Set EDGE_FSDIL_DEVICE_CONFIG to one of {', '.join(shipped_names())}.",
        )


def _cameras() -> Notes:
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


def _power(config: Config) -> Notes:
    if not hardware.board():
        return
    meter = telemetry.PowerMeter(load_device_config(config.device_config).power_rails)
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


def _memory() -> Notes:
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


def site_checks(site: SiteFolder) -> Checks:
    if not (site.path / SITE_FILE).exists() and list(site.homes().values()) == [site.path.resolve()]:
        return {"home": partial(_home, Home(site.path))}
    homes = {f"classifier {name}": partial(_home, Home(path)) for name, path in site.homes().items()}
    return {"site": partial(_site, site.path, site.setup()), **homes}


def _site(folder: Path, setup: Setup) -> Notes:
    yield ok(f"Cameras: {len(setup.cameras)}; views: {len(setup.views)}; classifiers: {len(setup.homes)}")
    if unused := [name for name in setup.cameras if not setup.views_of(name)]:
        yield warning(f"No view looks through {quoted(unused)}.", "Add a view on the page, or in site.toml.")
    if _is_open_to_others(folder / SITE_FILE):
        yield warning("Other users may read the token and passwords in site.toml.", "Run `chmod 600` on it.")
    yield from _room(folder, "The site is read-only or its disk is nearly full, so edits and the history may be lost.")


def _home(home: Home) -> Notes:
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
    if read_weights(version.backbone) is None:
        yield warning(
            "The backbone's weights are missing or damaged.",
            "They are fetched when next needed; offline, load a file from `save --with-backbone`.",
        )
    if any(map(_is_open_to_others, (home.version_path(version.number), home.path / CONFIG_FILE))):
        yield warning("Other users may read the versions, or the passwords in config.toml.", "Run `chmod 600` on them.")
    yield from _room(home.path, "The home is read-only or its disk is nearly full, so learning may fail.")


def _is_open_to_others(file: Path) -> bool:
    return file.exists() and bool(file.stat().st_mode & 0o077)


def _room(folder: Path, if_none: str) -> Notes:
    if not os.access(folder, os.W_OK) or shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        yield warning(if_none, "Free some space, or correct the permissions.")


def self_test(backbone: Backbone, config: Config) -> Iterator[Finding]:
    """Every engine that this device could use, built afresh and compared with PyTorch."""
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
            recipe = Recipe(backbone, choice, purpose, device, wanted)
            yield from examine({f"{title}, {choice}": partial(_engine, recipe)})


def _engine(recipe: Recipe) -> Notes:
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
