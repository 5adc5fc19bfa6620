"""Tensor layers and the built-in models. Knows nothing of Flower."""

from flwr_split.nn.building import BuiltIn
from flwr_split.nn.models import (
    CNN,
    MLP,
    MODELS,
    VGG19,
    AlexNet3D,
    CTNet,
    LeNet3D,
    ResNet3D,
    ResNet18,
)
from flwr_split.nn.tensor_layers import TCL, TRL

__all__ = [
    "CNN",
    "MLP",
    "MODELS",
    "TCL",
    "TRL",
    "VGG19",
    "AlexNet3D",
    "BuiltIn",
    "CTNet",
    "LeNet3D",
    "ResNet3D",
    "ResNet18",
]
