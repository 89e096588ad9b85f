"""Choosing engines and board settings, `doctor` and `bench`. Jetsons are played by copies of their system files."""

import importlib
import os
import platform
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakValueDictionary

import pytest

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.core.child import Child
from edge_fsdil.core.paths import engines_path
from edge_fsdil.engines import hardware, selection
from edge_fsdil.engines.hardware import detected_name, load_device_config, shipped_names
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.selection import select
from edge_fsdil.engines.table import EngineSettings, candidates
from edge_fsdil.measure import telemetry
from edge_fsdil.versions.store import Home
from pictures import picture, shots

RAILS = "sys/bus/i2c/drivers/ina3221/{}/hwmon/hwmon1"


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path / "root")

    def write(files):
        for name, text in files.items():
            (hardware.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (hardware.ROOT / name).write_text(text)

    return write


def jetson(model, chip="tegra234", release="36 (release), REVISION: 4.3"):
    return {
        "proc/device-tree/model": f"{model}\0",
        "proc/device-tree/compatible": f"nvidia,p3768\0nvidia,{chip}\0",
        "etc/nv_tegra_release": f"# R{release}, GCID: 1\n# R99 KERNEL_VARIANT",
    }


def rails(address, **watts):
    files = {}
    for channel, (label, value) in enumerate(watts.items(), 1):
        readings = {f"in{channel}_label": label, f"in{channel}_input": 5000, f"curr{channel}_input": value * 200}
        files |= {f"{RAILS.format(address)}/{name}": f"{reading}\n" for name, reading in readings.items()}
    return files


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (jetson("NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super"), "orin-nano"),
        (jetson("NVIDIA Orin NX Developer Kit"), "orin-nx"),
        (jetson("NVIDIA Jetson AGX Orin Developer Kit"), "agx-orin"),
        (jetson("A carrier board", "tegra264"), "thor"),
        (jetson("A carrier board"), "orin-nano"),
        ({"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3"}, "orin-nano"),  # Docker hides the device tree
        ({"proc/sys/kernel/osrelease": "5.15.148-tegra\n"}, "orin-nano"),
        ({"proc/device-tree/model": "Raspberry Pi 5\0"}, "cpu"),
    ],
)
def test_boards_are_detected(system, monkeypatch, files, name):
    system(files)
    monkeypatch.setattr(hardware, "gpu", lambda: None)
    assert detected_name() == name


def test_a_jetsons_container_is_asked_for_its_board_and_compose_passes_it_on(system, run, tmp_path, monkeypatch):
    system({"proc/sys/kernel/osrelease": "5.15.148-tegra"})
    monkeypatch.delenv("EDGE_FSDIL_DEVICE_CONFIG")
    for flags, is_asked in (([], True), (["--device-config", "agx-orin"], False)):
        report = run("doctor", "--home", tmp_path, *flags, expect=1).out
        assert ("Set EDGE_FSDIL_DEVICE_CONFIG" in report) == is_asked
    assert "      EDGE_FSDIL_DEVICE_CONFIG:\n" in (Path(__file__).parents[1] / "docker/compose.jetson.yaml").read_text()


def test_device_configs_are_validated(tmp_path):
    assert len([load_device_config(name) for name in shipped_names()]) == 6
    (tmp_path / "mine.toml").write_text(
        'description = ""\ndevice = "cpu"\nprecision = "fp32"\nworkspace_mb = 0\nthreads = 1\nimage_chunk = 0'
    )
    with pytest.raises(EdgeFsdilError, match="image_chunk"):
        load_device_config(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("files", "variable", "cores"),
    [
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, "", 16),
        ({"sys/fs/cgroup/cpu.max": "150000 100000", "proc/self/cgroup": "0::/"}, "", 2),
        ({"sys/fs/cgroup/a.slice/cpu.max": "20000 100000", "proc/self/cgroup": "0::/a.slice/b.service"}, "8", 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, "", 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, "3,2", 3),
        ({}, "0", 16),
        ({}, "many", 16),
        ({}, "64", 16),
    ],
)
def test_threads_follow_a_containers_share_and_omp_num_threads(system, monkeypatch, files, variable, cores):
    system(files)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert load_device_config("cpu").thread_count == cores


OPENVINO = ["openvino int8"] * (platform.machine() == "x86_64")


@pytest.mark.parametrize(
    ("flags", "purpose", "expected"),
    [
        ("sse4_2", "inference", ["onnxruntime fp32", "torch fp32"]),
        ("avx2", "inference", ["onnxruntime int8", "onnxruntime fp32", "torch fp32"]),
        (
            "avx512_vnni avx512_bf16",
            "inference",
            [*OPENVINO, "onnxruntime int8", "onnxruntime fp32", "torch bf16", "torch fp32"],
        ),
        ("avx512_vnni avx512_bf16", "learning", ["torch bf16", "torch fp32", "onnxruntime fp32"]),
    ],
)
def test_auto_offers_only_what_the_cpu_is_made_for(system, flags, purpose, expected):
    system({"proc/cpuinfo": f"flags\t: {flags}\n"})
    assert [
        f"{choice.engine} {choice.precision}" for choice in candidates(purpose, EngineSettings(device_config="cpu"))
    ] == expected


def test_a_first_lesson_on_a_cpu_builds_no_engine_for_learning(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    towers = select(Home(home).active().backbone, "learning", EngineSettings("auto", "fp32", "cpu"))
    assert str(towers.recipe.choice) == "torch fp32 on cpu" and not list(engines_path().glob("*"))


def test_graphs_and_autograd_learn_the_same_prompts(home):
    tokens = []
    for engine in ("onnxruntime", "torch"):
        Classifier(home).rollback(1)
        assert Classifier(home, engine=engine).learn("night", shots("night", 4), epochs=3).engine == engine
        tokens.append(Home(home).active().prompts.tokens)
    assert tokens[0] == pytest.approx(tokens[1], abs=1e-3)


def killed_child(*arguments):
    child = Child(*arguments)
    child.kill()
    return child


def test_a_damaged_engine_is_rebuilt_and_a_killed_build_leaves_nothing(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("edge_fsdil.engines.encoder._open", WeakValueDictionary())  # or an earlier test's stays open
    with Classifier(home) as classifier:
        before = classifier.predict(picture("red"))
    with max(engines_path().glob("*/*"), key=lambda file: file.stat().st_size).open("r+b") as weights:
        weights.write(b"damage")
    with monkeypatch.context() as patch:
        patch.setattr(selection, "Child", killed_child)
        patch.setattr(selection, "sys", SimpleNamespace(modules={}))  # as in a process without PyTorch
        with pytest.raises(EdgeFsdilError, match="The build was killed"):
            Classifier(home).predict(picture("red"))
    assert not (engines_path() / "building").exists()
    assert Classifier(home).predict(picture("red")) == before


def test_a_gpus_build_that_ran_out_of_memory_is_not_tried_at_the_next_start(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    backbone, builds = Home(home).active().backbone, []
    recipe = Recipe(backbone, Choice("onnxruntime", "fp16", "cuda"), "inference", load_device_config("orin-nano"))
    monkeypatch.setattr(selection, "Child", lambda *arguments: builds.append(arguments) or killed_child(*arguments))
    for _ in range(2):
        verdict = selection.verdict_for(recipe)
        assert "was killed" in verdict.failure and "in a day" in verdict.next_step and len(builds) == 1


@pytest.mark.parametrize("purpose", ["inference", "learning"])
def test_on_a_gpu_every_engine_in_16_bits_comes_before_any_in_32(monkeypatch, purpose):
    monkeypatch.setattr(hardware, "gpu", lambda: hardware.Gpu("Double", "8.7", 8, 12060))
    choices = candidates(purpose, EngineSettings(device_config="orin-nano"))
    assert [choice.precision for choice in choices if choice.device == "cuda"] == ["fp16"] * 3 + ["fp32"] * 3
    assert choices[0].engine == choices[3].engine == "tensorrt" and choices[6].device == "cpu"


@pytest.mark.parametrize(
    ("name", "failure", "cure"),
    [
        ("onnxruntime", "A module that was compiled using NumPy 1.x cannot be run in NumPy 2", "numpy<2"),
        ("tensorrt", "No module", "--system-site-packages"),
        ("tensorrt", "libnvdla_compiler.so: cannot open shared object file", "install nvidia-l4t-dla-compiler"),
    ],
)
def test_import_failures_become_advice(system, monkeypatch, name, failure, cure):
    def fail(name):
        raise ImportError(failure)

    load_library("onnxruntime")  # so that no child probes it
    system(jetson("NVIDIA Jetson Orin Nano"))
    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(EdgeFsdilError, match=cure):
        load_library(name)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_an_import_is_not_a_broken_library(monkeypatch, number):
    def load_as_compiled_modules_do(name):
        try:
            os.kill(os.getpid(), number)
            sum(range(1000))
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(importlib, "import_module", load_as_compiled_modules_do)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            load_library("onnxruntime")
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)


def test_a_jetson_survives_an_aborting_onnx_runtime_and_says_that_it_has_no_gpu(
    system, home, tmp_path, monkeypatch, notices
):
    system(jetson("NVIDIA Jetson Orin Nano"))
    (tmp_path / "onnxruntime.py").write_text("import os, sys; print('Assertion failed', file=sys.stderr); os.abort()")
    monkeypatch.setattr(hardware, "gpu", lambda: None)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.setattr("edge_fsdil.engines.selection.passing_verdict", lambda recipe: selection.Verdict(None))
    towers = select(Home(home).active().backbone, "inference", EngineSettings("auto", "fp32", "orin-nano"))
    assert towers.recipe.choice.engine == "torch" and "onnxruntime" not in sys.modules
    for words in ("This Jetson shows no GPU", "Loading onnxruntime crashed", "Assertion failed", "nvpmodel"):
        assert words in notices.text


@pytest.mark.parametrize(
    ("board", "files", "watts"),
    [
        ("orin-nano", rails("1-0040", VDD_IN=12, VDD_CPU_GPU_CV=6, VDD_SOC=3), 12),
        (
            "agx-orin",
            rails("1-0040", VDD_GPU_SOC=5, VDD_CPU_CV=3, VIN_SYS_5V0=6) | rails("1-0041", NC=9, VDDQ_VDD2_1V8AO=1),
            14,
        ),
        ("agx-orin", rails("1-0040", VDD_GPU_SOC=5), None),
        ("orin-nano", rails("1-0040", VDD_IN=0), None),
        ("cpu", {}, None),
    ],
)
def test_power_counts_each_rail_once_and_is_never_zero(system, board, files, watts):
    system(files)
    with telemetry.PowerMeter(load_device_config(board).power_rails) as meter:
        pass
    assert meter.watts == watts and bool(meter.reason) == (watts is None)


def test_unreadable_thermal_zones_are_skipped(system):
    zones = [("GPU-therm", "61500"), ("cpu-thermal", ""), ("soc0-thermal", "-256000"), ("cv0-thermal", "99000")]
    for number, (kind, reading) in enumerate(zones):
        system(
            {
                f"sys/class/thermal/thermal_zone{number}/type": kind,
                f"sys/class/thermal/thermal_zone{number}/temp": reading,
            }
        )
    system({"sys/class/thermal/thermal_zone9/type": "tj-thermal"})
    assert telemetry.hottest_celsius() == 61.5


@pytest.mark.skipif(hardware.gpu() is not None, reason="plays a Jetson whose GPU is out of reach")
def test_doctor_names_the_cures_for_a_badly_set_up_jetson(system, run, home, tmp_path, monkeypatch):
    system(
        jetson("NVIDIA Jetson Orin Nano", release="35 (release), REVISION: 4.1")
        | {"proc/swaps": "Filename\n/swapfile file 1 0"}
    )
    system(
        {
            "dev/video0": "",
            "sys/class/video4linux/video0/name": "vi-output, imx219",
            "bin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 7W'; echo 1",
        }
    )
    (hardware.ROOT / "bin/nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(hardware.ROOT / "bin"), prepend=":")
    report = run("doctor", "--home", home, "--device-config", "orin-nano", "--json", expect=1).json
    cures = " ".join(finding["cure"] or "" for finding in report["findings"])
    for cure in (
        "JetPack 6.1",
        "setup_jetson.sh",
        "python3-libnvinfer",
        "pip uninstall",
        "csi://0",
        "nvargus-daemon",
        "nvpmodel -m",
        "power_rails",
        "swap",
    ):
        assert cure in cures
    assert all(finding["cure"] for finding in report["findings"] if finding["level"] != "ok")


def test_the_self_test_reports_outputs_and_gradients(home, run):
    report = run("doctor", "--self-test", "--home", home).out
    assert "inference, onnxruntime fp32 on cpu: Worst cosine: pooled patches 1.000000, differences between" in report
    assert "embeddings 1.000000, gradients 1.000000" in report and str(home) not in report


def test_bench_reports_every_figure_and_no_power_as_unavailable(home, run, tmp_path):
    flags = "--engine", "onnxruntime", "--precision", "fp32"  # or it times every engine
    results = run("bench", "--home", home, *flags, "--frames", 5, "--plot", tmp_path / "plot.png", "--json").json
    (row,), (learning,) = results["engines"], results["learning"]
    assert (row["engine"], row["precision"], row["watts"], results["power"]["available"]) == (
        "onnxruntime",
        "fp32",
        None,
        False,
    )
    assert 0 < row["stages"]["engine"]["p50_ms"] <= row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
    assert (
        min(row["at_once_ms"], row["fps"], row["startup_s"], row["swap_ms"], row["peak_memory_mb"], learning["step_ms"])
        > 0
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
