"""Turns a model into a head, a body and a tail. Knows nothing of Flower."""

from flwr_split.cut.forms import describe_example
from flwr_split.cut.parts import Split, split
from flwr_split.cut.program import Form, Program, Variant

__all__ = ["Form", "Program", "Split", "Variant", "describe_example", "split"]
