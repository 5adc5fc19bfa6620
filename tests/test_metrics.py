"""Metrics against values worked out by hand."""

import math

import numpy as np
import pytest

from flwr_split.report import scores, scores_with_intervals


def test_classes():
    chance_of_1 = np.array([0.1, 0.6, 0.3, 0.4, 0.9])
    found = scores(np.log([1 - chance_of_1, chance_of_1]).T, [0, 0, 0, 1, 1])
    expected = {
        "accuracy": 3 / 5,
        "auc": 5 / 6,
        "precision:1": 1 / 2,
        "recall:0": 2 / 3,
        "f1": 7 / 12,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_what_is_undefined_is_left_out():
    assert "auc" not in scores([[1, 0], [0, 1]], [0, 0])
    assert "rmsle" not in scores([[1.0]], [[-1.0]])


def test_quantities():
    found = scores([[math.e - 1], [-5]], [[0.0], [0.0]])
    assert found["rmsle"] == pytest.approx(math.sqrt(1 / 2))
    assert found["mae"] == pytest.approx((math.e + 4) / 2)


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    labels = np.arange(400) % 2
    outputs = np.eye(2)[np.where(np.arange(400) < 320, labels, 1 - labels)]
    margin = 1.96 * math.sqrt(0.8 * 0.2 / 400)
    found = scores_with_intervals(outputs, labels, resamples=300)["accuracy"]
    assert found == pytest.approx((0.8, 0.8 - margin, 0.8 + margin), abs=0.008)
