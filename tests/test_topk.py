import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from stvqa.layers.picks import plain_picks, shifted_picks
from stvqa.transtr.topk import hard_topk, perturbed_topk, random_topk, sinkhorn_topk

METHODS = [hard_topk, perturbed_topk, sinkhorn_topk, random_topk]


@st.composite
def cases(draw):
    n = draw(st.integers(1, 12))
    torch.manual_seed(draw(st.integers(0, 1000)))
    return torch.rand(draw(st.integers(1, 3)), n, dtype=torch.float64), draw(st.integers(1, n))


@given(cases())
def test_value_and_gradient_equal_the_one_hot_estimator_on_the_same_noise(case):
    (scores, k), samples, sigma = case, 40, 0.3
    noise = torch.randn(samples, scores.shape[1], dtype=torch.float64)
    upstream = torch.randn(len(scores), k, scores.shape[1], dtype=torch.float64)
    value, gradient = torch.zeros_like(upstream), torch.zeros_like(scores)
    for row, score in enumerate(scores):
        for draw in noise:
            hot = torch.eye(len(score))[sorted((score + sigma * draw).topk(k).indices.tolist())]
            value[row] += hot.double() / samples
            gradient[row] += (upstream[row] * hot * draw).sum(0) / (samples * sigma)
    slots = perturbed_topk(scores.requires_grad_(), k, sigma=sigma, noise=noise)
    slots.backward(upstream)
    torch.testing.assert_close(slots, value)
    torch.testing.assert_close(scores.grad, gradient)


@given(cases(), st.sampled_from([1, 40, 30_000]), st.booleans(), st.floats(0, 1))
def test_the_cpu_finds_the_same_picks_as_other_devices(case, samples, ties, padding):
    scores, k = case
    shifts = torch.randn(samples, scores.shape[1], dtype=scores.dtype)
    scores, shifts = (scores.round(), shifts.round()) if ties else (scores, shifts)
    scores[torch.rand_like(scores) < padding] = -torch.inf
    assert torch.equal(shifted_picks(scores, shifts, k), plain_picks(scores, shifts, k))


def test_the_gradient_is_the_slope_of_the_smoothed_choice():
    torch.manual_seed(0)
    scores = torch.tensor([[0.0, 0.1]], requires_grad=True)
    perturbed_topk(scores, 1, samples=200_000, sigma=0.1)[0, 0, 0].backward()
    gap = torch.distributions.Normal(0, 0.1 * 2**0.5)
    slope = gap.log_prob(torch.tensor(0.1)).exp().item()
    assert scores.grad[0, 0].item() == pytest.approx(slope, rel=0.03)


@pytest.mark.parametrize("method", METHODS)
@given(case=cases(), padding=st.integers(0, 12))
def test_slots_are_distributions_over_real_items(method, case, padding):
    scores, k = case
    real = max(scores.shape[1] - padding, 0)
    scores[:, real:] = -torch.inf
    slots = method(scores, k)
    expected = (torch.arange(k) < real).double().expand(len(scores), k)
    torch.testing.assert_close(slots.sum(2), expected, atol=1e-5, rtol=0)
    assert slots[..., real:].abs().sum() == 0 and slots.min() >= 0
    assert slots.sum(1).max() <= 1 + 1e-9


@given(cases())
def test_soft_choices_tend_to_the_hard_one(case):
    scores, k = case
    for soft in (perturbed_topk(scores, k, sigma=1e-9), sinkhorn_topk(scores, k, epsilon=1e-7)):
        torch.testing.assert_close(soft, hard_topk(scores, k))


def test_sinkhorn_equals_the_matrix_iteration_and_its_gradient():
    torch.manual_seed(0)
    scores = torch.rand(7, dtype=torch.float64, requires_grad=True)
    kernel = (-((scores[:, None] - torch.tensor([0.0, 1.0])) ** 2) / 0.1).exp()
    v, room = torch.ones(2, dtype=torch.float64), torch.tensor([4.0, 3.0])
    for _ in range(500):
        u = 1 / (kernel @ v)
        v = room / (kernel.T @ u)
    plan, ours = u * kernel[:, 1] * v[1], sinkhorn_topk(scores[None], 3)[0].sum(0)
    torch.testing.assert_close(ours, plan)
    weights = torch.randn(7, dtype=torch.float64)
    gradients = [torch.autograd.grad(x @ weights, scores)[0] for x in (ours, plan)]
    torch.testing.assert_close(*gradients)


def test_no_tensor_has_batch_by_samples_by_k_by_n_elements():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        perturbed_topk(torch.rand(4, 30, requires_grad=True), 8, samples=50).sum().backward()
    assert max(sizes) <= 4 * 50 * 30


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [0, 4])
def test_an_impossible_k_is_refused(method, k):
    with pytest.raises(ValueError, match="1 <= k <= N"):
        method(torch.rand(2, 3), k)
