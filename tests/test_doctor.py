"""`doctor` on broken installs and on sites. Its findings on a Jetson are in test_devices.py."""

import shutil
import sys
import warnings
from importlib import metadata

import av
import pytest
import torch

from edge_fsdil.core import release
from edge_fsdil.engines import hardware
from edge_fsdil.measure.doctor import libraries
from edge_fsdil.measure.doctor.findings import examine, ok

SITE = """
token = "secret-token"
[cameras.yard]
source = "rtsp://admin:secret-one@127.0.0.1:9/sub"
[cameras.spare]
source = "rtsp://127.0.0.1:9/sub"
user = "admin"
password = "secret-two"
[views.gate]
camera = "yard"
classifier = "gate"
[views.bay]
camera = "yard"
classifier = "bays"
"""


def told(report, check):
    return [(finding["level"], finding["detail"]) for finding in report["findings"] if finding["check"] == check]


def library_findings(name):
    return list(examine({name: libraries.LIBRARY_CHECKS[name]}))


def test_a_checkout_that_is_not_installed_or_lacks_a_dependency_gives_findings(run, home, monkeypatch):
    def version(name, real=metadata.version):
        if name in ("edge-fsdil", "segno"):
            raise metadata.PackageNotFoundError(name)
        return "12.0.0" if name == "av" else real(name)

    monkeypatch.setattr(metadata, "version", version)
    report = run("doctor", "--home", home, "--json", expect=1).json
    assert told(report, "system")[0][1].startswith(f"edge-fsdil {release.release()}, ")
    (first_level, first), (second_level, second) = told(report, "install")
    assert first_level == "warning" and "not installed" in first
    assert second_level == "problem" and "av>=" in second and "segno>=" in second and "numpy" not in second
    assert run("--version").out.strip() == release.release()


@pytest.mark.parametrize(
    ("check", "broken", "cause"),
    [
        ("torchvision", "torchvision", "do not work together"),
        ("backbones", "open_clip", "open_clip cannot be loaded"),
        ("backbones", "edge_fsdil.model.loading", "loading cannot be loaded"),
        ("pyav", "av.video.reformatter", "videos cannot be decoded"),
    ],
)
def test_the_set_ups_closing_check_fails_with_cause_and_cure(monkeypatch, capsys, check, broken, cause):
    assert libraries.main([check]) == 0
    monkeypatch.setitem(sys.modules, broken, None)
    assert libraries.main([check]) == 1
    said = capsys.readouterr().err
    assert cause in said and "→" in said


def test_a_pyav_that_refuses_our_arguments_is_a_problem(monkeypatch):
    monkeypatch.setattr(av, "open", lambda file, mode, layout, real=av.open: real(file, mode, layout))
    (finding,) = library_findings("pyav")
    assert finding.level == "problem" and "unexpected keyword argument" in finding.detail


def test_a_board_whose_decoder_cannot_be_used_says_so(monkeypatch):
    monkeypatch.setattr(libraries, "has_hardware_decoder", lambda: True)
    monkeypatch.setattr(libraries, "decodes_in_hardware", lambda: False)
    decoder, advice = library_findings("pyav")
    assert decoder.detail.endswith("on the CPU") and "nvidia-opencv" in advice.cure


def test_a_check_that_crashes_is_a_finding_and_the_others_still_run():
    def crashing():
        yield ok("So far")
        raise AttributeError("module 'cv2' has no attribute '__version__'")

    findings = list(examine({"first": crashing, "second": lambda: iter([ok("Fine")])}))
    assert [finding.level for finding in findings] == ["ok", "problem", "ok"]
    assert "has no attribute" in findings[1].detail and findings[1].cure


def test_a_site_and_each_of_its_classifiers_are_checked_and_no_secret_is_printed(run, home, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(home, site / "gate")
    (site / "gate/versions/000000.safetensors").write_bytes(b"damage")
    (site / "site.toml").write_text(SITE)
    (site / "site.toml").chmod(0o644)
    outcome = run("doctor", "--site", site, "--json")
    counts, unused, readable = (detail for _, detail in told(outcome.json, "site"))
    assert counts == "Cameras: 2; views: 2; classifiers: 2" and "spare" in unused and "Other users" in readable
    assert told(outcome.json, "classifier gate")[1] == ("warning", "Version 0 is damaged.")
    assert told(outcome.json, "classifier bays") == [("ok", "No classifier yet.")]
    assert "secret" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('camera = "yard"', 'camera = "yrad"', "yrad"),
        ('"secret-two"', "secret-two", "site.toml"),
        ("rtsp:", "rstp:", "yard"),
    ],
)
def test_a_wrong_site_is_a_finding_beside_the_others(run, tmp_path, old, new, cause):
    (tmp_path / "site.toml").write_text(SITE.replace(old, new))
    outcome = run("doctor", "--site", tmp_path, "--json", expect=1)
    ((level, detail),) = told(outcome.json, "settings")
    assert level == "problem" and cause in detail and "secret" not in outcome.out
    assert told(outcome.json, "pyav")[0][0] == "ok"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("error", "no kernel image"), ("warning", "capability (CC) 8.7"), ("sum", "wrong"), (None, "on Orin")],
)
def test_torch_must_compute_on_the_gpu_that_it_sees(monkeypatch, fault, cause):
    def ones(*shape, device="cpu", real=torch.ones, **options):
        if device == "cuda" and fault == "error":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if device == "cuda" and fault == "warning":
            warnings.warn("Found GPU0 Orin which is of compute capability (CC) 8.7.\nMore.", stacklevel=1)
        return real(*shape) * (fault != "sum")

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Orin")
    finding = library_findings("torch")[0]
    assert finding.level == ("problem" if fault else "ok") and cause in finding.detail


@pytest.mark.parametrize(
    ("flags", "level", "detail"),
    [("avx2 avx_vnni", "ok", "dot products"), ("avx2", "ok", "7-bit"), ("sse4_2", "warning", "FP32")],
)
def test_the_report_says_how_this_cpu_runs_int8(monkeypatch, tmp_path, flags, level, detail):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(hardware, "gpu", lambda: None)
    finding = library_findings("onnxruntime")[-1]
    assert finding.level == level and detail in finding.detail
