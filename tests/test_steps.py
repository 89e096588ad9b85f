"""A learning step: its gradients, what is done with them, and that it stays on its device."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import tomlkit
import torch
import torch.nn.functional as F

from edge_fsdil.engines.hardware import load_device_config
from edge_fsdil.engines.interface import REFERENCE, Recipe, Verdict
from edge_fsdil.engines.pytorch import TorchGradientPass
from edge_fsdil.engines.selection import Towers, select
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.model.inputs import pack_texts
from edge_fsdil.model.loading import load_weights
from edge_fsdil.model.tower import MASK_ALIGNMENT, make_tower
from edge_fsdil.prompts.methods import Settings, Task
from edge_fsdil.prompts.pgo_ben import PgoBen, PromptModel, average_shares, stacked, starting_state, stored
from edge_fsdil.prompts.vprompt import VPrompt
from edge_fsdil.workbench.shots import Shots
from pictures import CLASSES, picture, shots


@pytest.fixture(scope="module")
def clip(tiny_clip):
    return first_version(CLASSES, tiny_clip)


def task_on(version, device="cpu", dtype=torch.float32, progress=lambda *_: None, **settings):
    backbone, weights = version.backbone, load_weights(version.backbone)
    opened = {
        tower: TorchGradientPass(make_tower(backbone, weights, tower, device, dtype)) for tower in ("image", "text")
    }
    towers = Towers(Recipe(backbone, REFERENCE, "learning", load_device_config("cpu")), Verdict(None), opened)
    bench = SimpleNamespace(towers=lambda *_: towers, progress=progress)
    return Task(version, Shots(version, shots("day", 2)), None, Settings(**settings), bench)


@pytest.mark.parametrize(
    ("direction", "classes"), [("vision-to-text", 20), ("text-to-vision", 20), ("none", 20), ("vision-to-text", 2)]
)
def test_gradients_through_chunked_engines_equal_one_autograd_pass(tmp_path, tiny_clip, direction, classes):
    names = [f"a long name of class number {number}" for number in range(classes)]
    version = first_version(names, tiny_clip)
    lesson = Shots(
        version, {name: [picture("red", seed=seed) for seed in range(5)[at::classes]] for at, name in enumerate(names)}
    )
    state = starting_state(Task(version, lesson, None, Settings(direction=direction, depth=2), None))
    small = msgspec.structs.replace(load_device_config("cpu"), image_chunk=2, text_chunk_tokens=80)
    (tmp_path / "small.toml").write_bytes(tomlkit.dumps(msgspec.to_builtins(small)).encode())
    engine = EngineSettings("onnxruntime", "fp32", str(tmp_path / "small.toml"))
    model = PromptModel(version, state, select(version.backbone, "learning", engine))
    images, labels = torch.tensor(lesson.batch(range(5))), torch.tensor(lesson.labels)

    def losses(logits, part):
        return [F.cross_entropy(logits, labels[part], reduction="sum"), (logits.log_softmax(-1) ** 2).sum()]

    def embed(tower, inputs, tokens, batch):
        prompts, gates = F.pad(tokens, (0, 0, 0, 0, 0, 1)), torch.tensor([1.0, 1, 0])[:, None].expand(batch, 3, 4)
        tensors = {name: torch.as_tensor(array) for name, array in inputs.items()}
        frozen = make_tower(version.backbone, load_weights(version.backbone), tower)
        return frozen(tensors | {"prompts": prompts.expand(batch, -1, -1, -1), "gates": gates})

    texts = pack_texts(version.backbone.architecture.text, [entry.tokens for entry in version.classes])
    logits = (
        embed("image", {"image": images}, model._tokens("vision"), 5) @ embed("text", texts, model._class_source(), 1).T
    )
    whole = losses(version.backbone.architecture.logit_scale * logits, slice(None))
    for found, loss in zip(model.gradients(images, losses), whole, strict=True):
        expected = torch.autograd.grad(loss, list(model.parameters.values()), retain_graph=True)
        for ours, theirs in zip(found.values(), expected, strict=True):
            assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def test_the_tasks_gradient_is_the_one_that_is_projected_for_each_stored_parameter(clip):
    """One plain step moves each parameter along the cross-entropy's gradient, less what fights the divergence's."""
    plain = {"momentum": 0, "weight_decay": 0, "clip": 0, "average": "none", "learning_rate": 1}
    task = task_on(clip, epochs=1, batch=6, start="random", **plain)
    method, seen = PgoBen(task), []
    images, labels = torch.tensor(task.lesson.batch(range(6))), torch.tensor(task.lesson.labels)
    teacher = PromptModel(clip, clip.state, task.bench.towers()).frozen()(images).softmax(-1)

    def losses(logits, part):
        return [F.cross_entropy(logits, labels), F.kl_div(logits.log_softmax(-1), teacher, reduction="batchmean")]

    gradients, knowledge = map(stored, method.model.gradients(images, losses))
    moved = method.train().state
    for name, g in gradients.items():
        k = knowledge[name]
        seen.append(np.vdot(g, k) < 0)
        expected = g - min(np.vdot(g, k), 0) / np.vdot(k, k) * k
        assert np.linalg.norm(method.start[name] - moved[name] - expected) <= 1e-3 * np.linalg.norm(g)
    assert any(seen)


def test_the_beta_average_is_what_is_deployed(clip):
    path = []
    task = task_on(clip, progress=lambda *_: path.append(theta["vision"].detach().numpy().copy()), epochs=3)
    method = PgoBen(task)
    theta = method.model.parameters
    trained, expected = method.train(), path[0]
    for tokens, share in zip(path[1:], average_shares(6, Settings(beta=0.5)), strict=True):
        expected = expected + share * (tokens - expected)
    assert np.abs(expected - path[-1]).max() > 1e-4
    assert stacked(trained.state, "cpu")["vision"].numpy() == pytest.approx(expected, abs=1e-6)
    assert trained.prompts.tokens == pytest.approx(expected * trained.state["scale.vision"][:, None, None], abs=1e-5)


class FinishedError(Exception):
    pass


@pytest.mark.parametrize("method", [PgoBen, VPrompt])
def test_steps_stay_on_the_device_and_every_fp16_mask_is_aligned(clip, monkeypatch, method):
    """PyTorch's meta device holds no values, so reading one back, or mixing in a tensor of the host, raises."""
    masks, attend = [], F.scaled_dot_product_attention

    def spy(query, key, value, mask, scale):
        masks.append(mask)
        return attend(query, key, value, mask, scale=scale)

    def progress(stage, done, total):
        if done == total:
            raise FinishedError
        if done == 2:  # both views have been sent
            for upload in ("tensor", "from_numpy", "as_tensor"):
                monkeypatch.delattr(torch, upload)
            masks.append("later")

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with pytest.raises(FinishedError):
        method(task_on(clip, "meta", torch.float16, progress, epochs=3, batch=6, views=2)).train()
    assert None in masks[masks.index("later") :]  # no slot of a picture is hidden while it learns
    given = [mask for mask in masks if isinstance(mask, torch.Tensor)]
    assert given and all(mask.dtype == torch.float16 for mask in given)
    assert all(size % MASK_ALIGNMENT == 0 for mask in given for size in (mask.storage_offset(), *mask.stride()[:-1]))
