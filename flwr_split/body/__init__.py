"""Runs a body for its clients, on the server or in a simulation worker. Knows nothing of Flower."""

from flwr_split.body.optimizers import OptimizerFactory, find_factory, name_factory
from flwr_split.body.session import LOSSES, Body, Session

__all__ = ["LOSSES", "Body", "OptimizerFactory", "Session", "find_factory", "name_factory"]
