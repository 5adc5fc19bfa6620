"""The tensor layers against TensorLy, and the built-in models."""

import math

import numpy as np
import pytest
import tensorly
import torch
from torch import nn

from flwr_split import ConfigError, split
from flwr_split.nn import MODELS, TCL, TRL

shapes = pytest.mark.parametrize("shape", [(4, 5, 3), (3, 4, 2, 5)], ids=["2d", "3d"])
forms = pytest.mark.parametrize("form", ["tucker", "cp"])


def scrambled(layer):
    for weight in layer.double().parameters():
        nn.init.normal_(weight)
    return layer


def arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@shapes
@forms
def test_tcl_is_tensorlys_contraction(shape, form):
    layer, x = scrambled(TCL(shape, 3, form)), torch.randn(6, *shape).double()
    factors = arrays(layer.factors)
    if form == "tucker":
        modes = range(1, len(shape) + 1)
        expected = tensorly.tenalg.multi_mode_dot(x.numpy(), factors, modes, transpose=True)
    else:
        expected = x.flatten(1).numpy() @ tensorly.tenalg.khatri_rao(factors)
    np.testing.assert_allclose(layer(x).detach(), expected, rtol=1e-9)
    assert expected.shape[1:] == layer.output_shape


@shapes
@forms
def test_trl_is_tensorlys_dense_regression(shape, form):
    layer, x = scrambled(TRL(shape, 7, 3, form)), torch.randn(6, *shape).double()
    factors = arrays([*layer.contraction.factors, layer.output.weight])
    if form == "tucker":
        core = layer.core.weight.detach().T.reshape(layer.ranks).numpy()
        weight = tensorly.tucker_to_tensor((core, factors))
    else:
        weight = tensorly.cp_to_tensor((None, factors))
    expected = tensorly.tenalg.inner(x.numpy(), weight, len(shape)) + arrays([layer.output.bias])[0]
    np.testing.assert_allclose(layer(x).detach(), expected, rtol=1e-9)


@shapes
@forms
@pytest.mark.parametrize("make", [lambda s, f: TCL(s, 2, f), lambda s, f: TRL(s, 3, 2, f)])
def test_gradcheck(make, shape, form):
    layer = scrambled(make(shape, form))
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(
        run, (torch.randn(2, *shape).double().requires_grad_(), *weights)
    )


@forms
def test_outputs_start_at_unit_scale(form):
    torch.manual_seed(0)
    shape = (32, 8, 8, 8)
    for layer in (TCL(shape, 4, form), TRL(shape, 64, 6, form)):
        assert layer(torch.randn(400, *shape)).std().item() == pytest.approx(1, abs=0.15)


@shapes
@forms
def test_from_linear_recovers_a_layer_of_low_rank(shape, form):
    torch.manual_seed(0)
    source, linear = scrambled(TRL(shape, 7, 2, form)), nn.Linear(math.prod(shape), 7).double()
    basis = torch.eye(math.prod(shape)).double().reshape(-1, *shape)
    linear.weight.data = (source(basis) - source.output.bias).T.detach()
    x = torch.randn(6, *shape).double()
    with tensorly.backend_context("pytorch"):  # The user's choice does not matter, and stays.
        layer = TRL.from_linear(linear, shape, 2, form)
        assert tensorly.get_backend() == "pytorch"
    torch.testing.assert_close(layer(x), linear(x.flatten(1)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TCL((4, 5), (2, 6)), r"up to \(4, 5\)"),
        (lambda: TCL((4, 5), (2, 2), "cp"), "give a whole number above 0"),
        (lambda: TRL((4, 5), 3, 2, "tt"), "no form 'tt'"),
        (lambda: TRL.from_linear(nn.Linear(9, 2), (4, 5), 2), "before flattening"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("name", MODELS)
def test_each_model_can_be_cut_at_its_default(name):
    shape = (7,) if name == "mlp" else (1, 17, 20, 16) if "3d" in name else (3, 33, 20)
    model, x = MODELS[name](shape, 3, False).eval(), torch.randn(2, *shape)
    parts = split(model, model.default_cut, "out")
    torch.testing.assert_close(parts(x), model(x))
    assert model(x).shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "shape"), [("cnn-tensor", (3, 32, 32)), ("lenet3d-tensor", (1, 32, 32, 32))]
)
def test_a_trls_core_can_be_the_whole_body(name, shape):
    model, x = MODELS[name](shape, 3, False).eval(), torch.randn(2, *shape)
    parts = split(model, "hidden.0.contraction", "hidden.0.output")
    assert list(parts.body.state_dict()) == ["hidden.0.core.weight"]
    torch.testing.assert_close(parts(x), model(x))


@pytest.mark.parametrize("name", ["lenet3d", "alexnet3d", "resnet3d"])
@pytest.mark.parametrize("side", [32, 96])
def test_the_tcl_shrinks_the_upload(name, side):
    def upload(name):
        with torch.device("meta"):
            model = MODELS[name]((1, side, side, side), 2, False)
            return (
                split(model, model.default_cut).head(torch.empty(1, 1, side, side, side))[0].numel()
            )

    assert upload(f"{name}-tensor") <= min(4096, upload(name) / 16)


def test_resnet18_has_the_published_size():
    with torch.device("meta"):
        model = MODELS["resnet18"]((3, 224, 224), 1000, False)
    assert sum(weight.numel() for weight in model.parameters()) == 11_689_512
