"""Without a GPU: TensorRT-RTX's real builder, the real bindings' names, and our calls against a strict double."""

import inspect
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import backbones
from doubles import fake_tensorrt
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.engines import hardware, selection
from edge_fsdil.engines.build import build
from edge_fsdil.engines.encoder import reference_encoder, shared_encoder
from edge_fsdil.engines.hardware import load_device_config
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.onnx_files import write_graphs
from edge_fsdil.engines.table import CHOICES, EngineSettings
from edge_fsdil.engines.tensorrt_build import build_engine
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.model.loading import load_weights, obtain_backbone
from pictures import CLASSES, picture, shots
from test_towers import KINDS

ORIN = load_device_config("orin-nano")
on_orin = partial(EngineSettings, device_config="orin-nano")
WEAK_TYPING = {
    "BuilderFlag.FP16",
    "BuilderFlag.OBEY_PRECISION_CONSTRAINTS",
    "ILayer.precision",
    "ILayer.set_output_type",
}


@pytest.fixture
def rtx():
    pytest.importorskip("tensorrt_rtx_libs", reason="TensorRT-RTX has wheels only for x86-64")
    return pytest.importorskip("tensorrt_rtx_bindings")


@pytest.mark.parametrize(
    ("kind", "precision", "purpose"),
    [("clip", "fp32", "learning"), ("clip", "fp32", "inference"), ("clip", "fp16", "export")]
    + [(kind, "fp16", "learning") for kind in KINDS],
)
def test_the_real_builder_builds_every_kind_of_graph(rtx, tmp_path, kind, precision, purpose):
    backbone = obtain_backbone(str(KINDS[kind](tmp_path / "backbone")))
    recipe = Recipe(
        backbone,
        Choice("tensorrt", precision, "cuda"),
        purpose,
        ORIN,
        ("half", "whole", "prompted") * (purpose == "export"),
    )
    for graph in write_graphs(recipe, load_weights(backbone), tmp_path):
        if kind == "clip" or graph.name.startswith("image"):
            build_engine(rtx, recipe, graph, tmp_path / "timings")
            assert graph.with_suffix(".engine").stat().st_size > 10_000


def test_the_real_builders_own_error_is_quoted(rtx, tmp_path, tiny_dino, monkeypatch):
    backbone = obtain_backbone(tiny_dino)
    recipe = Recipe(backbone, Choice("tensorrt", "fp32", "cuda"), "export", ORIN, ("half",))
    (graph,) = write_graphs(recipe, load_weights(backbone), tmp_path)
    monkeypatch.setattr("edge_fsdil.engines.tensorrt_build.input_shapes", lambda recipe, graph: {})
    with pytest.raises(EdgeFsdilError, match=r"could not build half.onnx: .*Error Code.*profile"):
        build_engine(rtx, recipe, graph, tmp_path / "timings")


def public_names(namespace):
    return [name for name in getattr(namespace, "__members__", None) or vars(namespace) if not name.startswith("_")]


@pytest.mark.parametrize("release", ["10.3", "11"])
def test_the_doubles_names_are_the_real_bindings_names(release):
    folder = Path(sys.prefix, "tensorrt-bindings", release)
    if not (folder / "ready").exists():
        pytest.skip("tools/tensorrt_bindings.sh has not installed the bindings, which exist only for Linux on x86-64")
    kinds = {
        name: kind
        for name, kind in vars(fake_tensorrt).items()
        if inspect.isclass(kind) and name not in ("cuda", "SimpleNamespace")
    }
    names = ["float32", *(f"{name}.{member}" for name, kind in kinds.items() for member in public_names(kind))]
    check = (
        "import json, operator, sys, tensorrt_bindings as trt\n"
        "assert 'ignore_mismatch: bool' in trt.IBuilderConfig.set_timing_cache.__doc__\n"
        "def exists(name):\n"
        "    try: return operator.attrgetter(name)(trt) is not None\n"
        "    except AttributeError: return False\n"
        "print(json.dumps([name for name in sys.argv[1:] if not exists(name)]))"
    )
    missing = subprocess.check_output(
        [sys.executable, "-c", check, *names],
        env=os.environ | dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), str(folder)),
    )
    assert len(names) > 50 and set(json.loads(missing)) == (WEAK_TYPING if release == "11" else set())


def test_the_doubles_cuda_names_are_the_real_runtimes():
    real = pytest.importorskip("cuda.bindings.runtime")
    for name in public_names(fake_tensorrt.cuda):
        ours, theirs = getattr(fake_tensorrt.cuda, name), getattr(real, name)
        assert all(hasattr(theirs, member) for member in getattr(ours, "__members__", ()))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """The double, as TensorRT 11. Builds happen in this process, where it is."""

    def build_here(recipe, folder):
        if recipe.choice.engine != "tensorrt" and recipe.choice.device == "cuda":
            raise EdgeFsdilError("The double is only TensorRT.", "Go on.")
        return build(recipe, folder)

    fake_tensorrt.reset()
    monkeypatch.setattr(fake_tensorrt, "__version__", "11.4.0", raising=False)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", fake_tensorrt.cuda)
    monkeypatch.setattr(hardware, "gpu", lambda: hardware.Gpu("Double", "8.7", 8, 12060))
    monkeypatch.setattr(selection, "_built_and_checked", build_here)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return fake_tensorrt.seen


@pytest.mark.parametrize("release", ["10.3.0", "11.4.0"])
def test_it_learns_infers_and_exports_through_tensorrt(gpu, tmp_path, tiny_clip, release):
    fake_tensorrt.__version__ = release
    classifier = Classifier.create(
        tmp_path / "home", CLASSES, tiny_clip, engine="auto", precision="auto", device_config="orin-nano"
    )
    result = classifier.learn("day", shots("day", 3), epochs=3, batch=6)
    assert (result.engine, result.precision, result.activated) == ("tensorrt", "fp16", True)
    assert classifier.predict(picture("blue", seed=9)).label == "blue" and gpu.launches > 10
    classifier.export(tmp_path / "out", "tensorrt", with_text=True)
    assert {path.name for path in tmp_path.glob("out/*.engine")} == {"image.engine", "text.engine"}

    is_old = release == "10.3.0"
    for network, config in gpu.builds:
        assert config._workspace == ORIN.workspace_mb << 20 and network._is_strong != is_old
        assert {flag.name for flag in config._flags} == ({"FP16", "OBEY_PRECISION_CONSTRAINTS"} if is_old else set())
        norms = [layer for layer in network._layers if "LayerNormalization" in layer.name]
        assert all(layer.precision == (fake_tensorrt.float32 if is_old else None) for layer in norms)
    assert [config._timings for _, config in gpu.builds[:2]] == [b"", b"timings"]


@pytest.mark.parametrize("can_capture", [True, False])
def test_new_prompts_go_into_the_same_buffers(gpu, tiny_dino, can_capture):
    gpu.fails_to_capture = not can_capture
    encoder = shared_encoder(obtain_backbone(tiny_dino), EngineSettings("tensorrt", "fp32", "orin-nano"))
    image, tokens = np.zeros((1, 32, 32, 3), np.uint8), np.random.default_rng(0).normal(size=(2, 3, 4, 32))
    first, second = map(Prompts, tokens)
    before, allocations, gpu.launches = encoder.see(first, image)[0], gpu.allocations, 0
    other, again = (encoder.see(prompts, image)[0] for prompts in (second, first))
    assert np.array_equal(before, again) and not np.allclose(before, other)
    assert gpu.allocations == allocations and bool(gpu.launches) == can_capture


def test_a_frame_costs_one_copy_each_way_and_a_new_version_is_sent_once(gpu, home):
    classifier = Classifier(home, engine="tensorrt", device_config="orin-nano")
    for label in ("red", "green", "blue"):
        classifier.correct(picture("yellow"), label)
        for pictures in (picture("yellow"), [picture("yellow")] * 4):
            classifier.predict(pictures)
            gpu.copies.clear()
            found = np.ravel(classifier.predict(pictures))
            assert found[-1].label == label
            assert gpu.copies == [len(found) * 32 * 32 * 3, len(found) * 4 * (2 + 3 + 9 * 32)]


def test_a_wrong_fp16_engine_steps_down_says_why_and_is_not_built_again(gpu, tiny_dino, notices):
    gpu.spoils_fp16 = True
    for _ in range(2):
        notices.clear()
        towers = selection.select(obtain_backbone(tiny_dino), "inference", on_orin())
        assert str(towers.recipe.choice) == "tensorrt fp32 on cuda" and towers.verdict.cosines["embeddings"] > 0.9999
        assert "Not using tensorrt fp16 on cuda: its pooled patches match PyTorch's to a cosine of -1" in notices.text
    assert len(gpu.builds) == 2 * len(towers.recipe.graphs)


def test_a_failed_build_quotes_tensorrt_steps_down_and_waits_a_day(gpu, tiny_dino, notices, monkeypatch):
    def chosen():
        return str(selection.select(obtain_backbone(tiny_dino), "inference", on_orin(precision="fp32")).recipe.choice)

    gpu.fails_to_build = True
    quoted = "Error Code 10: Could not find any implementation for a node."
    assert chosen() == chosen() == "onnxruntime fp32 on cpu" and len(gpu.builds) == 1
    assert f".onnx: {quoted}" in notices.text and "remark" not in notices.text
    with pytest.raises(EdgeFsdilError, match=quoted) as refused:
        selection.select(obtain_backbone(tiny_dino), "inference", on_orin("tensorrt", "fp32"))
    assert "memory" not in refused.value.cause and "doctor --self-test" in refused.value.next_step

    gpu.fails_to_build, later = False, time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert chosen() == "tensorrt fp32 on cuda"


def test_any_batch_goes_through_in_a_few_shapes_within_the_profile(gpu, tiny_dino):
    backbone, random = obtain_backbone(tiny_dino), np.random.default_rng(0)
    encoder = shared_encoder(backbone, EngineSettings("tensorrt", "fp32", "thor"), "prompted")
    encoder.see(Prompts.none(backbone.architecture.image), np.zeros((1, 32, 32, 3), np.uint8))
    gpu.batches.clear()
    for repeat in range(3):
        contexts = gpu.contexts
        for count, depth in [(1, 2), (67, 2), (2, 0), (35, 0), (40, 0), (1, 0)]:
            prompts, images = (
                Prompts(random.normal(size=(depth, 4, 32))),
                random.integers(0, 256, (count, 32, 32, 3), np.uint8),
            )
            for found, expected in zip(
                *(each.see(prompts, images) for each in (encoder, reference_encoder(backbone))), strict=True
            ):
                assert found == pytest.approx(expected, abs=1e-4)
        assert repeat < 2 or gpu.contexts == contexts
    assert set(gpu.batches) == {1, 2, 4, 40, 64}


def test_an_engine_is_rebuilt_for_another_release_or_gpu_or_if_it_no_longer_loads(gpu, tiny_dino, monkeypatch):
    def builds_after_opening():
        towers = selection.select(obtain_backbone(tiny_dino), "inference", on_orin("tensorrt", "fp32"))
        return len(gpu.builds) / len(towers.recipe.graphs)

    assert builds_after_opening() == builds_after_opening() == 1
    fake_tensorrt.__version__ = "11.4.1"
    assert builds_after_opening() == 2
    monkeypatch.setattr(hardware, "gpu", lambda: hardware.Gpu("Double", "8.7", 16, 12060))
    assert builds_after_opening() == 3
    load, refusals = fake_tensorrt.Runtime.deserialize_cuda_engine, [b""]
    monkeypatch.setattr(
        fake_tensorrt.Runtime,
        "deserialize_cuda_engine",
        lambda self, content: load(self, refusals.pop() if refusals else content),
    )
    assert builds_after_opening() == 4


@pytest.mark.skipif(hardware.gpu() is None, reason="needs a CUDA GPU")
@pytest.mark.parametrize("purpose", ["inference", "learning"])
@pytest.mark.parametrize("choice", [choice for choice in CHOICES if choice.device == "cuda"], ids=str)
def test_each_engine_on_a_real_gpu(tmp_path, choice, purpose):
    try:
        selection.require_library(choice)
    except EdgeFsdilError as missing:
        pytest.skip(missing.cause)
    backbone = obtain_backbone(str(backbones.save_clip(tmp_path)))
    assert selection.verdict_for(Recipe(backbone, choice, purpose, load_device_config())).failure is None
