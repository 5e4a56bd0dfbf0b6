"""Properties that every variant of TranSTR must have."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stvqa.data.examples import Example, FeatureInfo, VideoFeatures
from stvqa.data.store import from_arrays
from stvqa.speed.batches import VideoFeed
from stvqa.training.overrides import override
from stvqa.training.task import Training
from stvqa.training.variants import ABLATIONS, ALL_RELEASED, RELEASED
from stvqa.training.videoqa import VideoQAConfig
from stvqa.transtr.model import TranSTRConfig
from stvqa.videoqa.text import TextConfig

VARIANTS = ABLATIONS | RELEASED
VARIANTS["released"] = ALL_RELEASED
VARIANTS["uniform frames"] = {"model.frame_selector": "uniform"}
VARIANTS["uniform frames, ranked"] = {"model.frame_selector": "uniform", "model.score": "tokens"}
VARIANTS["more slots than pairs"] = {"model.k_frames": 40, "model.k_objects": 40}
DETERMINISTIC = [name for name in VARIANTS if name != "Random K"]
EXAMPLES = [
    Example("a", "0", "why so", ("to eat", "for fun", "no"), 0),
    Example("b", "1", "what does the small dog do after it jumps", ("sit", "run far away"), 1),
    Example("c", "2", "who is there", ("a man", "a cat", "nobody", "two dogs"), 2),
]
KINDS = {"choice": EXAMPLES, "open": [replace(e, options=(), answer=e.key) for e in EXAMPLES]}


class Random:
    """Three videos. Some objects are missing, and one video has none at all."""

    def __init__(self, objects):
        rng = np.random.default_rng(0)
        self.info = FeatureInfo(6, 16, objects, 10 if objects else 0)
        arrays = [rng.normal(size=(3, 6, 16))]
        if objects:
            mask = (rng.random((3, 6, objects)) < 0.7) & (np.arange(3) < 2)[:, None, None]
            arrays += [rng.normal(size=(*mask.shape, 10)), rng.random((*mask.shape, 4)), mask]
        self.all = from_arrays(*arrays)

    def read(self, videos):
        return VideoFeatures(*(array[list(map(int, videos))] for array in self.all[:6]))


class Setup:
    def __init__(self, changes, kind="choice", objects=4):
        model = TranSTRConfig(16, 2, 24, dropout=0, k_frames=4, k_objects=3)
        config = VideoQAConfig(model, TextConfig("words"), training=Training(precision="fp32"))
        self.task, self.examples = override(config, changes).task(), KINDS[kind]
        self.features = Random(objects)
        self.task.splits["train"] = self.examples, self.features
        torch.manual_seed(0)
        self.model = self.task.build_model().double().eval()

    def batch(self, examples, coarse=1):
        batcher = self.task.batcher(examples, self.features, "test")
        batcher.multiple = coarse
        batch = batcher(range(len(examples)))
        return {k: x.double() if x.is_floating_point() else x for k, x in batch.items()}

    def __call__(self, examples, coarse=1):
        return self.model(**self.batch(examples, coarse))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", DETERMINISTIC)
def test_padding_and_batch_mates_change_no_answer(variant, kind):
    setup = Setup(VARIANTS[variant], kind)
    together = setup(setup.examples, coarse=8)
    for row, example in enumerate(setup.examples):
        alone = setup([example])
        torch.testing.assert_close(together.logits[row, : alone.logits.shape[1]], alone.logits[0])
        assert together.logits[row, alone.logits.shape[1] :].isneginf().all()
        for ours, theirs in zip(together.rationale, alone.rationale, strict=True):
            torch.testing.assert_close(
                ours[row][..., : theirs.shape[-1]], theirs[0]
            )  # less padding


@pytest.mark.parametrize("variant", DETERMINISTIC)
def test_permuting_options_permutes_logits(variant):
    setup, example, order = Setup(VARIANTS[variant]), EXAMPLES[2], [2, 0, 3, 1]
    shuffled = replace(example, options=tuple(example.options[n] for n in order))
    torch.testing.assert_close(setup([shuffled]).logits, setup([example]).logits[:, order])


@pytest.mark.parametrize("variant", [name for name in DETERMINISTIC if "decoder" not in name])
def test_options_cannot_influence_selection(variant):
    setup = Setup(VARIANTS[variant])
    first, second = (
        setup(EXAMPLES),
        setup([replace(e, options=("no", "dog"), answer=0) for e in EXAMPLES]),
    )
    torch.testing.assert_close(first.rationale, second.rationale)


def test_without_the_decoder_options_do_influence_selection():
    setup = Setup(ABLATIONS["w/o decoder"])
    first, second = (
        setup(EXAMPLES),
        setup([replace(e, options=("no", "dog"), answer=0) for e in EXAMPLES]),
    )
    assert not torch.allclose(first.rationale.frame_scores, second.rationale.frame_scores)


@pytest.mark.parametrize("variant", DETERMINISTIC)
def test_soft_selection_tends_to_hard(variant):
    setup = Setup(VARIANTS[variant] | {"sigma": 1e-12, "epsilon": 1e-9, "iterations": 2})
    hard = setup(EXAMPLES)
    setup.model.train()
    torch.testing.assert_close(setup(EXAMPLES)[:2], hard[:2])


@pytest.mark.parametrize("objects", [4, 0])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_finite_gradient(variant, kind, objects):
    setup = Setup(VARIANTS[variant], kind, objects)
    setup.task.loss(setup.model.train(), setup.batch(setup.examples))[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in setup.model.parameters())


@pytest.mark.parametrize("method", ["perturbed", "sinkhorn"])
@pytest.mark.parametrize("grain", ["temporal", "spatial"])
def test_gradients_reach_the_selectors_through_the_choice_itself(method, grain):
    gradients = []
    for each in (method, "hard"):
        setup = Setup({"method": each})
        attention = getattr(setup.model.backbone, grain).block.cross_attn
        attention.out.weight.data.zero_()  # Z can now matter only by what it selects
        setup.task.loss(setup.model.train(), setup.batch(EXAMPLES))[0].backward()
        gradients.append(attention.query.weight.grad.abs().sum())
    assert gradients[0] > 0 and gradients[1] == 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_rationale_keeps_to_its_budget_and_to_real_objects(variant):
    setup = Setup(VARIANTS[variant])
    config, (frames, _, objects, *_) = setup.task.config.model, setup(EXAMPLES).rationale
    assert frames.sum(1).min() >= 1 and frames.sum(1).max() <= (config.k_frames or 6)
    assert objects.sum(2).max() <= (config.k_objects or 4)
    allowed = torch.from_numpy(setup.features.all.object_mask) & frames.bool()[..., None]
    assert objects.any() and not (objects.bool() & ~allowed).any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_reads_nothing_back_from_the_device(variant):
    setup = Setup(VARIANTS[variant])  # meta tensors hold no values, so any read fails
    batch = {name: x.to("meta") for name, x in setup.batch(EXAMPLES).items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stvqa.videoqa.decoder.torch.autocast", lambda *a, **k: torch.enable_grad())
        total, _ = setup.task.loss(setup.model.to("meta").train(), batch)
    total.backward()
    assert total.is_meta


def test_a_video_with_several_questions_is_copied_for_them_on_the_device():
    videos = ["1", "0", "1"]
    here, there = (VideoFeed(Random(2), device=device)(videos) for device in ("cpu", "meta"))
    assert torch.equal(here["frames"], torch.from_numpy(Random(2).read(videos).frames))
    assert all(there[name].is_meta and there[name].shape == x.shape for name, x in here.items())
