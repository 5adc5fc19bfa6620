"""Turns a model into a head, a body and a tail. Knows nothing of Flower."""

from flwr_split.cut.parts import Split, split
from flwr_split.cut.planning import check_model, check_overlap, follow_plan, plan_cut
from flwr_split.cut.program import BodyCode, Form, Program

__all__ = [
    "BodyCode",
    "Form",
    "Program",
    "Split",
    "check_model",
    "check_overlap",
    "follow_plan",
    "plan_cut",
    "split",
]
