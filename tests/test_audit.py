import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import run_here
from scipy import stats
from sklearn import metrics
from torch import nn

from flwr_split import audit
from flwr_split.app.auditing import load_subject
from flwr_split.audit import Examples, Wiretap, decoders, distance, findings
from flwr_split.cli import main
from flwr_split.data import load, partition
from flwr_split.errors import ConfigError
from flwr_split.nn import MODELS

MEMBERSHIP = ["membership_loss", "total_variation"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    torch.manual_seed(0)
    for module in (findings, distance):
        monkeypatch.setattr(module, "RESAMPLES", 100)
    monkeypatch.setattr(decoders, "_STEPS", 30)


def noise(count, shape=(20,), classes=3):
    return Examples(torch.randn(count, *shape), torch.randint(classes, (count,)))


def scored(values, labels=None, patients=None):
    """Records on which `nn.Identity` gives the true class these log-odds."""
    values = torch.as_tensor(values)
    labels = torch.zeros(len(values), dtype=torch.long) if labels is None else labels
    return Examples(F.one_hot(labels, 2) * values[:, None], labels, patients)


def wide():
    return nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 3))


def overfitted(data):
    model = wide()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(data.inputs), data.labels).backward()
        optimizer.step()
    return model


def membership(model, members, outsiders):
    return [
        audit.loss_attack(model, members, outsiders),
        audit.shadow_attack(model, wide, members, outsiders, shadows=2, epochs=5),
        audit.total_variation(model, members, outsiders),
    ]


def test_an_overfitted_model_is_flagged_and_one_that_never_saw_the_data_is_not():
    members, outsiders = noise(200), noise(200)
    loss, shadow, variation = found = membership(overfitted(members), members, outsiders)
    assert all(finding.flagged for finding in found)
    assert min(loss.scores["auc"].low, shadow.scores["auc"].low) > 0.7
    assert variation.scores["distance"].low > 0.4
    for finding in membership(overfitted(noise(200)), members, outsiders):
        score = next(iter(finding.scores.values()))
        assert not finding.flagged
        assert score.low <= score.chance <= score.high


def test_calibration_finds_what_the_records_difficulty_hides():
    def records():
        inputs = torch.cat([torch.randn(400, 1), torch.zeros(400, 1)], 1)
        return Examples(inputs, (torch.rand(400) < (inputs[:, 0] * 4).sigmoid()).long())

    class Remembering(nn.Module):
        def forward(self, x):
            return torch.stack([torch.zeros(len(x)), 4 * x[:, 0] + x[:, 1]], 1)

    class Blind(nn.Linear):
        def reset_parameters(self):
            self.weight.data.zero_()
            self.bias.data.zero_()

        def forward(self, x):
            return super().forward(x[:, :1]) * 10

    members, outsiders = records(), records()
    members.inputs[:, 1] = 0.3 * (2 * members.labels - 1)
    plain = audit.loss_attack(Remembering(), members, outsiders)
    calibrated = audit.shadow_attack(Remembering(), lambda: Blind(1, 2), members, outsiders, 2)
    assert plain.scores["auc"].high < 0.65 < calibrated.scores["auc"].low


def test_a_few_memorized_records_are_flagged_though_the_auc_is_chance():
    ours, theirs = torch.randn(2, 600)
    ours[:60] += 10
    ours[60:120] -= 10
    found = audit.loss_attack(nn.Identity(), scored(ours), scored(theirs))
    assert found.flagged
    assert not found.scores["auc"].beats_chance


def test_membership_scores_and_intervals_agree_with_independent_formulas(monkeypatch):
    monkeypatch.setattr(findings, "RESAMPLES", 600)
    ours, theirs = (torch.randn(2, 500, dtype=torch.float64) + torch.tensor([[1], [0]])).numpy()
    found = audit.loss_attack(nn.Identity(), scored(ours), scored(theirs)).scores
    assert found["auc"].value == pytest.approx(stats.mannwhitneyu(ours, theirs)[0] / 500**2)
    wins = ours[:, None] > theirs  # DeLong's standard error.
    error = math.sqrt((wins.mean(0).var() + wins.mean(1).var()) / 500)
    ends = (wins.mean() - 1.96 * error, wins.mean() + 1.96 * error)
    assert (found["auc"].low, found["auc"].high) == pytest.approx(ends, abs=0.005)
    assert found["tpr"].value == pytest.approx(np.mean(ours > np.sort(theirs)[-6]))
    losses = -np.log(stats.logistic.cdf(np.concatenate([ours, theirs])))
    expected = metrics.precision_recall_fscore_support(
        np.arange(1000) < 500, losses <= losses[:500].mean(), average="binary"
    )
    assert [found[name].value for name in ("precision", "recall", "f1")] == pytest.approx(
        expected[:3]
    )


def test_total_variation_of_two_normals_and_its_bias():
    ours, theirs = torch.randn(2, 4000)
    found = audit.total_variation(nn.Identity(), scored(ours + 1), scored(theirs))
    assert (
        found.scores["distance"].low < 2 * stats.norm.cdf(0.5) - 1 < found.scores["distance"].high
    )
    found = audit.total_variation(nn.Identity(), scored(ours[:200]), scored(theirs[:200]))
    bin_of_40 = stats.hypergeom(400, 40, 200)
    expected = 10 * bin_of_40.expect(lambda members: abs(2 * members - 40)) / 400
    assert found.scores["distance"].chance == pytest.approx(expected, rel=0.1)


def test_another_class_mix_is_not_taken_for_leakage():
    def side(share):
        labels = (torch.rand(500) < share).long()
        return scored(torch.randn(500) + 3 * labels, labels)

    members, outsiders = side(0.8), side(0.2)
    for attack in (audit.loss_attack, audit.total_variation):
        assert not attack(nn.Identity(), members, outsiders).flagged


def test_copies_of_a_patients_record_do_not_narrow_the_interval():
    values = torch.randn(2, 50)
    patients = np.arange(50).repeat(16)

    def width(*sides):
        auc = audit.loss_attack(nn.Identity(), *sides).scores["auc"]
        return auc.high - auc.low

    once = width(*map(scored, values))
    assert width(*(scored(v[patients], None, patients) for v in values)) == pytest.approx(
        once, rel=0.3
    )
    assert width(*(scored(v[patients]) for v in values)) < once / 2


def test_the_dp_bound_is_met_by_randomized_response():
    lie = 1 / (1 + math.exp(2))
    assert audit.most_true_positives(2, 0, lie) == pytest.approx(1 - lie)
    assert audit.most_true_positives(1, 1e-5) == pytest.approx(0.01 * math.e + 1e-5)
    assert audit.most_true_positives(1e4, 1e-5) == 1


@pytest.fixture(scope="module")
def digits():
    return Examples(*load("digits").train.batch(torch.arange(600))).divide()


def test_an_early_cut_gives_inputs_away_and_noise_does_not(digits):
    known, victims = digits
    model = MODELS["cnn"]((1, 8, 8), 10, False)
    early = audit.reconstruct(Wiretap(model, "block1").activations, known, victims)
    assert early.flagged
    assert early.scores["r2"].low > 0.8
    errors = (early.rebuilt - victims.inputs, known.inputs.mean(0) - victims.inputs)
    r2 = 1 - errors[0].square().sum() / errors[1].square().sum()
    assert early.scores["r2"].value == pytest.approx(float(r2), abs=1e-5)
    assert not audit.reconstruct(lambda x: torch.randn(len(x), 16, 4, 4), known, victims).flagged
    assert model.training
    assert model.block1[2].num_batches_tracked == 0


def test_columns_count_alike_whatever_their_units():
    data = Examples(torch.randn(600, 4) * torch.tensor([1e4, 1, 1, 1]), torch.zeros(600))
    found = audit.reconstruct(lambda rows: rows[:, :1], *data.divide())
    assert found.scores["r2"].low < 1 / 4 < found.scores["r2"].high


def test_the_wiretap_sees_what_plain_pytorch_computes():
    model = nn.Sequential(*wide()[:2], nn.Linear(128, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    data, wiretap = noise(30), Wiretap(model.requires_grad_(False), "1", "3")
    middle = model[:3](data.inputs).requires_grad_()
    F.cross_entropy(model[4](middle.relu()), data.labels, reduction="sum").backward()
    torch.testing.assert_close(wiretap.activations(data.inputs), model[:2](data.inputs))
    torch.testing.assert_close(wiretap.gradients(data.inputs, data.labels), (middle, middle.grad))


@pytest.mark.parametrize("tail", [None, "out"])
@pytest.mark.parametrize("regression", [False, True])
def test_gradients_give_labels_away_unless_they_are_empty(tail, regression):
    data = Examples(torch.randn(400, 6), torch.randn(400)) if regression else noise(400, (6,))
    model = MODELS["mlp"]((6,), 1 if regression else 3, regression)
    found = audit.recover_labels(Wiretap(model, "block1", tail), *data.divide())
    assert found.flagged
    assert found.scores["r2" if regression else "accuracy"].low > 0.95
    if tail:
        nn.init.zeros_(model.out.weight)
        assert not audit.recover_labels(Wiretap(model, "block1", tail), *data.divide()).flagged


@pytest.mark.parametrize("shape", [(5,), (2, 12), (3, 6, 7), (2, 6, 6), (1, 4, 5, 6)])
def test_pictures_keep_names_as_text(shape, tmp_path):
    found = audit.reconstruct(lambda x: x[..., ::2], *noise(60, shape).divide())
    figure = audit.draw(found, [r"$\nonsense$"] * 3, [r"$\nonsense$"] * 5)
    figure.savefig(tmp_path / "audit.png", dpi=20)
    first = figure.axes[0]
    assert r"$\nonsense$" in [first.get_ylabel(), *(t.get_text() for t in first.get_yticklabels())]


def test_the_library_refuses_what_it_cannot_score():
    with pytest.raises(ConfigError, match="held-out records come from 19 patient"):
        audit.loss_attack(wide(), noise(99), noise(19))
    with pytest.raises(ConfigError, match="do not fit the labels"):
        audit.loss_attack(wide(), noise(99, classes=4), noise(99, classes=4))
    with pytest.raises(ConfigError, match="NaN"):
        audit.loss_attack(nn.Identity(), scored([math.nan] * 30), scored([0.0] * 30))


def table(path, rows, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, 4)).round(3)
    lines = [f"{a},{b},{c},{d},{'ill' if a > b else 'well'}" for a, b, c, d in values]
    path.write_text("\n".join(["a,b,c,d,label", *lines]))
    return path


def train(folder, settings, nodes=2):
    settings = f"num-server-rounds=1 output-dir='{folder}' {settings}"
    assert main(["run", "--nodes", str(nodes), "--workers", "1", "-c", settings]) == 0
    return folder


def audited(run, output, *flags):
    assert main(["audit", str(run), "--shadows=0", "-o", str(output), *map(str, flags)]) == 0
    return json.loads((output / "audit.json").read_text())


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(["audit", *map(str, arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    run_here(folder / "run", f"dataset={table(folder / 'rows.csv', 300)}", 2)
    return folder / "run"


def test_the_command_writes_a_report_that_repeats_for_a_seed(run, tmp_path, capsys):
    assert main(["audit", str(run), "--shadows=2"]) == 0
    assert "audit.png shows real records" in capsys.readouterr().out
    report = json.loads((run / "audit.json").read_text())
    assert report["format"] == 1
    assert len(report["measures"]) == 5
    flagged = [name for name, found in report["measures"].items() if found["flagged"]]
    assert flagged == ["reconstruction", "label_recovery"]
    assert audited(run, tmp_path, "--shadows=2") == report
    assert (tmp_path / "audit.png").read_bytes() == (run / "audit.png").read_bytes()
    assert sys.platform == "win32" or (run / "audit.png").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("settings", "note"), [("strategy=fedavg", "has no cut"), ("encrypt=body", "only ciphertexts")]
)
def test_without_plain_activations_only_membership_is_measured(run, tmp_path, settings, note):
    report = audited(run, tmp_path, "-c", settings)
    assert list(report["measures"]) == MEMBERSHIP
    assert note in report["notes"][-1]
    assert not (tmp_path / "audit.png").exists()


def test_sent_labels_and_the_spent_epsilon_are_reported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "metrics.jsonl").write_text('{"epsilon": 0.5}\n{"epsilon": 1.0}\n')
    report = audited(copy, tmp_path, "-c", "dp-epsilon=2 loss-on=server")
    assert report["dp"]["epsilon"] == 1
    assert report["dp"]["tpr_bound"] == pytest.approx(0.0272, abs=1e-4)
    assert any("sent its labels" in note for note in report["notes"])
    assert report["measures"]["label_recovery"]["scores"]["accuracy"]["low"] == 1


def test_a_bound_that_rounds_to_one_is_called_none(run, tmp_path):
    report = audited(run, tmp_path, "-c", "dp-epsilon=8 strategy=fedavg")
    assert "puts no bound" in report["notes"][0]


def test_local_dp_hides_inputs_and_labels_from_the_server(run, tmp_path):
    measures = audited(run, tmp_path, "-c", "dp-epsilon=0.1 dp-mode=local")["measures"]
    assert measures["reconstruction"]["scores"]["r2"]["value"] < 0.1
    assert measures["label_recovery"]["scores"]["accuracy"]["value"] < 0.8


def test_a_site_audits_its_own_model_and_files(tmp_path, capsys):
    files = [table(tmp_path / f"{site}.csv", 200 + 100 * site, site) for site in range(2)]
    settings = f"strategy=multi-site heads=private dataset={tmp_path}/{{partition-id}}.csv"
    run = train(tmp_path / "run", settings)
    assert "--site" in refusal(capsys, run)
    report = audited(run, tmp_path, "--site", 1)
    assert report["measures"]["reconstruction"]["records"] == 300 * 0.8 / 2
    (tmp_path / "site").mkdir()
    alone = shutil.copy(run / "sites/site-1.safetensors", tmp_path / "site")
    assert "--dataset" in refusal(capsys, alone)
    own = audited(alone, tmp_path, "--dataset", files[1])
    assert own["measures"] == report["measures"]


def test_a_site_of_a_shared_data_set_is_audited_on_its_part(tmp_path):
    data = table(tmp_path / "rows.csv", 300)
    settings = f"strategy=multi-site heads=private partition=ratio:1:1:2 seed=3 dataset={data}"
    subject = load_subject(train(tmp_path / "run", settings, 3), {}, 2, None)
    expected = partition(subject.data.train.labels.numpy(), "ratio:1:1:2", 3, 3)[2]
    assert subject.members.tolist() == expected.tolist()


def test_mistakes_are_explained_in_one_line(run, tmp_path, capsys):
    assert "does not exist" in refusal(capsys, tmp_path / "missing")
    assert "holds no whole model" in refusal(capsys, tmp_path)
    assert "--dataset" in refusal(capsys, run, "--dataset", tmp_path / "moved.csv")
    few = table(tmp_path / "few.csv", 60)
    assert "held-out records of 12 patient(s)" in refusal(capsys, run, "--dataset", few)
    assert "give --site too" in refusal(capsys, run, "--nodes", 2)
    assert "from 0 to 1" in refusal(capsys, run, "--site", 2)
    assert "from 0 to 2" in refusal(capsys, run, "--site", 3, "--nodes", 3)
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("run.json"))
    assert "give --nodes" in refusal(capsys, copy, "--site", 0)
    assert "block1" in refusal(capsys, run, "-c", "cut=blok1")
    assert "2 or more" in refusal(capsys, run, "--shadows", 1)
