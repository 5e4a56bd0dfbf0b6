import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from stvqa.speed import dropout as quick
from stvqa.speed.dropout import QuickDropout, attention, dropout
from stvqa.training.presets import preset
from stvqa.training.task import Shard
from stvqa.training.trainer import Trainer


@given(st.floats(0, 1), st.integers(0, 1000))
def test_values_are_dropped_independently_at_the_given_rate(p, seed):
    torch.manual_seed(seed)
    first, second = (dropout(torch.ones(200_001), p) == 0 for _ in range(2))
    assert first.float().mean() == pytest.approx(p, abs=0.006)
    for one, other in [(first, second), (first[1:], first[:-1])]:
        assert (one & other).float().mean() == pytest.approx(p * p, abs=0.006)


@given(st.lists(st.integers(0, 5), max_size=4), st.sampled_from([torch.float32, torch.bfloat16]))
def test_kept_values_and_their_gradients_are_scaled_and_follow_the_seed(shape, dtype):
    x, results = torch.ones(shape, dtype=dtype, requires_grad=True), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(dropout(x, 0.75))
    results[0].sum().backward()
    assert set(results[0].flatten().tolist()) <= {0, 4} and results[0].dtype == dtype
    assert torch.equal(*results) and torch.equal(x.grad, results[0])
    assert torch.equal(dropout(x, 0.75, training=False), x)


@pytest.mark.parametrize("options", [{}, {"scale": 0.7}, {"is_causal": False}])
@pytest.mark.parametrize("mask", [None, torch.ones(5, 5).tril().bool(), torch.eye(5) * -3])
def test_attention_is_pytorchs_but_for_the_dropout(mask, options, monkeypatch):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 5, 8)
    expected = functional.scaled_dot_product_attention(*inputs, mask, **options)
    assert not torch.allclose(attention(*inputs, mask, 0.5, **options), expected)
    monkeypatch.setattr(quick, "dropout", lambda x, p: x)
    torch.testing.assert_close(attention(*inputs, mask, 0.5, **options), expected)


def test_causal_attention_stays_causal():
    query, key, value = torch.ones(3, 1, 2, 4)
    value[0, 1] = 1e6
    with QuickDropout():
        found = functional.scaled_dot_product_attention(query, key, value, None, 0.5, True)
    assert found[0, 0].max() <= 2


@pytest.mark.parametrize("tuned", [True, False])
def test_a_tuned_step_draws_none_of_pytorchs_masks(own_data, tuned):
    task = preset("custom", own_data | {"tuned": tuned}).task()
    task.prepare(torch.device("cpu"))
    step = Trainer(task.build_model(), task, task.config.training)
    with torch.profiler.profile() as profile:
        step(task.batch(0, Shard()))
    assert any("bernoulli" in event.key for event in profile.key_averages()) != tuned
