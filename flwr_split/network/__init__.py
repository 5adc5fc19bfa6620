"""The simulated clock and the planner. Knows nothing of Flower."""
