"""Runs a body for its clients, on the server or in a simulation worker. Knows nothing of Flower."""

from flwr_split.body.losses import count_labels, mean_loss
from flwr_split.body.optimizers import OptimizerFactory, find_factory, name_factory
from flwr_split.body.private import PrivateSession, session_for
from flwr_split.body.session import Body, Session

__all__ = [
    "Body",
    "OptimizerFactory",
    "PrivateSession",
    "Session",
    "count_labels",
    "find_factory",
    "mean_loss",
    "name_factory",
    "session_for",
]
