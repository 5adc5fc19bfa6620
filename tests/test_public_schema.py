"""Under differential privacy, neither the task nor a record's encoding rests on other records."""

import csv
import io

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from flwr_split import ConfigError
from flwr_split.app.config import RunConfig
from flwr_split.app.saved import load_saved, recipe
from flwr_split.app.task import Task, build_model
from flwr_split.cli.main import main
from flwr_split.data import agree, read
from flwr_split.nn import MODELS

COUNT = 15
TABLE = {
    "bounds": "GRÖSSE: CM:100:200,label:0:10,*:-1:1",
    "categories": "Titre:1:80|1:160,sex:F|M|X",
}


def generators(seeds):
    return enumerate(map(np.random.default_rng, seeds))


def table(folder, seeds):
    rows = [
        {
            "Größe: cm": r.normal(150, 40),
            "rare": r.normal() if seeds[0] else None,
            "sex": r.choice(["f", "m", f"other {seeds[0]}", ""]),
            "titre": r.choice(["1:80", "1:160"]),
            "label": r.normal(5, 4),
        }
        for _, r in generators(seeds)
    ]
    pd.DataFrame(rows).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv", TABLE


def arrays(folder, seeds):
    rows = np.array([r.normal(size=4) for _, r in generators(seeds)])
    np.savez(folder / "a.npz", train_images=rows[:, 1:], train_labels=rows[:, 0])
    return folder / "a.npz", {"bounds": "*:-1:1,label:-2:2"}


def images(folder, seeds):
    rows = ["file,label"]
    for n, r in generators(seeds):
        shape = (*r.integers(4, 20, 2), *[3] * (seeds[n] >= COUNT))
        Image.fromarray(r.integers(256, size=shape, dtype=np.uint8)).save(folder / f"{n}.png")
        rows.append(f"{n}.png,{r.choice(['b', 'c' if seeds[0] else 'a'])}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder, {"size": "8", "classes": "a,b,c"}


def volumes(folder, seeds):
    for n, r in generators(seeds):
        voxels = r.normal(seeds[n], 9, r.integers(4, 9, 3)).astype(np.float32)
        (folder / "ab"[n > 5]).mkdir(exist_ok=True)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(folder / "ab"[n > 5] / f"{n:02}.nii")
    return folder, {"size": "4", "classes": "a,b"}


def prepared(path, settings, own_data=False):
    config = RunConfig.parse({"dp-epsilon": 2} | settings)
    records = read(str(path), **config.reading)
    return config, records.encode(Task.of(records, config, own_data))


def made(make, folder, seeds, own_data=False):
    folder.mkdir()
    return prepared(*make(folder, list(seeds)), own_data)


def written(folder, text):
    (folder / "t.csv").write_text(text, encoding="utf-8")
    return folder / "t.csv"


def encoded(samples):
    inputs, labels = samples.batch(torch.arange(len(samples)))
    return torch.column_stack([inputs.flatten(1), labels])


@pytest.mark.parametrize("own_data", [False, True])
@pytest.mark.parametrize("make", [table, arrays, images, volumes])
def test_other_values_give_the_same_task_and_buffers(tmp_path, make, own_data):
    config, one = made(make, tmp_path / "a", range(COUNT), own_data)
    _, other = made(make, tmp_path / "b", range(100, 100 + COUNT), own_data)
    assert (encoded(one.train) != encoded(other.train)).any(1).all()
    assert one.schema == other.schema
    buffers = [dict(build_model(config, data.schema).named_buffers()) for data in (one, other)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
    together = agree({"a": one.schema, "b": other.schema})
    assert (together.spread("inputs") is None) == (make in (images, volumes))
    assert [(m.mean, m.scale, m.bounds) for m in [*together.inputs, *together.targets]] == [
        (m.mean, m.scale, m.bounds) for m in [*one.schema.inputs, *one.schema.targets]
    ]


@pytest.mark.parametrize("make", [table, arrays, images, volumes])
def test_one_record_changes_no_other(tmp_path, make):
    _, one = made(make, tmp_path / "a", range(COUNT))
    _, other = made(make, tmp_path / "b", [*range(COUNT - 1), 99])
    before, after = (torch.cat([encoded(d.train), encoded(d.test)]) for d in (one, other))
    assert (before != after).any(1).sum() == 1


@pytest.mark.parametrize("cell", ["1,5", "1.5"])
def test_no_cell_settles_anothers_decimal_mark(tmp_path, cell):
    path = written(tmp_path, f"x;label\n1,234;0\n{cell};1\n")
    with pytest.raises(ConfigError, match=r"row 2.*set decimal"):
        prepared(path, {"bounds": "x:0:2000"})
    settings = {"bounds": "x:0:2000", "decimal": cell[1]}
    values = prepared(path, settings)[1].train.inputs.flatten().tolist()
    assert values == pytest.approx([1.234 if "," in cell else 1234, 1.5])
    with pytest.raises(ConfigError, match=r"row 3.*set decimal"):
        prepared(path, settings | {"decimal": "." if "," in cell else ","})


def test_one_error_asks_for_all_and_quotes_no_value(tmp_path, capsys):
    path = written(
        tmp_path, "Body Weight,age,sex,code,label\n71,33,male,4,flu\n82,44,female,5,cold"
    )
    assert main(["check", str(path), "-c", "dp-epsilon=2 bounds=age:0:99 categorical=code"]) == 1
    assert capsys.readouterr().err.endswith(
        'add bounds="body_weight:LOW:HIGH" categories="code:A|B,sex:A|B" classes="A,B".\n'
    )


@pytest.mark.parametrize(
    ("make", "template"),
    [
        (arrays, 'bounds="*:LOW:HIGH,label:LOW:HIGH"'),
        (images, 'size="SIDExSIDE" classes="A,B"'),
        (volumes, 'size="SIDExSIDExSIDE" classes="A,B"'),
    ],
)
def test_what_other_kinds_need(tmp_path, make, template):
    with pytest.raises(ConfigError) as error:
        prepared(make(tmp_path, range(COUNT))[0], {})
    assert str(error.value).endswith(f"add {template}.")


def test_hugging_face_shapes_and_names_are_public(tmp_path):
    datasets = pytest.importorskip("datasets")
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[*"xyz"]))
    for name, side in (("alike", 4), ("unlike", 5)):
        columns = {"image": [Image.new("L", (4, n)) for n in (4, side)], "label": [0, 0]}
        datasets.Dataset.from_dict(columns, kinds).save_to_disk(tmp_path / name)
    task = prepared(tmp_path / "alike", {}, own_data=True)[1].schema
    assert (task.shape, task.names) == ([1, 4, 4], [*"xyz"])
    with pytest.raises(ConfigError, match="add size="):
        prepared(tmp_path / "unlike", {})


def test_class_numbers_do_not_tell_which_occur(tmp_path):
    data = prepared(written(tmp_path, "x,label\n5,3\n6,1\n"), {"bounds": "x:0:9"})[1]
    assert (data.schema.outputs, data.schema.names, data.train.labels.tolist()) == (4, [], [3, 1])


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"bounds": "dose:1:1"}, "a lower and a higher"),
        ({"bounds": "dose:0:inf"}, "a lower and a higher"),
        ({"bounds": "dose:5"}, "a lower and a higher"),
        ({"bounds": "dose:0:1,Dose:0:2"}, "each column once"),
        ({"bounds": "dos:0:9"}, "did you mean 'dose'"),
        ({"categories": "dos:1|2"}, "did you mean 'dose'"),
        ({"categories": "dose:1"}, "two or more"),
        ({"class-weights": "balanced"}, "a number for each class"),
        ({"class-weights": "1,2,3"}, "one for each class"),
        ({"class-weights": "0,0"}, "not all 0"),
    ],
)
def test_wrong_settings(tmp_path, settings, problem):
    path = written(tmp_path, "dose,label\n1,0\n2,1\n")
    with pytest.raises(ConfigError, match=problem):
        build_model(RunConfig(), prepared(path, {"bounds": "*:0:9"} | settings)[1].schema)


def test_the_keys_work_without_privacy(tmp_path):
    path = written(tmp_path, "a,b,c,label,split\n20,1,7,0,train\n,3,8,1,train\n2,9,9,1,test\n")
    settings = {"bounds": "a:0:10", "categories": "c:7|9", "class-weights": "1, 3.5"}
    data = prepared(path, settings | {"dp-epsilon": ""})[1]
    assert [m.mean for m in data.schema.inputs] == [5, 2, 0.5]
    assert data.train.inputs.tolist() == [[10, 1, 0], [5, 3, 0.5]]
    assert data.schema.class_weights() == [1, 3.5]


def test_only_training_targets_are_clamped(tmp_path):
    path = written(tmp_path, "x,label,split\n1,12,train\n2,3,train\n3,15,test\n")
    data = prepared(path, {"bounds": "x:0:9,label:0:10"})[1]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([[10], [3]], [[15]])


def test_predict_encodes_as_training_does(tmp_path, capsys):
    config, data = made(table, tmp_path / "a", range(COUNT))
    model = build_model(config, data.schema).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors", recipe(config, data.schema))
    assert main(["predict", str(tmp_path), str(tmp_path / "a/t.csv")]) == 0
    output = capsys.readouterr()
    found = torch.tensor([float(r["prediction"]) for r in csv.DictReader(io.StringIO(output.out))])
    torch.testing.assert_close(found[data.records.train], model(data.train.inputs)[:, 0])
    assert "'grösse:_cm' is clamped" in output.err


def test_group_norm_is_built_and_saved(tmp_path):
    config, data = made(images, tmp_path / "a", range(COUNT))
    with torch.device("meta"):
        models = [make(**data.schema.model_arguments()) for make in MODELS.values()]
    assert not any(isinstance(layer, nn.BatchNorm2d) for m in models for layer in m.modules())
    model = build_model(config, data.schema).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors", recipe(config, data.schema))
    inputs = torch.rand(2, *data.schema.shape)
    torch.testing.assert_close(load_saved(tmp_path).model(inputs), model(inputs))


@pytest.mark.parametrize(("groups", "noted"), [([1, 1], True), ([1, 2], False)])
def test_several_records_of_a_patient_are_noted(tmp_path, groups, noted):
    split = {"images": np.zeros((2, 5, 5), np.uint8), "labels": [0, 1]}
    both = {f"{name}_{kind}": split[kind] for name in ("train", "test") for kind in split}
    np.savez(tmp_path / "a.npz", train_groups=groups, **both)
    data = prepared(tmp_path / "a.npz", {})[1]
    for notes in (data.notes, data.records.inspect(data.schema)):
        assert any("not for each patient" in note for note in notes) == noted
