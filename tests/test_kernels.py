"""oneDNN's products against PyTorch's own. They are forced on, so that any x86 processor tests them."""

from copy import deepcopy

import psutil
import pytest
import torch
from helpers import FAMILIES, gradient, make_df, make_learner, one_pass_scores, relative_error
from processes import run_ranks
from torch import nn

from longdoc_fastai.model import kernels
from longdoc_fastai.model.devices import MB
from longdoc_fastai.model.kernels import fast_linear_layers, onednn_is_faster

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 build of PyTorch")


@pytest.fixture
def products(monkeypatch):
    """Turns oneDNN on for layers of any size, and gets the shapes of its products."""
    shapes, multiply = [], kernels._onednn_linear

    def recorded(rows, weight, bias=None):
        shapes.append((rows.shape, weight.shape))
        return multiply(rows, weight, bias)

    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(kernels, "_onednn_linear", recorded)
    torch.manual_seed(0)
    return shapes


LOSSES = {
    "squares": lambda y: y.square().sum(),
    "a gradient without strides": lambda y: y.sum(),
    "a change in place": lambda y: y.div_(3).square().sum(),
}


def quickly(layer, x):
    with fast_linear_layers(x.device):
        return layer(x)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(64,), (2, 64), (3, 43), (2, 5, 7), (1100,)])
def test_results_and_gradients_are_those_of_float64(products, shape, bias, loss):
    layer, stored = nn.Linear(24, 40, bias), torch.randn(24, *shape, requires_grad=True)
    reference = deepcopy(layer).double()
    for x in (stored.movedim(0, -1), stored.movedim(0, -1).contiguous()):
        found, expected = (
            [y.detach().clone(), *torch.autograd.grad(loss(y), [x, *module.parameters()])]
            for module, y in ((layer, quickly(layer, x)), (reference, reference(x.double())))
        )
        assert max(relative_error(a.detach(), b.detach()) for a, b in zip(found, expected, strict=True)) < 1e-5
    assert len(products) == 6


def test_a_frozen_layer_keeps_no_input(products):
    layer, saved = nn.Linear(24, 40).requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        quickly(layer, torch.randn(64, 24, requires_grad=True))
    assert products and saved == [layer.weight.shape]


@pytest.mark.parametrize("family, checkpoint_layers", [*((family, False) for family in FAMILIES), ("bert", True)])
def test_every_family_has_the_gradient_of_plain_pytorch(small_encoder, products, family, checkpoint_layers):
    options = {"data": {"chunk_len": 50}, "token_budget": 200, "checkpoint_layers": checkpoint_layers}
    learn = make_learner(small_encoder(family), make_df(longest=200), **options)
    model, (x, _) = learn.model, learn.dls.valid.one_batch()
    found, n_products = gradient(model, model(x)[:, 0].sum()), len(products)
    assert relative_error(found, gradient(model, one_pass_scores(model, x)[:, 0].sum())) < 1e-4
    assert len(products) == n_products, "the encoder by itself must stay plain PyTorch"
    assert (n_products > 0) == (family != "gpt2")  # which has no `nn.Linear`


def test_whatever_is_unusual_takes_the_usual_path(products, monkeypatch):
    layer, x = nn.Linear(24, 40), torch.randn(64, 24)
    with torch.autocast("cpu", torch.bfloat16):
        assert quickly(layer, x).dtype == torch.bfloat16
    assert quickly(deepcopy(layer).double(), x.double()).dtype == torch.float64
    torch.testing.assert_close(quickly(layer, x.to_sparse()), layer(x))
    torch.testing.assert_close(quickly(torch.compile(layer, backend="aot_eager", fullgraph=True), x), layer(x))
    assert quickly(layer, torch.nested.nested_tensor([x, x[:9]], layout=torch.jagged)).is_nested
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        quickly(layer, torch.randn(64, 25))
    strided = deepcopy(layer)
    strided.bias = nn.Parameter(torch.randn(80)[::2])  # which oneDNN would misread
    torch.testing.assert_close(quickly(strided, x), strided(x))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(quickly(layer, x), layer(x))
    assert not products


def test_rows_of_any_length_make_few_shapes(products):
    layer = nn.Linear(2, 2).requires_grad_(False)
    for length in range(64, 8193, 7):
        assert len(quickly(layer, torch.ones(length, 2))) == length
        assert products[-1][0][0] < max(length + 128, 1.25 * length)
    assert len(set(products)) == 20


def growth_over_many_lengths():
    kernels.onednn_is_faster = lambda: True
    layer, used = nn.Linear(384, 384), []
    for lengths in ([1024], range(64, 1024, 5)):
        for length in lengths:
            quickly(layer, torch.ones(length, 384, requires_grad=True)).sum().backward()
        used.append(psutil.Process().memory_info().rss)
    return used[1] - used[0]


def test_memory_does_not_grow_with_each_new_length():
    assert run_ranks(1, growth_over_many_lengths)[0] < 100 * MB


@pytest.mark.parametrize(
    "name, avx512, expected",
    [("AMD EPYC 9654", True, True), ("AMD Ryzen 7 5800X", False, False), ("Intel Xeon 8480+", True, False)],
)
def test_which_processors_get_onednn(monkeypatch, name, avx512, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512}, raising=False)
    assert onednn_is_faster.__wrapped__() is expected
