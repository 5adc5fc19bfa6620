"""The built-in Flower App, its run config and the in-process runtime."""
