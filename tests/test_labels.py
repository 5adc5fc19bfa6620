"""Labels stay on the client even where they pass for masks, and real masks cross."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch import nn

from flwr_split import CutError
from flwr_split.cut import plan_cut

LOSSES = {
    "function": lambda model, h, mask: F.binary_cross_entropy_with_logits(model.body(h), mask),
    "module": lambda model, h, mask: model.loss(model.body(h), mask),
    "dice": lambda model, h, mask: (model.body(h).sigmoid() * mask).sum() / mask.sum(),
    "compared": lambda model, h, mask: model.loss(model.body(h), (mask == 1).float()),
    "inside": lambda model, h, mask: model.scorer(h, mask),
}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Conv2d(4, 1, 1)

    def forward(self, h, mask):
        return F.mse_loss(self.out(h), mask)


class Segmenter(nn.Module):
    def __init__(self, loss, relayed):
        super().__init__()
        self.head, self.body, self.scorer = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 1, 1), Scorer()
        self.loss, self.kind, self.relayed = nn.BCEWithLogitsLoss(), loss, relayed

    def forward(self, image, mask):
        if self.relayed and image.isnan().any():
            raise ValueError
        return LOSSES[self.kind](self, self.head(image).relu(), mask)


def sent_by(model, cut, *arguments):
    """Check the cut model's output, and return the shapes that reached the body."""
    modules, shapes = dict(model.named_modules()), []

    def cross(code, values):
        shapes.extend(tuple(value.shape) for value in values)
        return code.run_body(modules, values)

    keyed = {str(place): value for place, value in enumerate(arguments)}
    output = plan_cut(model, cut, None, arguments).run(modules, model.forward, keyed, cross)
    assert_same(output, model(*arguments), atol=1e-6)
    return shapes


@pytest.mark.parametrize("relayed", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_segmentation_target_named_mask_stays(loss, relayed):
    image, mask = torch.randn(2, 3, 5, 5), torch.rand(2, 1, 5, 5).round()
    assert sent_by(Segmenter(loss, relayed), "head", image, mask) == [(2, 4, 5, 5)]


def test_a_target_that_is_used_before_the_last_layer_is_refused():
    class Supervised(Segmenter):
        def forward(self, image, mask):
            h = self.head(image)
            return F.mse_loss(self.body(h), mask) + self.scorer.out(h).mean()

    with pytest.raises(CutError, match="the input 'mask' would reach the server"):
        plan_cut(Supervised("", False), "head", None)


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.embed, self.encoder = nn.Embedding(9, 8), nn.TransformerEncoder(layer, 3, **options)
        self.lstm = nn.LSTM(8, 8)

    def forward(self, words):
        h = self.encoder(self.embed(words), src_key_padding_mask=words == 0)
        self.lstm.flatten_parameters()
        return self.lstm(h)[0].mean(1)


def test_a_padding_mask_crosses_and_evaluation_is_never_different():
    words = torch.tensor([[1, 2, 3], [4, 5, 0]])
    with torch.no_grad():
        assert sorted(sent_by(Encoder().eval(), "embed", words)) == [(2, 3), (2, 3, 8)]
        sent_by(Encoder(enable_nested_tensor=False).eval(), "encoder.layers.0", words)
    with pytest.raises(CutError, match="enable_nested_tensor=False"):
        plan_cut(Encoder(), "encoder.layers.0", None, words)
