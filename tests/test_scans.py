"""Folders of images and of NIfTI volumes."""

import itertools
import tracemalloc

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

from flwr_split import ConfigError
from flwr_split.data import load

VOXELS = np.random.default_rng(0).integers(-500, 1500, size=(8, 12, 4)).astype(np.int16)


def everything(data):
    """Return all inputs, in the order of the files."""
    stored = data.records.inputs.encode(data.schema, [])
    return stored.index_select(0, torch.arange(stored.shape[0])).numpy()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        elif isinstance(content, nibabel.Nifti1Image):
            content.to_filename(folder / name)
        else:
            content.save(folder / name)
    return str(folder)


def grey(value, size=(4, 3)):
    return Image.new("L", size, value)


def volume(voxels=VOXELS):
    return nibabel.Nifti1Image(voxels, np.eye(4))


def test_class_folders_with_splits(tmp_path):
    files = {"train/Cat/1.png": grey(51), "train/dog/1.PNG": grey(102, (8, 8))}
    files |= {"Test/DOG/1.bmp": Image.new("RGB", (4, 3), (255, 0, 51)), "val/cat/1.png": grey(0)}
    data = load(write(tmp_path, files | {"train/Cat/._1.png": "", "notes.txt": ""}))
    assert (data.schema.names, data.schema.shape) == (["cat", "dog"], [3, 3, 4])
    for part, colours, labels in (
        (data.train, [[0.2] * 3, [0.4] * 3], [0, 1]),
        (data.test, [[1, 0, 0.2]], [1]),
    ):
        inputs, found = part.batch(torch.arange(len(part)))
        assert found.tolist() == labels
        np.testing.assert_allclose(inputs.mean((2, 3)), colours, rtol=1e-6)


def test_folders_within_classes_are_patients(tmp_path):
    files = {f"{'ab'[n % 2]}/p{n // 3}/{n}.png": grey(n // 3) for n in range(30)}
    data = load(write(tmp_path, files))
    train, test = (
        set(part.batch(torch.arange(len(part)))[0].unique().tolist())
        for part in (data.train, data.test)
    )
    assert (len(train), len(test), train & test) == (8, 2, set())


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("name", ["sub-x{}_ses-{}", "Patient_{}_slice{}", "P{}/{}", "{1}/pat{0}"])
def test_paths_name_patients(tmp_path, name, labelled):
    files = {f"{'ab'[n % 2]}/{name.format(n // 6, n % 6)}.png": grey(n // 6) for n in range(30)}
    table = {"t.csv": "f,label\n" + "".join(f"{file},{file[0]}\n" for file in files)}
    data = load(write(tmp_path, files | table if labelled else files))
    assert (len(data.test), len(data.test.batch(torch.arange(6))[0].unique())) == (6, 1)


def test_stages_are_not_patients(tmp_path):
    files = {f"a/pT{n % 3}/path{n % 4}_{n}.png": grey(n) for n in range(30)}
    assert len(set(load(write(tmp_path, files)).records.patients)) == 30


def test_patient_folders_may_lie_deeper(tmp_path):
    files = {f"a/T{n % 3}/x{n // 3}/1.png": grey(n // 3) for n in range(30)}
    test = load(write(tmp_path, files)).test
    assert (len(test), len(test.batch(torch.arange(6))[0].unique())) == (6, 2)


def test_a_table_names_files_without_their_zeros(tmp_path):
    files = {f"{n:03}.png": grey(n) for n in (0, 1, 2, 17)}
    data = load(write(tmp_path, files | {"t.csv": ",scan,label\n0,17,a\n1,0,b\n2,2,a"}))
    assert everything(data).max((1, 2, 3)).tolist() == [17, 0, 2]


def test_a_photo_is_turned_upright(tmp_path):
    pixels = np.arange(9, dtype=np.uint8).reshape(3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    (tmp_path / "a").mkdir()
    Image.fromarray(pixels).save(tmp_path / "a/1.png", exif=exif)
    assert (everything(load(str(tmp_path)))[0, 0] == np.rot90(pixels, -1)).all()


def test_16_bit_images_need_a_window(tmp_path):
    source = write(tmp_path, {"a/1.png": Image.fromarray(np.array([[0, 800, 5000]], np.uint16))})
    assert everything(load(source, window="0:4000")).flatten().tolist() == [0, 51, 255]
    with pytest.raises(ConfigError, match=r"1\.png cannot be read: it has more than 8 bits"):
        everything(load(source))


def test_all_48_orientations_give_the_same_volume(tmp_path):
    files = {}
    for order in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            voxels = VOXELS[:: signs[0], :: signs[1], :: signs[2]].transpose(order)
            affine = np.diag([*signs, 1.0])[:, [*order, 3]]
            files[f"a/{len(files)}.nii.gz"] = nibabel.Nifti1Image(voxels, affine)
    source = write(tmp_path, files)
    blocks = VOXELS.reshape(4, 2, 4, 3, 2, 2).mean((1, 3, 5))
    for reading, expected in (
        ({}, (VOXELS - VOXELS.mean()) / VOXELS.std()),
        ({"size": "4x4x2"}, (blocks - blocks.mean()) / blocks.std()),
        ({"window": "0:1000"}, VOXELS.clip(0, 1000) / 1000),
    ):
        found = everything(load(source, **reading))
        np.testing.assert_allclose(found, np.tile(expected, (48, 1, 1, 1, 1)), atol=1e-5)


@pytest.mark.parametrize("cell", ["scans/{}.nii.gz", r"Scans\{}.NII.GZ", "{}.nii.gz", "{}"])
def test_a_table_labels_the_files(tmp_path, cell):
    files = {f"scans/s{n}.nii.gz": volume(np.full((2, 2, 2), n, np.int16)) for n in range(4)}
    rows = "".join(f"{n},5;70;{cell.format(f's{n}')}\n" for n in (2, 0, 1))
    data = load(write(tmp_path, files | {"t.csv": f"Label;Age;Scan\n{rows}"}), window="0:1000")
    assert (everything(data).mean((1, 2, 3, 4)) * 1000).round().tolist() == [2, 0, 1]
    assert data.records.labels.values.flatten().tolist() == [2.5, 0.5, 1.5]
    assert "Skipped 1 file(s) with no row: scans/s3.nii.gz." in data.notes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.png": grey(0)}, r"1\.png has no label"),
        ({"a/1.png": "text"}, r"a/1\.png cannot be read"),
        ({"a/1.nii": "text"}, r"a/1\.nii cannot be read"),
        ({"a/1.png": grey(0), "b/1.nii": volume()}, "both images and volumes"),
        ({"a/1.nii": nibabel.Nifti1Image(VOXELS, None)}, "gives no orientation"),
        ({"a/1.nii": volume(np.zeros((2, 2, 2, 9)))}, "not 1 to 4 volumes"),
        ({"a/1.nii": volume(), "a/2.nii": volume(np.zeros((2, 2, 2, 2)))}, r"2\.nii has 2 frame"),
        ({"1.png": grey(0), "t.csv": "f,label\n1.png,a\n2.png,b"}, "row 3, has '2.png' .* no such"),
        ({"a/1.png": grey(0), "b/1.png": grey(0), "t.csv": "f,label\n1.png,a"}, "several files"),
        ({"1.png": grey(0), "t.csv": "x,label\n5,a"}, "No column of .* names the files"),
        ({"1.png": grey(0), "t.csv": "f,id,label\n1.png,7,a\n1.png,8,a"}, "row 3, .* to another"),
        ({"1.png": grey(0), "a.csv": "", "b.csv": ""}, "several tables"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        everything(load(write(tmp_path, files)))


def test_memory_does_not_grow_with_the_number_of_images(tmp_path):
    source = write(tmp_path, {f"{n % 2}/{n}.png": grey(n) for n in range(200)})
    tracemalloc.start()
    train = load(source, size="512").train.to(torch.device("cpu"))
    total = sum(train.batch(rows)[0].mean().item() for rows in train.in_order())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == pytest.approx(160 * 100 / 255, rel=0.1)
    assert peak < 200 * 512**2 / 10


def test_a_sites_cache_is_private_is_reused_and_follows_the_files(tmp_path):
    source, cache = write(tmp_path / "data", {"a/1.png": grey(7)}), tmp_path / "cache"
    data = load(source, cache=str(cache))
    assert everything(data).max() == 7
    (file,) = cache.glob("*/*")
    assert file.stat().st_mode & 0o077 == 0
    file.write_bytes(file.read_bytes().replace(b"\7", b"\10"))
    assert everything(data).max() == 8
    write(tmp_path / "data", {"a/1.png": grey(9)})
    assert (everything(data).max(), len(list(cache.glob("*/*")))) == (9, 1)
