"""Each family of models trains as it does unsplit, at several cuts."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from families import FAMILIES, Family, bert, classified, loop_of, text
from harness import assert_same, initial_state, plain, run, weights
from torch import nn

from flwr_split import CutError, SplitError, split
from flwr_split.strategies import MultiSite, SplitFed


def split_weights(family, cut, tail, loop, network=False):
    # Alternating by batch always uses the network link; with one client it changes nothing.
    options = {"version": 2, "interleave": "batch"} if network else {}
    strategy = SplitFed(
        family.make(), cut, tail, example=family.example(), fraction_evaluate=0, **options
    )
    return weights(strategy, (1,), 1, family.make, loop=loop)


@pytest.mark.parametrize(
    ("name", "number"), [(n, i) for n, family in FAMILIES.items() for i in range(len(family.cuts))]
)
def test_a_family_trains_as_unsplit(name, number):
    family = FAMILIES[name]
    loop = loop_of(family)
    got = split_weights(family, *family.cuts[number], loop, network=number == 1)
    assert_same(got, plain([0], (1,), loop=loop, make=family.make))
    start = initial_state(family.make)
    assert sum(not torch.equal(got[key], start[key]) for key in got) >= 8


def in_a_turn(name, work, number=0):
    """Return what `work(model, batch)` gives with an attached model, and with a plain one."""
    family, results = FAMILIES[name], []

    def loop(model, _):
        results.append(work(model, family.batches()[0]))

    split_weights(family, *family.cuts[number], loop)
    plain([0], (1,), loop=loop, make=family.make)
    return results


@pytest.mark.parametrize("name", ["bert", "gpt2", "lora", "t5"])
def test_evaluation_gives_the_same_outputs(name):
    @torch.inference_mode()
    def work(model, batch):
        unlabelled = {key: value for key, value in batch.items() if key != "labels" or name == "t5"}
        return model.eval()(**hf.BatchEncoding(batch)).loss, model(**unlabelled).logits

    assert_same(*in_a_turn(name, work))


@pytest.mark.parametrize("name", ["gpt2", "lora"])
def test_a_decoder_generates_without_its_cache(name):
    def work(model, batch, **options):
        prompt = batch["input_ids"][:1, :2]
        return model.eval().generate(input_ids=prompt, max_new_tokens=4, **options)

    assert_same(*in_a_turn(name, functools.partial(work, use_cache=False)))
    with pytest.raises(SplitError, match="pass use_cache=False"):
        in_a_turn(name, work)


def test_values_from_inside_the_body_raise():
    def work(model, batch):
        return model(**batch, output_hidden_states=True).hidden_states[1].sum()

    with pytest.raises(SplitError, match="stays on the server"):
        in_a_turn("bert", work)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_gradient_checkpointing_gives_the_same_weights(name):
    def build():
        model = FAMILIES[name].build()
        model.gradient_checkpointing_enable()
        return model

    family = Family(build, FAMILIES[name].batch, [])
    got = split_weights(family, *FAMILIES[name].cuts[1], loop_of(family))
    assert_same(got, plain([0], (1,), loop=loop_of(family), make=family.make))


def test_autocast_gives_the_same_weights():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    loop = loop_of(Family(bert, classified, [], loss))
    strategy = SplitFed(bert(), *FAMILIES["bert"].cuts[1], fraction_evaluate=0)
    got = weights(strategy, (1,), 1, bert, loop=loop)
    assert_same(got, plain([0], (1,), loop=loop, make=bert), rtol=1e-6, atol=1e-7)


def test_dropout_in_the_body_follows_the_mode():
    family = Family(functools.partial(bert, attention_probs_dropout_prob=0.5), classified, [])

    def loop(model, _):
        losses.extend(model.train(mode)(**family.batches()[0]).loss.item() for mode in modes)

    losses, modes = [], (True, True, False, False)
    split_weights(family, "bert.embeddings", "classifier", loop)
    assert len(set(losses)) == 3
    assert losses[2] == losses[3]


def test_a_users_model_around_a_pretrained_one():
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.out = bert().bert, nn.Linear(16, 2)

        def forward(self, batch):
            mask = batch["attention_mask"]
            hidden = self.encoder(batch["input_ids"], mask).last_hidden_state
            return self.out((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    family = Family(Scorer, classified, [], lambda m, b: F.cross_entropy(m(b), b["labels"]))
    example = (text(2, 3),)
    strategy = SplitFed(family.make(), "encoder.embeddings", example=example, fraction_evaluate=0)
    got = weights(strategy, (1,), 1, family.make, loop=loop_of(family))
    assert_same(got, plain([0], (1,), loop=loop_of(family), make=family.make))


def test_sites_in_step_may_have_batches_of_other_lengths():
    family = FAMILIES["bert"]
    parts = family.batches()[:2]

    def step(model, loss):
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()

    def site(model, data):
        step(model, lambda model: model(**parts[3 - len(data[0][1])]).loss)

    def joined(model, _):
        step(model, lambda model: 0.6 * model(**parts[0]).loss + 0.4 * model(**parts[1]).loss)

    strategy = MultiSite(family.make(), *family.cuts[1], fraction_evaluate=0)
    got = run(strategy, (3, 2), 1, family.make, loop=site).arrays.to_torch_state_dict()
    assert_same(dict(got), plain([0], loop=joined, make=family.make))


def test_tied_weights_on_both_sides_are_refused_by_name():
    with pytest.raises(CutError, match=r"'transformer\.wte\.weight' is used by both.*lm_head"):
        split(FAMILIES["gpt2"].make(), "transformer.h.0")


def test_split_runs_a_relayed_model_in_one_piece():
    family = FAMILIES["llama"]
    model, batch = family.make(), family.batches()[0]
    parts = split(model, *family.cuts[1])
    assert_same(parts(**batch).loss, copy.deepcopy(model)(**batch).loss)
    assert parts.side_inputs == ["attention_mask"]
    assert {key.split(".")[2] for key in parts.body.state_dict()} == {"1", "2"}


def test_a_client_with_another_attention_is_refused():
    strategy = SplitFed(bert(attn_implementation="eager"), "bert.embeddings")
    with pytest.raises(SplitError, match="attn_implementation is 'sdpa' here and 'eager' there"):
        weights(strategy, (1,), 1, bert)
