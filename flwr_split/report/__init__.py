"""Scores a model's outputs, and turns runs and comparisons into tables, figures and a page."""

from flwr_split.report.metrics import scores, scores_with_intervals
from flwr_split.report.results import Results, load
from flwr_split.report.writing import write_report

__all__ = ["Results", "load", "scores", "scores_with_intervals", "write_report"]
