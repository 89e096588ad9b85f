"""A Jetson's power, temperature and power mode. What cannot be read is unavailable, never zero."""

import math
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from edge_fsdil.engines import hardware

_SAMPLE_SECONDS = 0.05
_ZONES = ("cpu", "gpu", "soc", "tj")  # reading the cv zones can hang an Orin Nano


def _read(path: Path) -> str:
    return path.read_text().strip()


def rail_files() -> dict[str, tuple[Path, Path]]:
    """Each rail's millivolts and milliamps, by its label."""
    rails = {}
    for monitor in hardware.ROOT.glob("sys/bus/i2c/drivers/ina*/*/hwmon/hwmon*"):
        # Thor's INA238 has one rail, and labels the chip. A channel's own label comes later, and so counts for more.
        for label, channel in (("label", 1), ("in1_label", 1), ("in2_label", 2), ("in3_label", 3)):
            with suppress(OSError):
                rails[_read(monitor / label)] = monitor / f"in{channel}_input", monitor / f"curr{channel}_input"
    return rails


class PowerMeter:
    """Averages the board's power while its `with` block runs."""

    def __init__(self, rails: tuple[str, ...]) -> None:
        self.rails, self._files = rails, rail_files()
        self._samples: list[float] = []
        self._stop = threading.Event()
        self.reason: str | None = None
        if not rails:
            self.reason = "this is not a Jetson, or its device config names no power rails"
        elif missing := [rail for rail in rails if rail not in self._files]:
            self.reason = f"the rails {', '.join(missing)} are not in /sys"
        elif self._now() is None:
            self.reason = "the rails in /sys cannot be read"

    @property
    def watts(self) -> float | None:
        return fmean(self._samples) if self._samples else None

    def __enter__(self) -> "PowerMeter":
        self._sampler = threading.Thread(target=self._sample, name="power", daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._sampler.join()

    def _sample(self) -> None:
        while self.reason is None:
            if (watts := self._now()) is not None:
                self._samples.append(watts)
            if self._stop.wait(_SAMPLE_SECONDS):
                return

    def _now(self) -> float | None:
        try:
            microwatts = sum(math.prod(int(_read(file)) for file in self._files[rail]) for rail in self.rails)
        except (OSError, ValueError):
            return None
        return microwatts / 1e6 or None


def hottest_celsius() -> float | None:
    readings = []
    for zone in hardware.ROOT.glob("sys/class/thermal/thermal_zone*"):
        with suppress(OSError, ValueError, TypeError):  # offline zones fail in each of these ways
            if _read(zone / "type").lower().startswith(_ZONES):
                readings.append(int(_read(zone / "temp")) / 1000)
    return max((celsius for celsius in readings if celsius > -100), default=None)


def power_mode() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5).stdout
        if found := re.search(r"NV Power Mode: *(\S+)", answer):
            return found[1]
    return None
