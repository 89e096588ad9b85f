"""Checks of this device. Each finding that is not fine names its cure."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np
import psutil

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines import hardware
from edge_fsdil.engines.device_config import detected_name, load_device_config
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.onnx_runtime import CUDA_PROVIDER
from edge_fsdil.measure import telemetry
from edge_fsdil.sources.video import has_gstreamer, opencv
from edge_fsdil.store.backbones import read_weights
from edge_fsdil.store.config import Config
from edge_fsdil.store.home import Home
from edge_fsdil.store.version_file import DamagedError, read_version

_SETUP = "Run tools/setup_jetson.sh, which installs NVIDIA's builds first and keeps pip from replacing them."
_OPENCV_WHEELS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
_HOT_CELSIUS = 90

Level = Literal["ok", "warning", "problem"]
Told = Iterator[tuple[Level, str, str | None]]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    detail: str
    cure: str | None = None


def examine(home: Home, config: Config) -> list[Finding]:
    checks: dict[str, Callable[[], Told]] = {
        "system": _system,
        "device config": lambda: _device_config(config),
        "torch": _torch,
        "tensorrt": _tensorrt,
        "onnxruntime": _onnxruntime,
        "opencv": _opencv,
        "camera": _cameras,
        "power": lambda: _power(config),
        "memory": _memory,
        "home": lambda: _home(home),
    }
    findings = []
    for name, check in checks.items():
        try:
            for told in check():
                findings.append(Finding(name, *told))
        except EdgeFsdilError as error:  # without TensorRT there are still slower engines
            findings.append(Finding(name, "warning" if name == "tensorrt" else "problem", error.cause, error.next_step))
    return findings


def _release(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


def _system() -> Told:
    yield (
        "ok",
        f"edge-fsdil {metadata.version('edge-fsdil')}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, {platform.platform()}",
        None,
    )
    yield "ok", hardware.describe(), None
    if not hardware.board():
        return
    release = hardware.l4t_release()
    yield "ok", f"{hardware.board()}, L4T {release or 'unknown'}", None
    if release and _release(release) < (36, 4):
        yield "problem", f"L4T {release} is older than JetPack 6.1.", "Flash JetPack 6.1 or later."
    if hardware.gpu() is None:
        yield (
            "problem",
            "CUDA does not start.",
            "Join the `video` and `render` groups; start a container with --runtime nvidia.",
        )
    if "tegra" not in platform.release():
        yield (
            "warning",
            "pip does not know this kernel for a Jetson's, and installs generic OpenCV and ONNX Runtime.",
            _SETUP,
        )
    venv = Path(sys.prefix, "pyvenv.cfg")
    if venv.exists() and "include-system-site-packages = true" not in venv.read_text():
        yield (
            "warning",
            "This venv hides JetPack's TensorRT and OpenCV.",
            "Make it with the system's Python and --system-site-packages.",
        )


def _device_config(config: Config) -> Told:
    name = config.device_config or detected_name()
    yield "ok", f"{name}: {load_device_config(name).description}", None


def _torch() -> Told:
    torch, cure = (
        load_library("torch"),
        _SETUP if hardware.board() else "Install torch and torchvision together, built for this machine's CUDA.",
    )
    usable = torch.cuda.is_available()
    yield "ok", f"{torch.__version__}, on {torch.cuda.get_device_name() if usable else 'the CPU'}", None
    if (hardware.gpu() or hardware.board()) and not usable:
        yield "warning", "This build of torch cannot use the GPU.", cure
    try:
        device = "cuda" if usable else "cpu"
        load_library("torchvision").ops.nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
    except (EdgeFsdilError, RuntimeError) as error:
        yield "problem", f"torchvision does not fit this torch: {summarize(error)}.", cure
    yield "ok", f"open_clip {metadata.version('open_clip_torch')}", None


def _tensorrt() -> Told:
    if not (hardware.gpu() or hardware.board()):
        yield "ok", "Not needed without a GPU.", None
        return
    release = load_library("tensorrt").__version__
    load_library("cuda.bindings.runtime")
    if _release(release) < (10, 3):
        yield "problem", f"{release} is older than 10.3.", "Upgrade TensorRT; on a Jetson, flash JetPack 6.1 or later."
    else:
        yield (
            "ok",
            f"{release}. Some releases compute wrongly in silence, so each engine is compared with PyTorch.",
            None,
        )


def _onnxruntime() -> Told:
    runtime = load_library("onnxruntime")
    on_gpu = CUDA_PROVIDER in runtime.get_available_providers()
    yield "ok", f"{runtime.__version__}, {'with' if on_gpu else 'without'} CUDA; its telemetry is off", None
    if not hardware.cpu_has_int8() and not hardware.gpu():
        yield (
            "warning",
            "This CPU has no 8-bit dot products, so `auto` stays with FP32.",
            "Compare `score` with --precision int8 before using it.",
        )


def _opencv() -> Told:
    cv2, wheels = opencv(), []
    yield "ok", f"{cv2.__version__}, {'with' if has_gstreamer() else 'without'} GStreamer", None
    for wheel in _OPENCV_WHEELS:
        with suppress(metadata.PackageNotFoundError):
            wheels.append(metadata.metadata(wheel)["Name"])
    if hardware.board() and not has_gstreamer():
        yield (
            "problem",
            f"{cv2.__file__} hides JetPack's OpenCV, so CSI cameras cannot open.",
            f"Run `pip uninstall {' '.join(wheels or _OPENCV_WHEELS[:2])}`.",
        )
    elif len(wheels) > 1:
        yield (
            "warning",
            f"{' and '.join(wheels)} overwrite each other's files.",
            "Uninstall them all, then install one.",
        )


def _cameras() -> Told:
    devices = sorted(hardware.ROOT.glob("dev/video[0-9]*"))
    if not devices:
        yield "ok", "No local camera; network cameras need none.", None
    for device in devices:
        name = hardware.system_file(f"sys/class/video4linux/{device.name}/name")
        if not os.access(device, os.R_OK | os.W_OK):
            yield (
                "problem",
                f"/dev/{device.name} may not be opened.",
                "Run `sudo usermod -aG video $USER`, and log in again.",
            )
        elif name.startswith("vi-output"):
            yield (
                "warning",
                f"/dev/{device.name} is a raw CSI sensor, which reads as green by number.",
                "Use --camera csi://0.",
            )
            if not (hardware.ROOT / "tmp/argus_socket").exists():
                yield (
                    "problem",
                    "The CSI daemon's socket is missing.",
                    "Run `sudo systemctl restart nvargus-daemon`; give a container /tmp/argus_socket.",
                )
        else:
            yield "ok", f"/dev/{device.name}: {name}", None


def _power(config: Config) -> Told:
    if not hardware.board():
        return
    meter, mode, celsius = (
        telemetry.PowerMeter(load_device_config(config.device_config).power_rails),
        telemetry.power_mode(),
        telemetry.hottest_celsius(),
    )
    if meter.reason:
        yield (
            "warning",
            f"Power is unavailable: {meter.reason}.",
            "Give a container /sys, or set power_rails in a --device-config file.",
        )
    if mode and not mode.startswith("MAXN"):
        yield (
            "warning",
            f"The power mode {mode} caps the clocks.",
            "For full speed, find MAXN's number in /etc/nvpmodel.conf and run `sudo nvpmodel -m NUMBER`.",
        )
    if celsius and celsius > _HOT_CELSIUS:
        yield "warning", f"The board is at {celsius:.0f} °C, near where it slows down.", "Improve the cooling."
    yield "ok", f"Mode {mode or 'unknown'}; rails {', '.join(meter.rails)}", None


def _memory() -> Told:
    free = psutil.virtual_memory().available / 2**30
    if free < 4:
        yield (
            "warning",
            f"{free:.1f} GB is free, and building or learning ViT-B/16 can need more.",
            "Stop the desktop, or use facebook/dinov2-small.",
        )
    else:
        yield "ok", f"{free:.1f} GB free", None
    disks = [line.split()[0] for line in hardware.system_file("proc/swaps").splitlines()[1:] if "zram" not in line]
    if disks:
        yield (
            "warning",
            f"Swap on {', '.join(disks)} can put frames on disk.",
            "Run under tools/edge-fsdil.service, which forbids swap and core dumps.",
        )


def _home(home: Home) -> Told:
    if not home.exists():
        yield "ok", "No classifier yet.", None
        return
    version = home.active()
    yield "ok", f"Version {version.number} on {version.backbone}", None
    for number in home.numbers():
        try:
            read_version(home.version_path(number))
        except DamagedError:
            yield "warning", f"Version {number} is damaged.", "Check the disk, and keep a copy with `edge-fsdil save`."
    if read_weights(version.backbone) is None:
        yield (
            "warning",
            "The backbone's weights are missing or damaged.",
            "They are fetched when next needed; offline, load a file from `save --with-backbone`.",
        )
    if any(path.stat().st_mode & 0o077 for path in [home.version_path(version.number), *home.path.glob("config.toml")]):
        yield (
            "warning",
            "Other users may read the versions, or the passwords in config.toml.",
            "Run `chmod 600` on them.",
        )
    if not os.access(home.path, os.W_OK) or shutil.disk_usage(home.path).free < 1 << 28:
        yield (
            "warning",
            "The home is read-only or its disk is nearly full, so learning may fail.",
            "Free some space, or correct the permissions.",
        )
