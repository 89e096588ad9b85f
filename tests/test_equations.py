"""The projection, the Beta average and the metrics, against values worked out from the paper's equations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edge_fsdil.measure.evaluate import protocol as metrics
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.prompts.pgo_ben import average_shares, clipped, project

vectors = st.lists(st.floats(-100, 100, width=32), min_size=5, max_size=5).map(
    lambda v: torch.tensor(v, dtype=torch.float64)
)


@pytest.mark.parametrize(
    ("task", "knowledge", "expected"),
    [
        ([1, -2], [0, 1], [1, 0]),
        ([3, -4], [1, 2], [4, -2]),  # g·k = −5 and ‖k‖² = 5, so g + k
        ([3, 4], [1, 2], [3, 4]),
        ([3, -4], [0, 0], [3, -4]),
        ([3, -4], [1e-9, 2e-9], [3, -4]),  # the first step's rounding noise
    ],
)
def test_projection(task, knowledge, expected):
    """Beside another parameter, whose agreement must not count for it."""
    both = project(torch.tensor([task, [50.0, 50]]), torch.tensor([knowledge, [50.0, 50]]))
    assert both.flatten().tolist() == pytest.approx([*expected, 50, 50])


@pytest.mark.parametrize(
    ("angle", "expected"), [(45, [0, 0, 0]), (90, [1, 0, 0]), (110, [1, -1, 0]), (180, [1, -1, -9])]
)
def test_the_conflict_angle(angle, expected):
    """Gradients at 76°, 104° and 156° from the knowledge."""
    projected = project(torch.tensor([[1.0, 4], [-1, 4], [-9, 4]]), torch.tensor([[2.0, 0]] * 3), angle)
    assert projected.tolist() == [[along, 4] for along in expected]


def test_each_layers_direction_is_clipped_by_its_own_tokens():
    tokens, direction = torch.tensor([[[3.0, 4]], [[30, 40]], [[0, 0]]]), torch.tensor([[[0.0, 20]]] * 3)
    assert clipped(direction, tokens, 2)[:, 0, 1].tolist() == [10, 20, 20]
    assert torch.equal(clipped(direction, tokens, 0), direction)


@given(vectors, vectors)
def test_a_projected_gradient_never_fights_knowledge_and_never_grows(task, knowledge):
    projected = project(task[None], knowledge[None])[0]
    assert projected.norm() <= task.norm() * (1 + 1e-9)
    assert projected @ task >= -1e-9
    if knowledge.norm() > 1e-3 * task.norm():
        assert projected @ knowledge >= -1e-9


def averaged(values, **settings):
    """Equation 5. test_steps.py shows that training does the same."""
    average, shares = values[0], average_shares(len(values) - 1, Settings(**settings))
    for value, share in zip(values[1:], shares, strict=True):
        average += share * (value - average)
    return average


def test_beta_average():
    # T = 2 gives x = 1/6, 1/2 and 5/6, so α = 6/(π√5), 2/π and 6/(π√5).
    edge, middle = 6 / math.sqrt(5), 2
    average = averaged([0, 1, 10], beta=0.5)
    assert average == pytest.approx((middle + 10 * edge) / (2 * edge + middle))
    assert average == pytest.approx(3.91401, abs=1e-5)


@given(st.lists(st.floats(-10, 10), min_size=2, max_size=40), st.floats(0.1, 5))
def test_the_running_average_is_the_density_weighted_mean(values, beta):
    places = (torch.arange(len(values), dtype=torch.float64) + 0.5) / len(values)
    shape = torch.tensor(beta, dtype=torch.float64)
    weights = torch.distributions.Beta(shape, shape).log_prob(places).exp()
    expected = (weights * torch.tensor(values, dtype=torch.float64)).sum() / weights.sum()
    assert averaged(values, beta=beta) == pytest.approx(expected.item(), abs=1e-9)


def test_the_ablations_of_the_average():
    assert averaged([0, 1, 10], average="none") == 10
    assert averaged([0, 1, 10], average="ema", ema_decay=0.5) == 5.25


TABLE_19C = [
    [98.8],
    [96.15, 79.62],
    [90.7, 84.37, 64.03],
    [85.6, 86.0, 64.42, 80.25],
    [90.45, 86.12, 56.51, 70.5, 61.44],
]
TABLE_19D = [
    [98.95],
    [95.35, 90.5],
    [86.55, 83.12, 63.06],
    [87.95, 87.12, 62.43, 81.5],
    [82.5, 82.87, 65.87, 74.25, 54.21],
]


@pytest.mark.parametrize(("matrix", "aa", "fa"), [(TABLE_19C, 83.69, 76.80), (TABLE_19D, 84.23, 77.71)])
def test_metrics_reproduce_the_papers_table_19(matrix, aa, fa):
    assert round(metrics.average_accuracy(matrix), 2) == aa
    assert round(metrics.retained_accuracy(matrix), 2) == fa


def test_forgetting_is_the_fall_from_each_stages_best():
    assert metrics.forgetting([[90], [95, 80], [70, 75, 60]]) == 15
    assert metrics.forgetting([[90]]) is metrics.retained_accuracy([[90]]) is None
