"""The cache of engines, the weights under them, and 8-bit products on any CPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edge_fsdil import EdgeFsdilError
from edge_fsdil.engines import hardware, onnx_runtime, selection
from edge_fsdil.engines.hardware import load_device_config
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.onnx_files import write_graphs
from edge_fsdil.engines.selection import select
from edge_fsdil.engines.table import ENGINES, EngineSettings
from edge_fsdil.model.loading import load_weights, obtain_backbone
from edge_fsdil.model.weights import has_weights, weights_path


def recipe_for(name, size=None, precision="fp32", device="cpu"):
    choice = Choice("onnxruntime", precision, device)
    return Recipe(obtain_backbone(name, size), choice, "inference", load_device_config("cpu"))


def test_the_engines_used_longest_ago_make_room(tiny_dino, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    recipes = [recipe_for(tiny_dino, size) for size in (16, 24, 32)]
    folders = [selection.folder_of(recipe) for recipe in recipes]
    for age, recipe in enumerate(recipes[:2]):
        selection.verdict_for(recipe)
        os.utime(folders[age], (age, age))
    monkeypatch.setattr(selection, "_MOST_BYTES", 2.5 * sum(path.stat().st_size for path in folders[0].iterdir()))
    selection.verdict_for(recipes[0])
    selection.verdict_for(recipes[2])
    assert [folder.exists() for folder in folders] == [True, False, True]


@pytest.mark.parametrize("has_vnni", [True, False])
def test_only_with_vnni_may_two_neighbouring_products_pass_16_bits(tiny_clip, tmp_path, monkeypatch, has_vnni):
    monkeypatch.setattr(hardware, "cpu_has_dot_products", lambda: has_vnni)
    recipe = recipe_for(tiny_clip, precision="int8")
    graphs = write_graphs(recipe, load_weights(recipe.backbone), tmp_path)
    tensors = [numpy_helper.to_array(each) for graph in graphs for each in onnx.load(graph).graph.initializer]
    matrices = [each.astype(int) for each in tensors if each.dtype == np.int8 and each.ndim == 2]
    assert max(np.abs(each).max() for each in matrices) > 100
    assert (255 * max(np.abs(each[::2] + each[1::2]).max() for each in matrices) < 2**15) != has_vnni


def test_cudas_libraries_are_found_before_a_session_opens(tiny_dino, monkeypatch):
    calls, real = [], onnx_runtime.load_library("onnxruntime")
    monkeypatch.setattr(real, "preload_dlls", lambda: calls.append("preload"), raising=False)
    session = SimpleNamespace(get_providers=lambda: [onnx_runtime.CUDA_PROVIDER])
    monkeypatch.setattr(real, "InferenceSession", lambda *_, **__: calls.append("open") or session)
    for device in ("cpu", "cuda"):
        onnx_runtime.open_session(recipe_for(tiny_dino, device=device), "any.onnx")
    assert calls == ["open", "preload", "open"]


def test_weights_that_are_damaged_after_they_were_verified_are_noticed(tiny_dino, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    backbone = obtain_backbone(tiny_dino)
    assert has_weights(backbone)
    path = weights_path(backbone.sha256)
    subprocess.run(
        [sys.executable, "-c", f"f = open({str(path)!r}, 'r+b'); f.seek(-4, 2); f.write(b'junk')"], check=True
    )
    assert not has_weights(backbone)
    assert load_weights(backbone) and has_weights(backbone)


def test_weights_that_cannot_be_had_are_tried_for_once_and_get_advice_that_fits(tiny_dino, notices):
    gone = msgspec.structs.replace(obtain_backbone(tiny_dino), name="/no/such/folder", sha256="0" * 64)
    with notices.at_level("INFO", "edge_fsdil"), pytest.raises(EdgeFsdilError, match="cannot be downloaded") as raised:
        select(gone, "inference", EngineSettings(device_config="cpu"))
    assert len({id(record) for record in notices.records if "done once" in record.getMessage()}) == 1
    assert "--with-backbone" in raised.value.next_step and "--backbone:" not in str(raised.value)


@pytest.mark.skipif(not ENGINES["openvino"].precisions, reason="OpenVINO runs on x86-64")
def test_a_signal_after_engines_have_come_and_gone_is_no_crash(tiny_dino):
    """OpenVINO gives the thread a stack for signals, which goes with the Core that made it."""
    program = """
import gc, signal, sys
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.engines.selection import select
from edge_fsdil.model.weights import find_backbone
engines = [select(find_backbone(sys.argv[1]), "inference", EngineSettings("openvino", "auto", "cpu")) for _ in range(2)]
while engines:
    del engines[0]
    gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("heard"))
signal.raise_signal(signal.SIGTERM)
"""
    select(obtain_backbone(tiny_dino), "inference", EngineSettings("openvino", device_config="cpu"))
    assert subprocess.check_output([sys.executable, "-c", program, tiny_dino], text=True) == "heard\n"
