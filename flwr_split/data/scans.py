"""Decodes one image or NIfTI volume into the shape that a model takes."""

import math
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from flwr_split.errors import require

MAX_VOXELS = 2**29
_MOST_FRAMES = 4

Window = tuple[float, float] | None
File = Path | IO[bytes]


class Images:
    """Pictures, through Pillow. They become uint8, in grey or in colour."""

    kind = "images"
    suffixes: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm")
    dtype: type = np.uint8
    sides, longest_side = 2, 224

    def shape(self, file: File) -> tuple[int, ...]:
        """Return the channels and sides, from the header alone."""
        with self._open(file) as image:
            grey = image.mode[0] in "1LIF"
            return (1 if grey else 3, image.height, image.width)

    def decode(self, file: File, shape: list[int], window: Window) -> NDArray[Any]:
        """Return the pixels, upright and with channels first."""
        with self._open(file) as image:
            require("PIL.ImageOps", "data").exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                if window is None:
                    raise ValueError(
                        "it has more than 8 bits a pixel, so set the values that are black and "
                        'white, as in window="0:4095"'
                    )
                pixels = _windowed(np.nan_to_num(np.asarray(image, np.float32)), window) * 255
                image = require("PIL.Image", "data").fromarray(pixels.round().astype(np.uint8))
            image = image.convert("L" if shape[0] == 1 else "RGB").resize((shape[2], shape[1]))
            return np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)

    def _open(self, file: File) -> Any:
        image = require("PIL.Image", "data").open(file)
        if image.format == "TIFF" and image.n_frames > 1:
            image.close()
            raise ValueError("it has several pages, so save one, or the stack as NIfTI")
        return image


class Volumes(Images):
    """NIfTI files, through NiBabel. Their axes run to the right, the front and the top (RAS)."""

    kind = "volumes"
    suffixes = (".nii", ".nii.gz")
    dtype = np.float32
    sides, longest_side = 3, 64

    def shape(self, file: File) -> tuple[int, ...]:
        """Return the frames and sides, from the header alone."""
        image, axes = self._open(file)
        return (math.prod(image.shape[3:]), *(image.shape[i] for i in axes[:, 0].argsort()))

    def decode(self, file: File, shape: list[int], window: Window) -> NDArray[Any]:
        """Return the voxels, windowed or else standardized, with frames as channels."""
        image, axes = self._open(file)
        voxels = np.asarray(image.dataobj, np.float32).reshape(*image.shape[:3], -1)
        if voxels.shape[3] != shape[0]:
            raise ValueError(f"it has {voxels.shape[3]} frame(s), and the model takes {shape[0]}")
        if np.isinf(voxels).any():
            raise ValueError("it has infinite values")
        np.nan_to_num(voxels, copy=False)  # Masked scans have NaN for their background.
        if window:
            voxels = _windowed(voxels, window)
        # Resizing first spares turning the full-size array, whose fastest axis is the first.
        sides = [shape[1 + int(axis)] for axis in axes[::-1, 0]]
        volume = torch.from_numpy(np.ascontiguousarray(voxels.T))[None]
        volume = F.interpolate(volume, list(map(min, sides, volume.shape[2:])), mode="area")
        small = F.interpolate(volume, sides, mode="trilinear")[0].numpy().T
        turned = require("nibabel", "data").apply_orientation(small, axes)
        turned = np.moveaxis(turned, -1, 0).astype(np.float64)
        if window:
            return turned
        spread = turned.std((1, 2, 3), keepdims=True)
        centred = turned - turned.mean((1, 2, 3), keepdims=True)
        return centred / np.where(spread > 1e-6 * np.abs(turned).max(), spread, np.inf)

    def _open(self, file: File) -> Any:
        nibabel = require("nibabel", "data")
        image = nibabel.load(file, mmap=False)
        if len(image.shape) < 3 or math.prod(image.shape[3:]) > _MOST_FRAMES:
            raise ValueError(f"its shape is {image.shape}, not 1 to {_MOST_FRAMES} volumes")
        if math.prod(image.shape) > MAX_VOXELS:
            raise ValueError(f"its shape is {image.shape}, over {MAX_VOXELS:,} voxels")
        if image.get_data_dtype().kind not in "iuf":
            raise ValueError("its voxels are not real numbers")
        axes = nibabel.io_orientation(image.affine)
        if not (image.header["sform_code"] or image.header["qform_code"]) or np.isnan(axes).any():
            raise ValueError("its header gives no orientation, so left and right are not known")
        return image, axes


def decoder_for(name: str) -> Images | None:
    """Return the decoder for a file's name, if there is one."""
    return next((kind for kind in DECODERS if name.lower().endswith(kind.suffixes)), None)


def _windowed(values: NDArray[Any], window: tuple[float, float]) -> NDArray[Any]:
    low, high = window
    return (values.clip(low, high) - low) / (high - low)


DECODERS = (Images(), Volumes())
