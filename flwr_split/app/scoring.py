"""Scores a model on held-out data, on the server or at a site."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from flwr_split.app.config import RunConfig
from flwr_split.app.task import Task
from flwr_split.body import mean_loss
from flwr_split.data import Samples
from flwr_split.report import scores_with_intervals

Report = dict[str, Any]
"""The sample count, and for each score its value with the two ends of its interval."""

COUNT = "num-examples"


@torch.no_grad()
def evaluate(
    model: Callable[[Tensor], Tensor],
    data: Samples,
    config: RunConfig,
    task: Task,
    server_round: int,
) -> Report:
    """Score a model that is in eval mode. Intervals are worked out in the last round only."""
    if not len(data):
        return {COUNT: 0}
    outputs = torch.cat([model(data.batch(rows)[0]) for rows in data.in_order()])
    outputs, labels = outputs.double().cpu(), data.labels.cpu()
    loss = mean_loss(task.loss, outputs, labels.double() if task.regression else labels)
    report: Report = {COUNT: len(data), "loss": [loss.item()] * 3}
    if not loss.isfinite():
        return report
    resamples = config.bootstrap if server_round == config.num_server_rounds else 0
    if resamples or importlib.util.find_spec("sklearn"):
        found = scores_with_intervals(outputs.numpy(), labels.numpy(), resamples, config.seed)
        return report | {name: list(values) for name, values in found.items()}
    # A small device can do without scikit-learn.
    score = (outputs - labels).abs() if task.regression else outputs.argmax(1) == labels
    return report | {"mae" if task.regression else "accuracy": [score.double().mean().item()] * 3}


def summarise(reports: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return each score that is not one class's, as a mean over the reports' samples."""
    reports = list(reports)
    names = dict.fromkeys(name for r in reports for name in r if name != COUNT and ":" not in name)
    means = {}
    for name in names:
        known = [report for report in reports if name in report]
        means[name] = sum(r[name][0] * r[COUNT] for r in known) / sum(r[COUNT] for r in known)
    return means


def as_table(report: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """Return a report as `evaluation.json` has it."""
    table: dict[str, Any] = {"samples": report[COUNT]}
    for key in (key for key in report if key != COUNT):
        (name, _, number), (value, low, high) = key.partition(":"), report[key]
        row = table
        if number:
            label = task.names[int(number)] if task.names else number
            row = table.setdefault("classes", {}).setdefault(label, {})
        row[name] = {"value": value} | ({"low": low, "high": high} if low < high else {})
    return table
