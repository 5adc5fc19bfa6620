"""The built-in models. Knows nothing of Flower."""

from flwr_split.nn.models import CNN, MLP, MODELS, BuiltIn

__all__ = ["CNN", "MLP", "MODELS", "BuiltIn"]
