"""`flwr-split cuts` foretells what a run's meter counts."""

import pytest
import torch
from families import FAMILIES
from harness import run
from torch import nn

from flwr_split.cli import main
from flwr_split.cut.costs import Costs
from flwr_split.strategies import SplitLearning


def reference():
    head = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    body = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*head, *body, nn.Flatten(), nn.Linear(2048, 10))


def gpt2():
    return FAMILIES["gpt2"].build()


def sentences():
    return FAMILIES["lstm"].example()


def reader():
    return FAMILIES["lstm"].make()


def test_costs_agree_with_a_count_by_hand():
    cost = Costs(reference(), torch.rand(32, 3, 32, 32)).of("2", None)
    images, maps, pooled, logits = (4 * 32 * n for n in (3 * 1024, 16 * 1024, 16 * 256, 10))
    assert cost.parameters == 16 * 27 + 16
    assert cost.flops == 2 * 32 * 1024 * 16 * 27
    indices = 2 * pooled
    assert cost.memory == 2 * 4 * 448 + images + maps + indices + 2 * (pooled + logits)
    assert (cost.up, cost.down, cost.weights) == (pooled + logits, pooled + logits, 4 * 448)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mobilenet"])
def test_costs_agree_with_the_meter(name):
    family = FAMILIES[name]
    batch = family.batches()[0]
    example = batch[:-1] if isinstance(batch, tuple) else batch
    costs = Costs(family.make(), example)
    assert costs.unsplit.flops > 1000
    for cut, tail in family.cuts:
        strategy = SplitLearning(family.make(), cut, tail, example=example, fraction_evaluate=0)
        run(strategy, (1,), 2, family.make, loop=lambda m, _: family.loss(m, batch).backward())
        meter, cost = strategy.latest["train"].meter, costs.of(cut, tail)
        for counts, foretold in ((meter.up, cost.up), (meter.down, cost.down)):
            assert counts["activations"] + counts["gradients"] == foretold
            assert counts["weights"] == cost.weights


def table(capsys, *arguments):
    assert main(["cuts", *arguments]) == 0
    first, _, _, *rows, _, last = capsys.readouterr().out.splitlines()
    return first, {row.split()[0]: " ".join(row.split()[1:]) for row in rows}, last


def test_the_command_lists_every_cut_beside_fedavg(capsys):
    first, rows, last = table(capsys, f"{__name__}:reference", "--samples", "64")
    assert "32x3x32x32 and 64 samples" in first
    assert list(rows) == ["(FedAvg)", *"0123456"]
    assert rows["(FedAvg)"].endswith("0 B 0 B 204.6 kB 1.00")
    assert rows["2"] == "448 28.3 M 4.6 MB 525.6 kB 525.6 kB 2.1 MB 10.29"
    assert last == "0 of 7 cuts move fewer bytes than FedAvg."


def test_the_command_finds_inputs_and_a_tail_where_one_is_needed(capsys):
    first, rows, _ = table(capsys, f"{__name__}:gpt2", "--batch-size", "2")
    assert "2x128" in first
    assert "Tail: lm_head. No cut works without" in first
    assert "transformer.h.1" in rows
    assert "first" in table(capsys, f"{__name__}:reader", "--example", f"{__name__}:sentences")[1]
    assert "block1" in table(capsys, "cnn", "--input", "1x8x8")[1]


def reshaping():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).reshape(-1, 64))

    return Net(nn.Conv2d(1, 1, 1), nn.Linear(64, 2))


def test_the_guessed_input_keeps_the_batch_size(capsys):
    assert "32x1x8x8" in table(capsys, f"{__name__}:reshaping")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cnm", "did you mean 'cnn'"),
        ("cnn --input 3x", "is not a shape"),
        ("cnn --tail owt", "no submodule 'owt'"),
        ("cnn --samples 0", "too few"),
        ("cnn --batch-size 1000000", "A batch is limited to"),
        (f"{__name__}:reference --input 3x9x9", "3x9x9 gives RuntimeError"),
        (f"{__name__}:reader", "set --input or --example"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message, capsys):
    assert main(["cuts", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
