"""What this machine is, found without NumPy or PyTorch, and the settings that suit it: a file in device_configs/."""

import ctypes
import math
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import tomlkit
from msgspec import Meta

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.paths import expanded, shipped

ROOT = Path("/")
UNNAMED_JETSON = "A Jetson of unknown model"

_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute


class Gpu(NamedTuple):
    name: str
    capability: str
    multiprocessors: int
    cuda: int


def system_file(path: str) -> str:
    """Empty where the file is missing, as it is in containers and on other systems."""
    with suppress(OSError):
        return (ROOT / path).read_text(errors="replace").replace("\0", " ").strip()
    return ""


def board() -> str:
    """A Jetson's model and chip; empty on any other machine."""
    described = f"{system_file('proc/device-tree/model')} {system_file('proc/device-tree/compatible')}".strip()
    is_jetson = "tegra" in described + system_file("proc/sys/kernel/osrelease") or l4t_release()
    return (described or UNNAMED_JETSON) if is_jetson else ""  # Docker hides the device tree


def l4t_release() -> str:
    found = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", system_file("etc/nv_tegra_release"))
    return f"{found[1]}.{found[2]}" if found else ""


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", system_file("proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()


def cpu_count() -> int:
    """The cores that this process may use: by its affinity, its container's or unit's share, and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = Path("".join(re.findall(r"^0::/(.*)", system_file("proc/self/cgroup"), re.MULTILINE)))
    shares = [system_file(f"sys/fs/cgroup/{group}/cpu.max") for group in (own, *own.parents)]
    shares.append(" ".join(system_file(f"sys/fs/cgroup/cpu/cpu.cfs_{part}_us") for part in ("quota", "period")))
    shares.append(f"{os.environ.get('OMP_NUM_THREADS', '').partition(',')[0].strip()} 1")
    limits = filter(None, (re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", share) for share in shares))
    return min([cores, *(math.ceil(int(limit[1]) / int(limit[2])) for limit in limits)])


def cpu_has_bf16() -> bool:
    return bool(_cpu_features() & {"avx512_bf16", "amx_bf16", "bf16"})


def cpu_has_int8() -> bool:
    """Whether 8-bit matrix products are quicker than FP32 ones."""
    return cpu_has_dot_products() or "avx2" in _cpu_features()


def cpu_has_dot_products() -> bool:
    """Without these instructions, 8-bit products can saturate."""
    return bool(_cpu_features() & {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"})


def _cpu_features() -> set[str]:
    found = re.search(r"^(?:flags|Features)\s*: (.*)", system_file("proc/cpuinfo"), re.MULTILINE)
    return set(found[1].split()) if found else set()


@cache
def gpu() -> Gpu | None:
    """Asks the driver itself, which is there whichever CUDA packages are."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, number, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None

    def attribute(which: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(number), which, device)
        return number.value

    driver.cuDeviceGetName(name, len(name), device)
    capability = f"{attribute(_CAPABILITY_MAJOR)}.{attribute(_CAPABILITY_MINOR)}"
    multiprocessors = attribute(_MULTIPROCESSORS)
    driver.cuDriverGetVersion(ctypes.byref(number))
    return Gpu(name.value.decode(), capability, multiprocessors, number.value)


def describe() -> str:
    found = gpu()
    return f"{cpu_name()}, {cpu_count()} cores, {found.name if found else 'no GPU'}"


class DeviceConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    description: str
    device: Literal["cuda", "cpu"]
    precision: Literal["fp32", "fp16", "int8"]  # the first that `auto` tries; fp32 also keeps learning in FP32
    workspace_mb: Annotated[int, Meta(ge=0)]  # TensorRT's scratch memory
    threads: Annotated[int, Meta(ge=0, le=1024)]  # 0: every core
    image_chunk: Annotated[int, Meta(ge=1, le=256)]  # images per pass while learning
    text_chunk_tokens: Annotated[int, Meta(ge=80, le=8192)]
    boards: tuple[str, ...] = ()  # words in the device tree that select this file
    power_rails: tuple[str, ...] = ()  # their sum is the board's power, with none counted twice

    @property
    def thread_count(self) -> int:
        return min(self.threads or cpu_count(), cpu_count())


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped("device_configs").glob("*.toml"))


def detected_name() -> str:
    if jetson := board():
        matching = (name for name in shipped_names() if any(word in jetson for word in load_device_config(name).boards))
        return next(matching, "orin-nano")  # the smallest board's settings are safe on any
    return "desktop-cuda" if gpu() else "cpu"


def load_device_config(name_or_path: str | None = None) -> DeviceConfig:
    name = name_or_path or detected_name()
    path = shipped("device_configs") / f"{name}.toml" if name in shipped_names() else expanded(name)
    try:
        return msgspec.convert(tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap(), DeviceConfig)
    except (OSError, ValueError, msgspec.ValidationError, tomlkit.exceptions.TOMLKitError) as error:
        raise EdgeFsdilError(
            f"Cannot use the device config {name}: {summarize(error)}.",
            f"Correct the file, or choose one of {', '.join(shipped_names())}.",
        ) from error
