"""What defines each of the paper's comparisons, on the tiny towers."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from edge_fsdil.engines.encoder import reference_encoder
from edge_fsdil.engines.hardware import load_device_config
from edge_fsdil.engines.interface import REFERENCE, Choice, Recipe
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.learning.next_version import Learning
from edge_fsdil.measure.evaluate.comparison import FrozenTowers
from edge_fsdil.measure.evaluate.methods import COMPARISONS
from edge_fsdil.measure.evaluate.published import k_means, overlap
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench, no_progress
from pictures import CLASSES, shots

PAPERS = ["l2p", "dualprompt", "s-prompt", "cp-prompt", "coda-prompt", "inflora", "dytox"]


@pytest.fixture(scope="module")
def first(tiny_clip):
    return first_version(CLASSES, tiny_clip)


def one_thread():
    return load_device_config(os.environ["EDGE_FSDIL_DEVICE_CONFIG"])


def towers_of(version, choice=REFERENCE):
    return FrozenTowers(version, Recipe(version.backbone, choice, "learning", one_thread()))


@pytest.fixture(scope="module")
def towers(first):
    return towers_of(first)


@pytest.fixture(scope="module")
def lessons(first):
    return [Shots(first, shots(domain, 2)) for domain in ("day", "night")]


@pytest.fixture(scope="module")
def images(lessons):
    """The day's six, and then the night's."""
    return torch.tensor(np.concatenate([lesson.batch(range(6)) for lesson in lessons]))


def started(name, towers, **settings):
    torch.manual_seed(0)
    chosen = Settings().changed({"epochs": 2, "augment": False} | settings)
    method = COMPARISONS[name](lambda: towers, chosen, list(CLASSES), 2, no_progress)
    method.start()
    return method


def test_the_plain_towers_are_the_products(first, towers, images):
    expected = reference_encoder(first.backbone).see(first.prompts, images.numpy())[0][:, first.spans[-1]]
    assert np.allclose(towers.embed(images), expected, atol=1e-5)
    assert np.allclose(towers.logit_scale * towers.zero_shot, first.own_head.weight, atol=1e-4)
    assert towers.patches(images).shape == (12, 16, 32)


def test_a_prefix_joins_the_keys_and_values_and_is_no_query(towers, images):
    """Copies of every token leave a softmax average as it is. Other values, or another layer's copies, do not."""
    tokens = towers.attention_inputs(images[:1])
    twins = [torch.stack([own, own]) for own in tokens]
    plain = towers.embed(images[:1])
    assert torch.allclose(towers.embed(images[:1], prefixes=twins), plain, atol=1e-5)
    for other in ([torch.stack([tokens[0], tokens[0].roll(1, 0)])], twins[::-1]):
        assert not torch.allclose(towers.embed(images[:1], prefixes=other), plain, atol=1e-3)


@pytest.mark.parametrize("name", PAPERS)
def test_it_learns_its_shots_in_sixteen_bits_and_without_text(name, tiny_dino):
    version = first_version(CLASSES, tiny_dino)
    method = started(name, towers_of(version, Choice("torch", "bf16", "cpu")), epochs=20, batch=6, learning_rate=0.01)
    method.learn(lesson := Shots(version, shots("day", 2)))
    assert method.predict(lesson.pictures) == lesson.labels.tolist()


def test_l2p_trains_only_the_nearest_prompts_and_draws_their_keys_near(towers, lessons, images):
    method = started("l2p", towers, batch=6, epochs=1)
    pool, (cosines, chosen) = method.pool.detach().clone(), method.nearest(images[:6])
    method.learn(lessons[0])
    assert (method.pool != pool).flatten(1).any(dim=1).nonzero()[:, 0].tolist() == chosen.unique().tolist()
    assert chosen.shape == (6, 4) and method.nearest(images[:6])[0].mean() > cosines.mean()


def test_dualprompt_shares_one_prefix_and_freezes_each_expert(towers, lessons, images):
    method = started("dualprompt", towers)
    method.learn(lessons[0])
    expert, general = method.experts[0][0].detach().clone(), method.general[0].detach().clone()
    method.learn(lessons[1])
    assert torch.equal(method.experts[0][0], expert) and not torch.equal(method.general[0], general)
    key = method.keys[1].clone().requires_grad_()
    (1 - F.cosine_similarity(method.query(images[6:]), key[None])).sum().backward()
    assert key.grad.norm() < 1e-4  # the matching loss is at its least
    chosen = (method.query(images) @ torch.stack(method.keys).T).argmax(dim=1)
    each = torch.stack([method.logits_with(images, expert) for expert in method.experts])
    assert set(chosen.tolist()) == {0, 1} and torch.allclose(method.logits(images), each[chosen, range(12)], atol=1e-3)


@pytest.mark.parametrize("name", ["s-prompt", "cp-prompt"])
def test_a_picture_that_finds_its_own_stage_is_answered_as_it_was_then(name, towers, lessons, images):
    method = started(name, towers)
    method.learn(lessons[0])
    day, night = method.logits(images).detach().split(6)
    method.learn(lessons[1])
    assert torch.allclose(method.logits(images)[:6], day, atol=1e-3)
    assert not torch.allclose(method.logits(images)[6:], night, atol=1e-3)


def test_only_cp_prompt_inherits_a_prompt_and_has_prefixes(towers, lessons):
    for name, inherits, prefixes in (("cp-prompt", True, 3), ("s-prompt", False, 0)):
        method = started(name, towers, learning_rate=1e-9, epochs=1)
        for lesson in lessons:
            method.learn(lesson)
        day, night = method.experts
        assert torch.allclose(day.prompt, night.prompt, atol=1e-5) == inherits and len(night.prefixes) == prefixes
        assert all(own.grad.any() for own in (night.prompt, *night.head.parameters, *night.prefixes))


def test_k_means():
    points = torch.tensor([[0.0], [2], [100], [104]])
    assert sorted(k_means(points, 2)[:, 0].tolist()) == [1, 102]
    assert sorted(k_means(points[[0, 0, 1]], 5)[:, 0].tolist()) == [0, 0, 2]


def test_coda_prompt_sums_components_by_attended_cosines_and_freezes_the_old(towers, lessons, images):
    method = started("coda-prompt", towers, pool=4, start="random")
    method.learn(lessons[0])
    old = [own.detach().clone() for own in method.components()]
    method.learn(lessons[1])
    (prompts, keys, attention), query = method.components(), method.query(images[:1])[0]
    assert all(torch.equal(now[:, :2], then) for now, then in zip(method.components(), old, strict=True))
    attended = [query * attention[1, m] for m in range(4)]
    expected = sum(
        own @ keys[1, m] / (own.norm() * keys[1, m].norm()) * prompts[1, m] for m, own in enumerate(attended)
    )
    assert torch.allclose(method.prefixes(query[None])[0, 1].flatten(), expected, atol=1e-6)
    assert overlap(torch.eye(3)[None]) == 0 and overlap(torch.eye(2)[None, [0, 0]]) == 0.5


def test_inflora_changes_nothing_within_the_space_of_earlier_inputs(towers, lessons, images):
    method = started("inflora", towers, learning_rate=0.01)
    method.learn(lessons[0])
    inputs = towers.attention_inputs(images[:6], method.adapter).detach()
    outside = inputs @ method.free
    shares = outside.square().sum(dim=(1, 2)) / inputs.square().sum(dim=(1, 2))
    assert ((shares > 0.01) & (shares <= 0.025)).all()  # ε is 0.975 after one of two stages
    before = [method.adapter(1, 0, part[1]) for part in (inputs - outside, outside)]
    method.stage = 1
    method.learn(lessons[1])
    assert torch.allclose(method.adapter(1, 0, (inputs - outside)[1]), before[0], atol=1e-4)
    assert not torch.allclose(method.adapter(1, 0, outside[1]), before[1], atol=1e-3)


def test_dytox_adds_a_token_and_a_head_and_trains_the_shared_block(towers, lessons, images):
    method = started("dytox", towers)
    method.learn(lessons[0])
    token, head, block = method.tokens[0].detach().clone(), copy.deepcopy(method.heads[0]), copy.deepcopy(method.block)
    method.learn(lessons[1])
    assert torch.equal(method.tokens[0], token) and torch.equal(method.heads[0][1].weight, head[1].weight)
    patches = towers.patches(images)
    alone = method.block(token[None], patches)[:, 0]
    assert torch.allclose(method.block(torch.stack(method.tokens), patches)[:, 0], alone, atol=1e-5)
    assert not torch.allclose(block(token[None], patches)[:, 0], alone, atol=1e-3)
    assert torch.allclose(method.logits(images), method.each_head(method.block, patches).mean(dim=1), atol=1e-5)


@pytest.mark.parametrize(("length", "direction"), [(2, "vision-to-text"), (7, "vision-to-text"), (7, "none")])
def test_pgo_bens_prompt_length(first, lessons, length, direction):
    bench = Workbench(reference_encoder(first.backbone, os.environ["EDGE_FSDIL_DEVICE_CONFIG"]))
    settings = Settings(epochs=1, prompt_length=length, direction=direction)
    day = Learning(first, "day", lessons[0], settings, bench).by("pgo-ben").draft
    night = Learning(day, "night", lessons[1], Settings(epochs=1), bench).by("pgo-ben").draft
    assert night.prompts.tokens.shape == (3, length, 32)
    assert (night.prompts.tokens != day.prompts.tokens).any(axis=-1).all()
