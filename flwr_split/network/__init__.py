"""The simulated clock and the planner. Knows nothing of Flower."""

from flwr_split.network.planner import AutoCut, Plan, Planner
from flwr_split.network.profiles import Network, load_network

__all__ = ["AutoCut", "Network", "Plan", "Planner", "load_network"]
