"""The ServerApp's side of split learning: lanes, turns and aggregation."""

from flwr_split.server.aggregation import Aggregator
from flwr_split.server.engine import Engine, Outcome, Setup
from flwr_split.server.lanes import Lane
from flwr_split.server.roster import Client, Roster

__all__ = ["Aggregator", "Client", "Engine", "Lane", "Outcome", "Roster", "Setup"]
