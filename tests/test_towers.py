"""Our one tower against the publishers' own code, and the ONNX graphs against it."""

import json
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch

import backbones
from doubles import fake_cuda_graphs
from edge_fsdil import EdgeFsdilError
from edge_fsdil.core.arrays import normalize
from edge_fsdil.engines.build import build, check_parity
from edge_fsdil.engines.encoder import reference_encoder
from edge_fsdil.engines.hardware import load_device_config
from edge_fsdil.engines.interface import REFERENCE, Choice, Recipe
from edge_fsdil.engines.pytorch import TorchReader
from edge_fsdil.engines.table import open_engines
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.model.inputs import Prompts, pack_texts, prompt_inputs
from edge_fsdil.model.loading import load_weights, obtain_backbone
from edge_fsdil.model.readout import cell_weights, spans_of, standard_blocks
from edge_fsdil.model.tower import make_tower

KINDS = {
    "dinov2": lambda folder: backbones.save_transformer(folder, "dinov2"),
    "swiglu": lambda folder: backbones.save_transformer(folder, "dinov2", use_swiglu_ffn=True),
    "vit": lambda folder: backbones.save_transformer(folder, "vit", hidden_act="gelu_new"),
    "clip": backbones.save_clip,
    "mean-pooled clip": lambda folder: backbones.save_clip(
        folder, pool_type="avg", no_ln_pre=True, final_ln_after_pool=True
    ),
}


def pixels(size):
    return np.random.default_rng(0).integers(0, 256, (3, size, size, 3), np.uint8)


def normalized(images, backbone):
    shape = backbone.architecture.image
    return ((torch.tensor(images) / 255 - torch.tensor(shape.mean)) / torch.tensor(shape.std)).permute(0, 3, 1, 2)


def embedded(backbone, images, tokens=None):
    prompts = Prompts.none(backbone.architecture.image) if tokens is None else Prompts(tokens)
    return reference_encoder(backbone).see(prompts, images)[0][:, -backbone.architecture.embedding_width :]


def least_cosine(ours, theirs):
    return torch.cosine_similarity(torch.tensor(ours), theirs.detach()).min()


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("kind", ["dinov2", "swiglu", "vit"])
def test_image_tower_equals_the_original(tmp_path, kind, size):
    from transformers import AutoModel

    backbone, images = obtain_backbone(str(KINDS[kind](tmp_path)), size), pixels(size)
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    theirs = AutoModel.from_pretrained(tmp_path)(normalized(images, backbone), **options).last_hidden_state[:, 0]
    assert least_cosine(embedded(backbone, images), theirs) >= 0.9999


@pytest.mark.parametrize(("size", "antialias"), [(48, False), (32, False), (16, True)])
def test_a_fine_position_grid_is_antialiased_only_below_the_usual_size(tmp_path, size, antialias):
    """As in DINOv2, whose grid is for 518 px and whose usual size is 224."""
    from timm.layers import resample_abs_pos_embed

    model, images = backbones.transformer("dinov2", image_size=80), pixels(size)
    model.save_pretrained(tmp_path)
    preprocess = {"image_mean": backbones.MEAN, "image_std": backbones.STD, "crop_size": 32}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocess))
    backbone = obtain_backbone(str(tmp_path), size)
    if antialias:
        positions = resample_abs_pos_embed(model.embeddings.position_embeddings, [size // 8] * 2, antialias=True)
        model.embeddings.position_embeddings = torch.nn.Parameter(positions)
    theirs = model(normalized(images, backbone)).last_hidden_state[:, 0]
    assert least_cosine(embedded(backbone, images), theirs) >= 0.9999


def test_both_towers_equal_open_clip(tiny_clip):
    names = ["cat", "a gate that is half open", "夜"]
    version, model, images = first_version(names, tiny_clip), open_clip.create_model(tiny_clip).eval(), pixels(32)
    assert (
        least_cosine(embedded(version.backbone, images), model.encode_image(normalized(images, version.backbone)))
        >= 0.9999
    )
    texts = open_clip.tokenize([f"a photo of a {name}." for name in names])
    assert least_cosine(version.own_head.weight, model.encode_text(texts)) >= 0.9999


def test_prompts_sit_where_the_method_puts_them(tiny_clip):
    """Appended before ln_pre, overwritten by the second block, carried on by the third: with open_clip's own blocks."""
    backbone, visual, images = obtain_backbone(tiny_clip), open_clip.create_model(tiny_clip).eval().visual, pixels(32)
    tokens = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(1))
    x = torch.cat([visual._embeds(normalized(images, backbone)), visual.ln_pre(tokens[0]).expand(3, -1, -1)], dim=1)
    first, second, third = visual.transformer.resblocks
    x = third(second(torch.cat([first(x)[:, :-4], tokens[1].expand(3, -1, -1)], dim=1)))
    ours = embedded(backbone, images, tokens.numpy())
    assert least_cosine(ours, visual.ln_post(x[:, 0]) @ visual.proj) >= 0.9999


def test_neutral_text_tokens_change_nothing(tiny_clip):
    version = first_version(["open", "closed"], tiny_clip)
    backbone, tokens = version.backbone, version.state["neutral.text"].copy()
    tokens[0] += version.state["context"]
    inputs = pack_texts(backbone.architecture.text, [entry.tokens for entry in version.classes]) | prompt_inputs(
        tokens, 3, 1
    )
    reader = TorchReader(make_tower(backbone, load_weights(backbone), "text"), backbone, "text")
    (prompted,) = reader.run(inputs, ["embedding"])
    assert least_cosine(prompted, torch.tensor(version.own_head.weight)) >= 0.99999


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.9999), ("fp16", 0.99)])
@pytest.mark.parametrize("kind", KINDS)
def test_graphs_match_autograd_in_every_layer(tmp_path, kind, precision, least):
    backbone = obtain_backbone(str(KINDS[kind](tmp_path / "backbone")))
    recipe = Recipe(backbone, Choice("onnxruntime", precision, "cpu"), "learning", load_device_config("cpu"))
    (tmp_path / "built").mkdir()
    verdict = build(recipe, tmp_path / "built")
    assert verdict.failure is None
    assert min(verdict.cosines["embeddings"], verdict.cosines["gradients"]) >= least
    assert {path.name for path in tmp_path.glob("built/*.weights")} == {f"{tower}.weights" for tower in recipe.graphs}


@pytest.mark.parametrize("purpose", ["inference", "learning"])
def test_bf16_starts_after_the_early_layers_and_passes_the_check(tmp_path, tiny_clip, purpose):
    backbone = obtain_backbone(tiny_clip)
    weights = load_weights(backbone)
    own = make_tower(backbone, weights, "image", dtype=torch.bfloat16).weights
    assert {name.partition(".")[0] for name, tensor in own.items() if tensor.dtype == torch.bfloat16} == {"1", "2"}
    recipe = Recipe(backbone, Choice("torch", "bf16", "cpu"), purpose, load_device_config("cpu"))
    assert build(recipe, tmp_path).failure is None


@pytest.mark.parametrize(
    ("name", "size", "advice"),
    [
        ("ViT-B-16/openai", None, "ViT-B-16-quickgelu/openai"),
        ("ViT-B-32/nonsense", None, "laion2b"),
        (None, 30, "--image-size 32"),
    ],
)
def test_a_wrong_backbone_is_refused_with_the_right_one(tiny_dino, name, size, advice):
    with pytest.raises(EdgeFsdilError, match=advice):
        obtain_backbone(name or tiny_dino, size)


@pytest.mark.parametrize("size", [16, 40])
def test_pooled_patches_are_the_originals_own(tmp_path, size):
    from transformers import AutoModel

    backbone, images = (
        obtain_backbone(str(backbones.save_transformer(tmp_path, "dinov2", image_size=size))),
        pixels(size),
    )
    model = AutoModel.from_pretrained(tmp_path)
    states = model(normalized(images, backbone), output_hidden_states=True).hidden_states
    features, patches = reference_encoder(backbone).see(Prompts.none(backbone.architecture.image), images)
    tapped, blocks = (
        [model.layernorm(each[:, 1:]).detach().numpy() for each in states],
        standard_blocks(backbone.architecture),
    )
    assert patches == pytest.approx(tapped[1], abs=1e-4)
    for block, span in zip(blocks[:-1], spans_of(blocks), strict=False):
        pooled = cell_weights(size // 8) @ tapped[block.depth] if block.kind == "grid" else tapped[block.depth].max(1)
        assert features[:, span] == pytest.approx(normalize(pooled.reshape(3, -1)), abs=1e-5)


@pytest.mark.parametrize(("kind", "layers"), [("clip", 1), ("clip", 8), ("mean-pooled clip", 3)])
def test_every_graph_that_classifies_matches_pytorch(tmp_path, monkeypatch, kind, layers):
    monkeypatch.setattr("edge_fsdil.model.readout._CELL_CHANNELS", 12)  # which does not divide the width
    monkeypatch.setattr("edge_fsdil.model.readout._SIGNATURE_CHANNELS", 5)
    folder = KINDS[kind](tmp_path / "backbone", **{"layers": layers} if kind == "clip" else {})
    recipe = Recipe(
        obtain_backbone(str(folder)), Choice("onnxruntime", "fp32", "cpu"), "inference", load_device_config("cpu")
    )
    (tmp_path / "built").mkdir()
    verdict = build(recipe, tmp_path / "built")
    assert verdict.failure is None and min(verdict.cosines.values()) > 0.9999


@pytest.mark.parametrize("purpose", ["inference", "learning"])
def test_replayed_passes_follow_new_pictures_prompts_heads_and_shapes(tiny_clip, tmp_path, monkeypatch, purpose):
    fake_cuda_graphs.install(monkeypatch)
    recipe = Recipe(obtain_backbone(tiny_clip), REFERENCE, purpose, load_device_config("cpu"))
    engines = open_engines(recipe, tmp_path)
    for engine in engines.values():
        engine._runs._room = 2  # as on a GPU
    replays = fake_cuda_graphs.CUDAGraph.replays
    for _ in range(2):
        assert check_parity(recipe, engines, load_weights(recipe.backbone)).failure is None
    assert fake_cuda_graphs.CUDAGraph.replays >= replays + 16


def _spoiled(answers, features, patches, what):
    if what == "differences between states":  # each is still near enough to its own to pass alone
        features[:, -32:] += 0.4 * (np.roll(features[:, -32:], 1, axis=0) - features[:, -32:])
    elif what == "pooled patches":
        features[:, :32] *= -1
    elif what == "answers":
        answers[:, 2:5] = np.roll(answers[:, 2:5], 1, axis=1)
    return [answers, features, patches[:, ::-1] if what == "single patches" else patches]


@pytest.mark.parametrize("what", ["differences between states", "pooled patches", "single patches", "answers"])
def test_the_check_rejects_an_engine_whose_embeddings_are_close_enough(tiny_dino, what):
    backbone = obtain_backbone(tiny_dino)
    exact = TorchReader(make_tower(backbone, weights := load_weights(backbone), "image"), backbone, "whole")
    engine = SimpleNamespace(run=lambda *given: _spoiled(*exact.run(*given), what))
    recipe = Recipe(backbone, Choice("onnxruntime", "int8", "cpu"), "inference", load_device_config("cpu"))
    failure = check_parity(recipe, {"whole": engine}, weights).failure
    assert f"its {what} match" in failure and "its embeddings" not in failure
