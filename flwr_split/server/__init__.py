"""The ServerApp's side of split learning: lanes, turns, aggregation and checkpoints."""

from flwr_split.server.aggregation import Aggregator
from flwr_split.server.engine import Engine
from flwr_split.server.lanes import Lane
from flwr_split.server.roster import Client, Roster
from flwr_split.server.rounds import Outcome
from flwr_split.server.setup import Reach, Setup

__all__ = ["Aggregator", "Client", "Engine", "Lane", "Outcome", "Reach", "Roster", "Setup"]
