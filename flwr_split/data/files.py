"""Inputs that are one file each, and the ways in which folders and tables name such files."""

import hashlib
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
import torch

from flwr_split.data.cells import SUFFIXES, Table
from flwr_split.data.dataset import Records
from flwr_split.data.given import Given
from flwr_split.data.labels import Labels
from flwr_split.data.patients import patients_in_folders, patients_in_names
from flwr_split.data.reading import Reading, split_of
from flwr_split.data.scans import DECODERS, File, Images, decoder_for
from flwr_split.data.schema import Cohort, Schema, some
from flwr_split.data.store import Store, Stored
from flwr_split.errors import ConfigError, SplitError

T = TypeVar("T")
_STORE_FORMAT = 1
_MOST_PIXELS = 2**24
_HUGGING_FACE = re.compile(
    r"(.*/)?(train[^/]*\.parquet|.*\.arrow|metadata\.jsonl)|.*/metadata\.csv"
)
_ANY_SUFFIX = tuple(suffix for decoder in DECODERS for suffix in decoder.suffixes)


@dataclass(frozen=True)
class Files:
    """Images or volumes, by their names under `root`, unless `opener` finds them elsewhere."""

    root: Path | str
    names: Sequence[str]
    decoder: Images
    reading: Reading
    opener: Callable[[int], File] | None = None

    @classmethod
    def under(cls, root: Path, names: Sequence[str], reading: Reading) -> "Files":
        """Return files of one kind."""
        kinds = {decoder_for(name): name for name in names}
        if len(kinds) > 1:
            raise ConfigError(
                f"{root} has both images and volumes ({some(kinds.values())}): keep one kind."
            )
        return cls(root, names, next(filter(None, kinds)), reading)

    def place(self, sample: int) -> str:
        """Say where a sample is."""
        return f"{self.root}/{self.names[sample]}"

    def describe(self, _: Cohort, given: Given) -> dict[str, Any]:
        """Return the shape: `size`, or else the median sides, up to a limit."""
        decoder, reading = self.decoder, self.reading
        shapes = np.array([self._with(n, decoder.shape) for n in range(len(self.names))])
        if decoder.kind == "volumes" and len(odd := np.flatnonzero(shapes[:, 0] != shapes[0, 0])):
            raise ConfigError(
                f"{self.place(odd[0])} has {shapes[odd[0], 0]} frame(s), but {self.names[0]} has "
                f"{shapes[0, 0]}: save the same frames of each scan."
            )
        sides = np.median(shapes[:, 1:], axis=0).astype(int).clip(max=decoder.longest_side).tolist()
        if reading.size:
            sides = [int(side) for side in reading.size.split("x")]
            sides *= decoder.sides if len(sides) == 1 else 1
            if len(sides) != decoder.sides:
                raise ConfigError(
                    f"size={reading.size!r} is not for {decoder.kind}: give {decoder.sides} sides."
                )
            if math.prod(sides) > _MOST_PIXELS:
                raise ConfigError(
                    f"size={reading.size!r} is over {_MOST_PIXELS:,} pixels: lower it."
                )
        channels = int(shapes[:, 0].max())
        # Hugging Face images of one shape are as good as an array, whose shape is public.
        like_an_array = self.opener and not reading.size and (shapes == shapes[0]).all()
        if given.dp and not like_an_array:
            channels = 3 if decoder.kind == "images" else channels
            if not reading.size:
                given.lacks("size", "x".join(["SIDE"] * decoder.sides))
        window = tuple(map(float, reading.window.split(":"))) if reading.window else None
        return {"kind": decoder.kind, "shape": [channels, *sides], "window": window}

    def encode(self, schema: Schema, _: list[str]) -> Stored:
        """Return the samples, which are decoded when they are first needed."""
        schema.require(self.decoder.kind, self.root)

        def decode(sample: int) -> Any:
            return self._with(sample, lambda f: self.decoder.decode(f, schema.shape, schema.window))

        count = len(self.names)
        blank: Any = np.zeros(schema.shape, self.decoder.dtype)
        return Stored(Store(count, blank, decode, self._cache(schema)), torch.arange(count))

    def _with(self, sample: int, use: Callable[[File], T]) -> T:
        try:
            return use(self.opener(sample) if self.opener else Path(self.place(sample)))
        except SplitError:
            raise
        except Exception as error:  # Decoders raise many kinds for a damaged file.
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise ConfigError(f"{self.place(sample)} cannot be read: {cause}.") from None

    def _cache(self, schema: Schema) -> Path | None:
        """Name the store after all that decides its contents."""
        if not self.reading.cache or self.opener:
            return None
        stats = [self._with(n, os.stat) for n in range(len(self.names))]  # type: ignore[arg-type]
        versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        contents = (_STORE_FORMAT, self.names, versions, schema.shape, schema.window)
        parts = (hashlib.sha256(ascii(part).encode()) for part in (self.root, contents))
        return (
            Path(self.reading.cache)
            .expanduser()
            .absolute()
            .joinpath(*(part.hexdigest()[:24] for part in parts))
        )


class Listing:
    """What a folder holds, apart from hidden files, by paths relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        names, seen = list[str](), set[Path]()
        for folder, inner, files in os.walk(root, onerror=_refuse_folder, followlinks=True):
            seen.add(Path(folder).resolve())
            inner[:] = [n for n in inner if _shown(n) and Path(folder, n).resolve() not in seen]
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
            names += [prefix + name for name in files if _shown(name)]
        names.sort()
        self.is_hugging_face = any(map(_HUGGING_FACE.fullmatch, names))
        self.scans = [name for name in names if decoder_for(name)]
        self.others = [name for name in names if not decoder_for(name)]
        self.tables = [name for name in self.others if name.lower().endswith(SUFFIXES)]


def _shown(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX"))


def _refuse_folder(error: OSError) -> None:
    raise ConfigError(f"{error.filename} cannot be read: {error.strerror}.")


def read_class_folders(listing: Listing, reading: Reading) -> Records:
    """Read `CLASS/FILE` or `SPLIT/CLASS/FILE`. Many folders within the classes are patients."""
    root = listing.root
    paths = {name: name.split("/") for name in listing.scans}
    has_splits = any(split_of(parts[0]) == "train" for parts in paths.values())
    splits = {name: split_of(p.pop(0)) if has_splits else "train" for name, p in paths.items()}
    if stray := [name for name, parts in paths.items() if len(parts) < 2 or not splits[name]]:
        raise ConfigError(
            f"{root}/{stray[0]} has no label: put the files in {'SPLIT/' * has_splits}CLASS/ "
            "folders, or add a table that names and labels them."
        )
    if reading.group not in ("", "none"):
        raise ConfigError(f"{root} has no table with the column {reading.group!r}: remove group.")
    held_out = reading.choose_held_out(str(root), list(splits.values()))
    names = [name for name in paths if splits[name] in ("train", held_out)]
    files = Files.under(root, names, reading)
    notes = ["Each folder's name is a class."]
    if listing.others:
        notes.append(f"Skipped {len(listing.others):,} other file(s): {some(listing.others)}.")
    within, groups = ["/".join(paths[name][1:]) for name in names], None
    if not reading.group:
        groups = patients_in_folders(within, notes)
        groups = patients_in_names(within, notes) if groups is None else groups
        if groups is None:
            notes.append("No patient is seen to have several files, so each file counts as one.")
    labels = Labels.of_texts([paths[name][0] for name in names], files.place, reading)
    marked = np.array([splits[name] == held_out for name in names])
    return Records(str(root), files, labels, marked, groups, notes)


def named_in(
    table: Table, keys: list[str], listing: Listing | None, reading: Reading
) -> Files | None:
    """Return the files that a column names, by path, by name, or by name without its ending.

    Without a `listing` the table may be one of features, so only names with an ending count.
    """
    keys = [key for key in keys if key in table.cells]
    with_ending = [k for k in keys if table.cells[k].str.lower().str.endswith(_ANY_SUFFIX).any()]
    if not with_ending and not listing:
        return None
    listing = listing or Listing(table.path.parent)
    known = defaultdict[str, list[str]](list)
    for name in listing.scans:
        short = PurePosixPath(_comparable(name)).name
        for form in {_comparable(name), short, _stem(short), _stem(_comparable(name))}:
            known[form].append(name)
    cells = {key: [*map(_comparable, table.cells[key].tolist())] for key in with_ending or keys}
    hits = {key: sum(cell in known for cell in cells[key]) for key in cells}
    # A spreadsheet drops the zeros of 0017. Unnamed row numbers are no such names.
    padded = defaultdict[str, list[str]](list)
    for form in filter(str.isdecimal, known):
        padded[form.lstrip("0") or "0"] += known[form]
    known |= {form: found for form, found in padded.items() if form not in known}
    scores = {
        key: (n if key.startswith("unnamed:") else sum(cell in known for cell in cells[key]), n)
        for key, n in hits.items()
    }
    best = [key for key in scores if scores[key] == max(scores.values())]
    if not with_ending and not any(found for found, _ in scores.values()):
        raise ConfigError(
            f"No column of {table.path} names the files in {listing.root}, such as "
            f"{listing.scans[0]!r}: add one or, if its columns are the features, give the table."
        )
    if len(with_ending) > 1 or any(cells[key] != cells[best[0]] for key in best):
        raise ConfigError(
            f"Several columns of {table.path} name files "
            f"({some(map(table.name, with_ending or best))}): list all but one under ignore."
        )
    key, root = best[0], listing.root
    matches = [
        _at(root, cell) or known.get(form, [])
        for cell, form in zip(table.cells[key].tolist(), cells[key], strict=True)
    ]
    counts = np.array([len(found) for found in matches])
    table.refuse(key, counts == 0, f", but {root} has no such file: correct it or remove the row")
    table.refuse(key, counts > 1, ", which fits several files: give its path")
    names = [found[0] for found in matches]
    table.notes.append(f"The inputs are the files under {table.name(key)!r}, and no other column.")
    if unlisted := sorted(set(listing.scans).difference(names)):
        table.notes.append(f"Skipped {len(unlisted):,} file(s) with no row: {some(unlisted)}.")
    return Files.under(root, names, reading)


def _at(root: Path, cell: str) -> list[str]:
    """Return a cell that is the exact path of a file, which may be outside the folder."""
    path = root / cell
    return [os.path.relpath(path, root)] if decoder_for(cell) and os.path.isfile(path) else []  # noqa: PTH113


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").removeprefix("./")


def _stem(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0]
