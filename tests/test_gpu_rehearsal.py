"""The paths that only a GPU takes, under the stand-ins of `rehearsal`. Nothing here shows speed."""

from dataclasses import replace

import pytest
import torch
import transformers
from rehearsal import NoTransfers, graphs_on_the_cpu, like_on_cuda, move_to_cuda
from spelling import write_encoder
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from stvqa.layers.picks import plain_picks
from stvqa.speed.cuda_graphs import CUDAGraphed
from stvqa.training.presets import preset
from stvqa.training.progress import Recorder
from stvqa.training.runs import load_weights
from stvqa.training.task import Shard
from stvqa.training.trainer import Trainer, make_optimisers
from stvqa.training.variants import ABLATIONS, ALL_RELEASED
from stvqa.transtr import topk

LONG = {"data.train": 12, "data.val": 2, "batch": 2, "videos.frames": 16, "model.dropout": 0.1}
MODELS = {
    "transtr": ("coglong", LONG),
    "open-ended": ("coglong-open", LONG),
    "released": ("coglong", LONG | ALL_RELEASED),
    **{name: ("coglong", LONG | {"model.name": name}) for name in ("mspan", "eigv", "vgt")},
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
ENCODERS = {"bert": {}, "roberta": {}, "deberta": RELATIVE, "deberta-v2": RELATIVE}


def prepared(name, changes):
    task = preset(name, changes | {"device": "cpu"}).task()
    task.prepare(torch.device("cpu"))
    return task


def built(task):
    torch.manual_seed(0)
    return task.build_model().train()


def with_encoder(family, folder):
    write_encoder(folder)  # for its tokenizer
    sizes = {"vocab_size": 150, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    options = sizes | {"num_attention_heads": 2} | ENCODERS.get(family, {})
    transformers.AutoConfig.for_model(family, **options).save_pretrained(folder)
    return "coglong", LONG | {"text.encoder": folder, "pretrained": False, "aligned": False}


@pytest.fixture
def cuda(monkeypatch):
    """Checks a task's loss under CUDA's autocast, whose rules are not the CPU's."""
    if not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch was built without CUDA")
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda: True)

    def check(task):
        model, batch = built(task), task.batch(0, Shard())
        with FakeTensorMode(allow_non_fake_inputs=True), torch.backends.cudnn.flags(enabled=False):
            move_to_cuda(model)
            batch = {name: like_on_cuda(x) for name, x in batch.items()}
            with torch.autocast("cuda", torch.bfloat16), NoTransfers():
                total, count = task.loss(model, batch)
        assert total.is_cuda and count.is_cuda and total.requires_grad
        assert total.dtype == torch.float32

    return check


@pytest.mark.parametrize("model", MODELS)
def test_a_loss_stays_on_the_gpu(cuda, model):
    cuda(prepared(*MODELS[model]))


@pytest.mark.parametrize("ablation", ["w/o STR & decoder", "w/o MGR", "Random K", "SinkHorn Top-K"])
def test_an_ablation_stays_on_the_gpu(cuda, ablation):
    cuda(prepared("coglong", LONG | ABLATIONS[ablation] | {"iterations": 2}))


@pytest.mark.parametrize("family", ENCODERS)
def test_a_text_encoder_stays_on_the_gpu(cuda, family, tmp_path, monkeypatch):
    monkeypatch.setattr(  # a length on the host, whose value TorchScript hides from fake tensors
        "transformers.models.deberta.modeling_deberta.compute_attention_span",
        lambda query, key, most: min(query.shape[-2], most),
    )
    cuda(prepared(*with_encoder(family, tmp_path)))


@pytest.fixture
def replaying(monkeypatch):
    """Makes a `Trainer` as it is on a GPU, without the shortcuts that only a CPU takes."""
    graphs_on_the_cpu(monkeypatch)
    monkeypatch.setattr(topk, "shifted_picks", plain_picks)

    def make(task, recorded):
        step = Trainer(built(task), task, task.config.training)
        task.quick_dropout = False
        step.replay, step.optimisers = (
            True,
            make_optimisers(step.model, task, step.training, replay=True),
        )
        step.replayed = CUDAGraphed(step._update) if recorded else None
        return step

    return make


def train(step, task, numbers):
    """The losses of some steps, each with its own noise and learning rate."""
    losses = []
    for number in numbers:
        batch = task.batch(number % 3, Shard())
        torch.manual_seed(number)
        losses.append(step(batch, 1 / (1 + number)))
    return torch.stack(losses)


@pytest.mark.parametrize("model", MODELS)
def test_replayed_steps_equal_plain_ones(replaying, model):
    name, changes = MODELS[model]
    task = prepared(name, changes | {"precision": "fp32"})
    plain, replayed = replaying(task, False), replaying(task, True)
    torch.testing.assert_close(train(replayed, task, range(7)), train(plain, task, range(7)))
    torch.testing.assert_close(replayed.model.state_dict(), plain.model.state_dict())
    assert all(replayed.replayed.graphs.values())


@pytest.mark.parametrize("model", ["transtr", "vgt"])
def test_a_replayed_run_resumes_exactly(replaying, model, tmp_path):
    task = prepared(*MODELS[model])
    whole, resumed = replaying(task, True), replaying(task, True)
    train(whole, task, range(4))
    Recorder(tmp_path, whole).save_state()
    Recorder(tmp_path, resumed)
    assert torch.equal(train(resumed, task, range(4, 9)), train(whole, task, range(4, 9)))


def test_tied_weights_are_saved_once_and_come_back(tmp_path):
    task = prepared(*with_encoder("t5", tmp_path / "text"))
    network, again = built(task), task.build_model()
    assert len(list(network.parameters())) < len(network.state_dict())
    Recorder(tmp_path, Trainer(network, task, task.config.training)).save_best()
    load_weights(again, tmp_path, task)
    torch.testing.assert_close(again.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("model", ENCODERS)
def test_a_tuned_model_compiles_one_graph_and_keeps_its_losses(model, monkeypatch, tmp_path):
    name, changes = with_encoder(model, tmp_path)
    task = prepared(name, changes | {"precision": "fp32"})
    counter, compile = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile(*a, **k, backend=counter))
    torch.compiler.reset()
    recipe = replace(task.config.training, tuned=False)
    plain, tuned = (Trainer(built(task), task, recipe) for _ in range(2))
    task.tune(tuned.model, torch.device("cuda"))
    torch.testing.assert_close(train(tuned, task, [0, 3]), train(plain, task, [0, 3]))
    assert counter.frame_count == 1
