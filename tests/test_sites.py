"""Sites with their own files: what they agree on, what they tell, and `check` and `predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict
from runs import run_here
from safetensors.torch import load_file
from torch import nn

from flwr_split import ConfigError, simulate
from flwr_split.app import client_app, server_app
from flwr_split.app.config import RunConfig
from flwr_split.app.node import Node
from flwr_split.app.task import Task
from flwr_split.cli import main
from flwr_split.data import agree, doubts, read
from flwr_split.nn import CNN


def patients(count, classes, wards, seed):
    generator = np.random.default_rng(seed)
    label = generator.choice(classes, count)
    columns = {"patient_id": [f"P{seed}-{n}" for n in range(count)], "label": label}
    columns["dose"] = (
        500 + 100 * (label == "b") - 100 * (label == "c") + generator.normal(0, 9, count)
    )
    columns |= {"age": generator.integers(20, 90, count), "ward": generator.choice(wards, count)}
    return pd.DataFrame(columns | {"split": np.where(np.arange(count) % 5, "train", "test")})


@pytest.fixture
def frames():
    second = patients(60, ["b", "c"], ["south", "west"], 1)
    return [patients(100, ["a", "b"], ["north", "south"], 0), second.iloc[:, ::-1].copy()]


def save(folder, frames):
    for number, frame in enumerate(frames):
        frame.to_csv(folder / f"{number}.csv", index=False)
    return [str(folder / f"{number}.csv") for number in range(len(frames))]


def described(folder, frames, **settings):
    config = RunConfig.parse(settings)
    sites = [read(path, **config.reading, one_of_several=True) for path in save(folder, frames)]
    return sites, {f"site {n}": Task.of(site, config, True) for n, site in enumerate(sites)}


def features(frame):
    wards = [frame.ward == "south", frame.ward == "west"]
    return np.column_stack([frame.age, frame.dose, *wards]).astype(float)


def predict(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def own_model():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def test_sites_agree_on_what_their_rows_would_give_together(tmp_path, frames):
    sites, tasks = described(tmp_path, frames, **{"class-weights": "balanced"})
    task, pooled = agree(tasks), pd.concat(frames).query("split == 'train'")
    assert (task.names, task.features) == ([*"abc"], ["age", "dose", "ward=south", "ward=west"])
    np.testing.assert_allclose(
        torch.stack(task.spread("inputs")), [features(pooled).mean(0), features(pooled).std(0)]
    )
    counts = pooled.label.value_counts().sort_index()
    assert task.class_weights() == pytest.approx(list(len(pooled) / 3 / counts))
    train = [site.encode(task).train for site in sites]
    np.testing.assert_allclose(torch.cat([part.inputs for part in train]), features(pooled), 1e-6)
    assert ["abc"[code] for part in train for code in part.labels] == list(pooled.label)


def test_classes_known_by_number_merge_too(tmp_path):
    tasks = {}
    for name, labels in (("a", [0, 1] * 10), ("b", [0, 2] * 10)):
        np.savez(tmp_path / name, train_images=np.ones((20, 3)), train_labels=labels)
        tasks[name] = read(f"{tmp_path / name}.npz").describe(private=True)
    assert (agree(tasks).outputs, agree(tasks).names) == (3, [])


def test_nothing_about_a_few_patients_is_told(tmp_path, frames, capsys):
    frame = frames[0].assign(drug=0.0, rare_test=np.nan, name="Secret")
    frame.loc[1:4, ["ward", "label", "drug"]] = ["secret ward", "secret label", 777.0]
    frame.loc[1:9, "rare_test"] = 777.0
    visits = frame.loc[[11] * 30].assign(ward="secret of one patient", label="secret again")
    (path,) = save(tmp_path, [pd.concat([frame, visits])])
    assert main(["check", path, "--json"]) == 0
    told = capsys.readouterr().out
    assert not any(word in told.lower() for word in ("secret", "p0-", str(tmp_path).lower()))
    columns = {column["name"]: column for column in json.loads(told)["columns"]}
    assert columns["ward"]["categories"].keys() == {"north", "south"}
    assert columns["drug"]["moments"]["mean"] == columns["rare_test"]["moments"]["mean"] == 0
    assert main(["check", path]) == 0
    assert (
        "the class 'secret label', the mean of 'rare_test', 2 value(s)" in capsys.readouterr().out
    )


def test_a_sites_error_stays_in_its_log(tmp_path, frames, caplog):
    (path,) = save(tmp_path, [frames[0].assign(age=["Secret", *[50] * 99])])
    node_configs = [{"dataset": path, "state-dir": str(tmp_path)}]
    with pytest.raises(ConfigError, match="only in that SuperNode's log") as caught:
        simulate(server_app.app, client_app.app, 1, {"min-nodes": 1}, node_configs=node_configs)
    assert "Secret" not in str(caught.value)
    assert "row 2, has 'Secret'" in caplog.text
    node = Node(Context(2, 1, {"dataset": path, "ignore": "age"}, RecordDict(), {"ignore": "ward"}))
    assert node.describe(None).features == ["dose"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.rename(columns={"age": "ages"}), r"'age' .* not at site 1 \(did you mean"),
        (lambda f: f.assign(ward=3), "numbers at site 1 but text at site 0"),
        (lambda f: f.assign(label=f.label.map({"b": "yes", "c": "no"})), "spell them alike"),
        (lambda f: f.assign(label=f.dose + f.age), 'Set task="classification"'),
    ],
)
def test_sites_that_differ_are_refused(tmp_path, frames, change, message):
    with pytest.raises(ConfigError, match=message):
        agree(described(tmp_path, [frames[0], change(frames[1])])[1])


def test_ignore_must_name_a_column_of_some_site(tmp_path, frames):
    frames[0]["extra"] = 1
    assert len(agree(described(tmp_path, frames, ignore="extra")[1]).features) == 4
    with pytest.raises(ConfigError, match="No site has the column 'dos'"):
        agree(described(tmp_path, frames, ignore="extra,dos")[1])


def test_other_units_are_pointed_out(tmp_path, frames):
    frames[1]["dose"] /= 1000
    assert any("mean of 'dose'" in doubt for doubt in doubts(described(tmp_path, frames)[1]))


def test_a_class_that_no_site_can_name_stops_the_run_until_it_is_listed(tmp_path, frames, capsys):
    frames[1].loc[3, "label"] = "d"
    save(tmp_path, frames)
    settings = f"dataset={tmp_path}/{{partition-id}}.csv"
    assert main(["run", "--nodes=2", "-c", f"{settings} output-dir={tmp_path}/run"]) == 1
    assert "1.csv, row 5, has the label 'd'" in capsys.readouterr().err
    assert len(run_here(tmp_path / "run", f"{settings} classes=a,b,c,d", 2)[0]["out.bias"]) == 4


@pytest.mark.parametrize("heads", ["shared", "private"])
def test_predict_applies_a_users_model_with_the_agreed_scaling(tmp_path, frames, heads, capsys):
    save(tmp_path, frames)
    run = tmp_path / "run"
    settings = f"dataset={tmp_path}/{{partition-id}}.csv model={__name__}:own_model cut=0"
    settings += f" strategy=multi-site heads={heads} num-server-rounds=1 local-epochs=9"
    assert main(["run", "--nodes=2", "-c", f"{settings} output-dir={run}"]) == 0
    file = run / ("model.safetensors" if heads == "shared" else "sites/site-1.safetensors")
    new = patients(20, ["b", "c"], ["north", "west"], 2).assign(patient_id="=1+1", note="new")
    new.drop(columns="label").to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    found = predict(capsys, file, tmp_path / "new.csv")

    seen, model = features(pd.concat(frames).query("split == 'train'")), own_model()
    model.load_state_dict(load_file(file))
    rows = torch.tensor((features(new) - seen.mean(0)) / seen.std(0)).float()
    expected = model(rows).softmax(1).detach()
    np.testing.assert_allclose(found[["p(a)", "p(b)", "p(c)"]], expected, atol=1e-5)
    assert list(found.prediction) == ["abc"[best] for best in expected.argmax(1)]
    assert (found.row[0], found.patient_id[0]) == (2, "'=1+1")

    new.drop(columns="age").to_csv(tmp_path / "short.csv")
    for arguments, message in (
        ([file, tmp_path / "short.csv"], "has no column 'age'"),
        ([file, tmp_path / "new.csv", "-o", tmp_path / "0.csv"], "exists already"),
        ([file, "digits"], "The model is for table data"),
        ([tmp_path / "0.csv", tmp_path / "new.csv"], "give a run directory"),
        *[([run, tmp_path / "new.csv"], "private or encrypted parts")] * (heads == "private"),
    ):
        assert main(["predict", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_predict_gives_quantities_that_match_the_runs_score(tmp_path, frames, capsys):
    (path,) = save(tmp_path, frames[:1])
    metrics = run_here(tmp_path / "run", f"dataset={path} target=dose", 1)[1]
    assert main(["predict", f"{tmp_path}/run", path, "-o", f"{tmp_path}/out.csv"]) == 0
    errors = (pd.read_csv(tmp_path / "out.csv").prediction - frames[0].dose).abs()
    assert errors[frames[0].split == "test"].mean() == pytest.approx(metrics[0]["mae"], 1e-4)


def test_predict_notices_other_codes_and_units(tmp_path, capsys):
    frame = patients(100, ["a", "b"], ["average", "good"], 0)
    run_here(tmp_path / "run", f"dataset={save(tmp_path, [frame])[0]}", 1)
    new = frame[:2].assign(ward=["good", "average"])
    for change, status, message in (
        ({}, 0, ""),
        ({"dose": 0.5}, 0, "'dose' is about 0.5 here"),
        ({"ward": [0, 1]}, 1, "row 2, has '0' in the column 'ward', where the model knows average"),
    ):
        capsys.readouterr()
        assert (
            main(["predict", f"{tmp_path}/run", *save(tmp_path, [new.assign(**change)])]) == status
        )
        errors = capsys.readouterr().err
        assert message in errors if message else not errors


def test_predict_takes_arrays(tmp_path, capsys):
    model, images = CNN([1, 8, 8], 10).eval(), np.random.default_rng(0).random((5, 8, 8))
    model.load_state_dict(run_here(tmp_path / "run", "local-steps=2", 1)[0])
    np.savez(tmp_path / "new.npz", images)
    found = predict(capsys, tmp_path / "run", tmp_path / "new.npz").filter(like="p(")
    expected = model(torch.tensor(images[:, None]).float()).softmax(1).detach()
    np.testing.assert_allclose(found, expected, atol=1e-6)
