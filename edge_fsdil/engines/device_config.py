"""The settings that suit a board: one TOML file each in device_configs/."""

from typing import Annotated, Literal

import msgspec
import tomlkit
from msgspec import Meta

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.paths import expanded, shipped
from edge_fsdil.engines import hardware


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
        return min(self.threads or hardware.cpu_count(), hardware.cpu_count())


def shipped_names() -> list[str]:
    return sorted(path.stem for path in shipped("device_configs").glob("*.toml"))


def detected_name() -> str:
    if board := hardware.board():
        matching = (name for name in shipped_names() if any(word in board for word in load_device_config(name).boards))
        return next(matching, "orin-nano")  # the smallest board's settings are safe on any
    return "desktop-cuda" if hardware.gpu() else "cpu"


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
