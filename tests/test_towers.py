"""Our one tower against the publishers' own code, and the ONNX graphs against it."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import open_clip
import pytest
import torch

import backbones
from doubles import fake_cuda_graphs
from edge_fsdil import EdgeFsdilError
from edge_fsdil.engines import interface
from edge_fsdil.engines.build import build, check_parity
from edge_fsdil.engines.device_config import load_device_config
from edge_fsdil.engines.encoder import reference_encoder
from edge_fsdil.engines.interface import REFERENCE, Choice, Recipe
from edge_fsdil.engines.pytorch import TorchEngine, TorchLearner
from edge_fsdil.engines.table import build_files, open_engines
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.model.inputs import Prompts, pack_texts, prompt_inputs
from edge_fsdil.model.loading import load_weights, obtain_backbone
from edge_fsdil.model.readout import POOLS, cell_weights, tap_depths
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


def unprompted(backbone, images):
    shape, engine = backbone.architecture.image, TorchEngine(make_tower(backbone, load_weights(backbone), "image"))
    return Prompts.none(shape).embed(engine.embed, shape.layers, images)[0]


def least_cosine(ours, theirs):
    return torch.cosine_similarity(torch.tensor(ours), theirs.detach()).min()


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("kind", ["dinov2", "swiglu", "vit"])
def test_image_tower_equals_the_original(tmp_path, kind, size):
    from transformers import AutoModel

    backbone, images = obtain_backbone(str(KINDS[kind](tmp_path)), size), pixels(size)
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    theirs = AutoModel.from_pretrained(tmp_path)(normalized(images, backbone), **options).last_hidden_state[:, 0]
    assert least_cosine(unprompted(backbone, images), theirs) >= 0.9999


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
    assert least_cosine(unprompted(backbone, images), theirs) >= 0.9999


def test_both_towers_equal_open_clip(tiny_clip):
    names = ["cat", "a gate that is half open", "夜"]
    version, model, images = first_version(names, tiny_clip), open_clip.create_model(tiny_clip).eval(), pixels(32)
    assert (
        least_cosine(unprompted(version.backbone, images), model.encode_image(normalized(images, version.backbone)))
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
    engine = TorchEngine(make_tower(backbone, load_weights(backbone), "image"))
    ours = engine.embed({"image": images, **prompt_inputs(tokens.numpy(), 3, 3)})
    assert least_cosine(ours, visual.ln_post(x[:, 0]) @ visual.proj) >= 0.9999


def test_neutral_text_tokens_change_nothing(tiny_clip):
    version = first_version(["open", "closed"], tiny_clip)
    backbone, tokens = version.backbone, version.state["neutral.text"].copy()
    tokens[0] += version.state["context"]
    inputs = pack_texts(backbone.architecture.text, [entry.tokens for entry in version.classes]) | prompt_inputs(
        tokens, 3, 1
    )
    prompted = TorchEngine(make_tower(backbone, load_weights(backbone), "text")).embed(inputs)
    assert least_cosine(prompted, torch.tensor(version.own_head.weight)) >= 0.99999


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.9999), ("fp16", 0.99)])
@pytest.mark.parametrize("kind", KINDS)
def test_graphs_match_autograd_in_every_layer(tmp_path, kind, precision, least):
    backbone = obtain_backbone(str(KINDS[kind](tmp_path / "backbone")))
    recipe = Recipe(backbone, Choice("onnxruntime", precision, "cpu"), "learning", load_device_config("cpu"))
    (tmp_path / "built").mkdir()
    verdict = build(recipe, load_weights(backbone), tmp_path / "built")
    assert verdict.failure is None
    assert min(verdict.cosines["embeddings"], verdict.cosines["gradients"]) >= least
    assert {name for name in verdict.files if name.endswith(".weights")} == {
        f"{tower}.weights" for tower in recipe.towers
    }


@pytest.mark.parametrize("purpose", ["inference", "learning"])
def test_bf16_starts_after_the_early_layers_and_passes_the_check(tmp_path, tiny_clip, purpose):
    backbone = obtain_backbone(tiny_clip)
    weights = load_weights(backbone)
    own = make_tower(backbone, weights, "image", dtype=torch.bfloat16).weights
    assert {name.partition(".")[0] for name, tensor in own.items() if tensor.dtype == torch.bfloat16} == {"1", "2"}
    recipe = Recipe(backbone, Choice("torch", "bf16", "cpu"), purpose, load_device_config("cpu"))
    assert build(recipe, weights, tmp_path).failure is None


@pytest.mark.parametrize("kind", ["swiglu", "clip"])
def test_int8_is_close_and_ignores_its_batch(tmp_path, kind):
    backbone = obtain_backbone(str(KINDS[kind](tmp_path / "backbone")))
    recipe = Recipe(backbone, Choice("onnxruntime", "int8", "cpu"), "inference", load_device_config("cpu"))
    (tmp_path / "built").mkdir()
    assert build(recipe, load_weights(backbone), tmp_path / "built").embedding_cosine >= 0.98
    engine, prompts = open_engines(recipe, tmp_path / "built")["image"], Prompts.none(backbone.architecture.image)
    together, alone = (prompts.embed(engine.embed, 3, images)[0] for images in (pixels(32), pixels(32)[:1]))
    assert np.array_equal(together[0], alone[0])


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
    outputs, _ = Prompts.none(backbone.architecture.image).read(reference_encoder(backbone).read, 3, images)
    for tap, depth in enumerate(tap_depths(3)):
        patches = model.layernorm(states[depth][:, 1:]).detach().numpy()
        assert outputs.pooled[:, tap, :-1] == pytest.approx(cell_weights(size // 8) @ patches, abs=1e-4)
        assert outputs.pooled[:, tap, -1] == pytest.approx(patches.max(axis=1), abs=1e-4)
        assert outputs.patches[:, tap] == pytest.approx(patches, abs=1e-4)


@pytest.mark.parametrize("kind", ["clip", "mean-pooled clip"])
@pytest.mark.parametrize("taps", [(1, 2, 3), (2,)])
def test_every_engine_stops_early_and_the_export_is_one_graph(tmp_path, monkeypatch, kind, taps):
    for module in ("engines.interface", "model.onnx_files", "model.tower"):
        monkeypatch.setattr(f"edge_fsdil.{module}.tap_depths", lambda layers: taps)
    monkeypatch.setattr("edge_fsdil.model.readout._CELL_CHANNELS", 12)  # which does not divide the width
    backbone, config = obtain_backbone(str(KINDS[kind](tmp_path / "backbone"))), load_device_config("cpu")
    inputs = {"image": pixels(32), **prompt_inputs(np.random.default_rng(0).normal(size=(3, 2, 4, 32)), 3, 3)}
    inputs["gates"][0] = inputs["gates"][1, 0] = 0  # no prompts; prompts from the second layer on
    embeddings = make_tower(backbone, load_weights(backbone), "image")({k: torch.tensor(v) for k, v in inputs.items()})
    whole = reference_encoder(backbone).read(inputs)
    assert whole.pooled.shape == (3, len(taps), POOLS, 32) and whole.patches.shape == (3, len(taps[:2]), 16, 12)
    for engine, purpose in [("torch", "inference"), ("onnxruntime", "inference"), ("onnxruntime", "export")]:
        recipe, folder = Recipe(backbone, Choice(engine, "fp32", "cpu"), purpose, config), tmp_path / engine / purpose
        folder.mkdir(parents=True)
        build_files(recipe, load_weights(backbone), folder)
        reader = open_engines(recipe, folder)["image"]
        assert reader.embed(inputs) == pytest.approx(embeddings.numpy(), abs=1e-5)
        for count, depth in [*enumerate(taps[:-1] if purpose == "inference" else (), 1), (len(taps), 3)]:
            outputs = reader.read(inputs, depth)
            assert outputs.pooled == pytest.approx(whole.pooled[:, :count], abs=1e-4)
            assert outputs.patches == pytest.approx(whole.patches[:, :count], abs=1e-4)
            assert (outputs.embedding is None) == (depth < 3)
    names = [output.name for output in onnx.load(folder / "image.onnx").graph.output]
    assert names == ["embedding", "pooled", "patches"]


@pytest.mark.parametrize(("purpose", "kind"), [("export", TorchEngine), ("learning", TorchLearner)])
def test_replayed_passes_follow_new_pictures_prompts_and_shapes(tiny_clip, monkeypatch, purpose, kind):
    fake_cuda_graphs.install(monkeypatch)
    backbone = obtain_backbone(tiny_clip)
    recipe, weights = Recipe(backbone, REFERENCE, purpose, load_device_config("cpu")), load_weights(backbone)
    engines = {tower: kind(make_tower(backbone, weights, tower)) for tower in recipe.towers}
    for engine in engines.values():
        engine._passes._room = 2  # as on a GPU; further shapes run plainly
    replays = fake_cuda_graphs.CUDAGraph.replays
    assert check_parity(recipe, engines, weights).failure is None
    assert fake_cuda_graphs.CUDAGraph.replays >= replays + 8


@pytest.mark.parametrize(
    ("spoil", "what"),
    [
        (
            lambda outputs: outputs._replace(embedding=np.roll(outputs.embedding, 1, axis=0)),
            "differences between states",
        ),
        (lambda outputs: outputs._replace(pooled=outputs.pooled[:, :, ::-1]), "pooled patches"),
        (lambda outputs: outputs._replace(patches=outputs.patches[:, :, ::-1]), "single patches"),
    ],
)
def test_the_check_rejects_an_engine_whose_embeddings_are_close_enough(tiny_dino, monkeypatch, spoil, what):
    """The first mixes up three states of one scene, each of which is near enough to the others to pass alone."""
    backbone = obtain_backbone(tiny_dino)
    engine, weights = TorchEngine(make_tower(backbone, load_weights(backbone), "image")), load_weights(backbone)
    read = engine.read
    monkeypatch.setattr(
        engine, "read", lambda inputs: spoil(read(inputs)) if len(inputs["image"]) != 2 else read(inputs)
    )
    recipe = Recipe(backbone, Choice("onnxruntime", "int8", "cpu"), "inference", load_device_config("cpu"))
    failure = check_parity(recipe, {"image": engine}, weights).failure
    assert f"its {what} match" in failure and "its embeddings" not in failure


@pytest.mark.parametrize(("seconds", "best"), [(lambda n: n, 1), (lambda n: max(n, 4), 4), (lambda n: 1, 8)])
def test_the_batch_grows_while_it_pays_and_never_past_the_chunk(tiny_dino, monkeypatch, seconds, best):
    clock = [0.0]
    reader = SimpleNamespace(
        is_one_by_one=False, read=lambda inputs: clock.append(clock[-1] + seconds(len(inputs["image"])))
    )
    monkeypatch.setattr(interface, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    recipe = Recipe(obtain_backbone(tiny_dino), REFERENCE, "inference", load_device_config("cpu"))
    assert interface.best_batch_size(recipe, reader) == best
