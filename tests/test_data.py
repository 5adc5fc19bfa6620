"""Readers and partitions, on files that the tests write."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from flwr_split import ConfigError
from flwr_split.data import load, partition
from flwr_split.data.reading import Reading
from flwr_split.data.unlabelled import read_unlabelled

PIXELS = np.random.default_rng(0).integers(256, size=(10, 6, 7, 3), dtype=np.uint8)
LABELS = np.arange(10)[:, None] % 3


def npz(folder, **changes):
    arrays = {"train_images": PIXELS[:7], "train_labels": LABELS[:7]}
    arrays |= {"test_images": PIXELS[7:], "test_labels": LABELS[7:]} | changes
    np.savez(folder / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
    return str(folder / "data.npz")


def assert_is_the_sample(data):
    inputs, labels = data.test.batch(torch.arange(3))
    assert (len(data.train), data.outputs, labels.tolist()) == (7, 3, [1, 2, 0])
    np.testing.assert_allclose(inputs, PIXELS[7:].transpose(0, 3, 1, 2) / 255, rtol=1e-6)


def test_digits():
    data = load("digits")
    assert (len(data.train), len(data.test), data.outputs) == (1438, 359, 10)
    assert load("digits") is data


def test_npz_in_colour(tmp_path):
    assert_is_the_sample(load(npz(tmp_path)))


@pytest.mark.parametrize(
    ("stored", "fed"), [((5,), (5,)), ((6, 7), (1, 6, 7)), ((5, 6, 7), (1, 5, 6, 7))]
)
def test_npz_rows_grey_images_and_volumes(tmp_path, stored, fed):
    path = npz(tmp_path, train_images=np.ones((7, *stored)), test_images=np.ones((3, *stored)))
    assert load(path).train.inputs.shape == (7, *fed)


def test_without_a_test_split_whole_groups_are_held_out(tmp_path):
    groups = np.arange(50) // 5
    arrays = {"train_images": groups[:, None], "train_labels": groups % 2, "train_groups": groups}
    data = load(npz(tmp_path, test_images=None, **arrays))
    train, test = (set(part.inputs.flatten().tolist()) for part in (data.train, data.test))
    assert (len(train), len(test), train & test) == (8, 2, set())


def test_the_task_follows_the_labels_unless_it_is_given(tmp_path):
    assert load(npz(tmp_path, train_labels=LABELS[:7] + 0.5)).regression
    assert load(npz(tmp_path), task="regression").regression
    assert not load(npz(tmp_path, train_labels=LABELS[:7] * 1.0), task="classification").regression


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_labels": None}, "no array 'train_labels'"),
        ({"train_labels": LABELS[:6]}, "7 inputs but labels of shape"),
        ({"train_labels": LABELS[:7] - 1}, "run from -1 to 2"),
        ({"train_labels": LABELS[:7] * 1.0}, "could be classes or quantities"),
        (
            {"train_labels": np.eye(7, dtype=int), "test_labels": np.eye(3, 7, dtype=int)},
            "7 labels",
        ),
        ({"train_labels": np.array([0.5, 1, np.nan, 1, 1, 1, 1])}, "label in sample 2"),
        ({"train_labels": np.array([{}] * 7)}, "cannot be read"),
        ({"test_images": PIXELS[7:] / 255}, "make them alike"),
        ({"train_images": PIXELS[:7].transpose(0, 3, 1, 2)}, "colour channels last"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        load(npz(tmp_path, **changes))


@pytest.mark.parametrize("setting", [{"size": "4"}, {"window": "0:9"}])
def test_settings_for_files_are_refused_for_arrays(setting):
    with pytest.raises(ConfigError, match="digits is used as it is stored"):
        load("digits", **setting)


@pytest.mark.parametrize("key", ["target", "group", "ignore"])
def test_settings_for_tables_are_refused_for_arrays(tmp_path, key):
    for source in ("digits", npz(tmp_path)):
        with pytest.raises(ConfigError, match=f"{key}='ldl' names a column"):
            load(source, **{key: "ldl"})


def test_the_groups_of_arrays_can_be_turned_off(tmp_path):
    source = npz(tmp_path, train_groups=np.zeros(len(LABELS), int))
    assert load(source, group="none").records.groups is None


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "data"


def save(folder, table, train=7):
    table.select(range(train)).to_parquet(folder / "train.parquet")
    table.select(range(train, len(table))).to_parquet(folder / "test.parquet")
    return str(folder)


def pictures(images=None):
    columns = {"img": images or [Image.fromarray(p) for p in PIXELS], "kind": LABELS[:, 0]}
    table = datasets.Dataset.from_dict(columns)
    return table.cast_column("kind", datasets.ClassLabel(names=["a", "b", "c"]))


def test_a_hugging_face_folder_of_parquet_files(folder):
    source = save(folder, pictures())
    Image.new("L", (2, 2)).save(folder / "logo.png")
    data = load(source)
    assert_is_the_sample(data)
    assert data.schema.names == ["a", "b", "c"]
    new = read_unlabelled(source, data.schema, Reading())
    assert new.keys["sample"][6:8] == ["train[6]", "test[0]"]
    assert torch.equal(
        new.samples.batch(torch.arange(7, 10))[0], data.test.batch(torch.arange(3))[0]
    )


def test_a_folder_from_save_to_disk(folder):
    splits = {"train": pictures().select(range(7)), "validation": pictures().select(range(7, 10))}
    datasets.DatasetDict(splits).save_to_disk(folder)
    assert_is_the_sample(load(str(folder)))


def test_images_of_mixed_sizes_are_resized(folder):
    images = [Image.new("L", (5 + i, 9), 51) for i in range(10)]
    inputs, _ = load(save(folder, pictures(images))).train.batch(torch.arange(7))
    torch.testing.assert_close(inputs, torch.full((7, 1, 9, 9), 0.2))


def test_a_hugging_face_table(folder):
    columns = {"x": np.arange(10), "pair": np.ones((10, 2)), "y": np.arange(10) / 4}
    source = save(folder, datasets.Dataset.from_dict(columns))
    data = load(source, target="y")
    assert (data.test.inputs[0].tolist(), data.test.labels[0].tolist()) == ([1, 1, 7], [1.75])
    with pytest.raises(ConfigError, match="set target to one of x, pair, y"):
        load(source)


@pytest.mark.parametrize("spec", ["iid", "dirichlet:0.5", "ratio:8:1:1"])
@pytest.mark.parametrize("labels", [np.arange(1000) % 10, np.arange(1000.0)[:, None]])
def test_every_sample_is_in_one_part_and_the_seed_decides_which(spec, labels):
    parts = partition(labels, spec, 3, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(1000))
    assert np.array_equal(parts[0], partition(labels, spec, 3, seed=0)[0])
    assert not np.array_equal(parts[0], partition(labels, spec, 3, seed=1)[0])


def test_sizes():
    labels = np.zeros(100, int)
    assert [len(part) for part in partition(labels, "ratio:8:1:1", 3, 0)] == [80, 10, 10]
    assert [len(part) for part in partition(labels[:2], "iid", 3, 0)] == [1, 1, 0]


@pytest.mark.parametrize("alpha", [0.1, 10])
def test_dirichlet_shares_have_the_textbook_variance(alpha):
    labels, parts = np.arange(200_000) % 400, 5
    shares = [
        np.bincount(labels[p], minlength=400) / 500
        for p in partition(labels, f"dirichlet:{alpha}", parts, 0)
    ]
    expected = (parts - 1) / (parts**2 * (parts * alpha + 1))
    assert np.var(shares) == pytest.approx(expected, rel=0.15)
