"""The built-in models, among them those of the papers that flwr-split implements."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from flwr_split.nn.building import BuiltIn, ConvNet, Layers, Rescale


class MLP(BuiltIn):
    """Three linear layers with Leaky ReLU, for rows of numbers: the cholesterol regressor.

    The first is narrower than its input, because a wider one could be inverted exactly. It
    has no normalisation for `group_norm` to replace.
    """

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        regression: bool = False,
        *,
        group_norm: bool = False,
    ) -> None:
        features = math.prod(shape)
        narrow = max(1, min(features - 1, 128))
        layers: dict[str, nn.Module] = {
            "flatten": nn.Flatten(),
            "standardize": Rescale(features),
            "block1": nn.Sequential(nn.Linear(features, narrow), nn.LeakyReLU(0.2)),
            "block2": nn.Sequential(nn.Linear(narrow, 128), nn.LeakyReLU(0.2)),
        }
        super().__init__(layers, 128, outputs, regression)


class CNN(ConvNet):
    """Three small blocks: the traffic-sign network."""

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        return (make.block(width) for width in (16, 32, 64))


class CTNet(ConvNet):
    """Five blocks, the first without batch statistics: the multi-site CT network."""

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        yield nn.Sequential(make.conv(16, bias=True), make.pool(), nn.ReLU())
        yield from (make.block(width) for width in (32, 64, 128, 256))


class VGG19(ConvNet):
    """One convolution, then VGG19's sixteen, with BatchNorm: the multi-site X-ray network."""

    hidden_width = 512

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        yield nn.Sequential(make.conv(3, bias=True), nn.ReLU())
        for width, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
            yield nn.Sequential(*(make.block(width, pool=i == depth - 1) for i in range(depth)))


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, make: Layers, width: int, stride: int) -> None:
        super().__init__()
        before = make.shape
        self.main = nn.Sequential(
            make.block(width, stride=stride, pool=False), make.conv(width), make.norm()
        )
        self.shortcut = nn.Sequential()
        if stride > 1 or before[0] != width:
            make.channels, *make.sides = before
            self.shortcut = nn.Sequential(make.conv(width, 1, stride), make.norm())

    def forward(self, x: Tensor) -> Tensor:
        """Add the block's result to its input."""
        return (self.main(x) + self.shortcut(x)).relu()


class ResNet18(ConvNet):
    """ResNet-18. Images of up to 64 pixels a side get the 3x3 stem that is usual for CIFAR."""

    hidden_width = 0
    final_side = 1

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the stem and the four stages."""
        yield make.block(64, pool=False) if max(make.sides) <= 64 else make.block(64, 7, 2)
        for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
            yield nn.Sequential(Residual(make, width, stride), Residual(make, width, 1))


class LeNet3D(ConvNet):
    """Two blocks. The 3D models use GroupNorm, which suits small batches and private heads."""

    batch_norm = False

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        return (make.block(width) for width in (8, 16))


class AlexNet3D(ConvNet):
    """AlexNet's five convolutions, at a quarter of its widths."""

    batch_norm = False
    hidden_width = 256

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        yield make.block(16, 5, stride=2, pool=max(make.sides) > 64)
        for width, pool in ((48, True), (96, False), (64, False), (64, True)):
            yield make.block(width, pool=pool)


class ResNet3D(ConvNet):
    """A stem and four residual blocks."""

    batch_norm = False

    @staticmethod
    def blocks(make: Layers) -> Iterator[nn.Module]:
        """Yield the blocks."""
        yield make.block(16, 5, stride=2, pool=max(make.sides) > 64)
        yield from (Residual(make, w, s) for w, s in ((16, 1), (32, 2), (64, 2), (128, 1)))


_WITH_TENSOR_FORM = {"cnn": CNN, "lenet3d": LeNet3D, "alexnet3d": AlexNet3D, "resnet3d": ResNet3D}

MODELS: dict[str, Callable[..., BuiltIn]] = {
    "mlp": MLP,
    "ct-net": CTNet,
    "vgg19": VGG19,
    "resnet18": ResNet18,
    **_WITH_TENSOR_FORM,
    **{
        f"{name}-tensor": functools.partial(kind, tensor=True)
        for name, kind in _WITH_TENSOR_FORM.items()
    },
}
"""By the name in a run config. Each takes `shape`, `outputs`, `regression` and `group_norm`."""
