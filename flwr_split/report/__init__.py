"""Scores a model's outputs."""

from flwr_split.report.metrics import scores, scores_with_intervals

__all__ = ["scores", "scores_with_intervals"]
