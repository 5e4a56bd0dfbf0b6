"""The paths that only a GPU takes, under the stand-ins of `rehearsal`. Nothing here shows speed."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from rehearsal import NoTransfers, graphs_on_the_cpu, like_on_cuda, move_to_cuda
from spelling import write_encoder
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from stvqa.cog import render
from stvqa.samnet.encoders import PooledEncoder, StridedEncoder
from stvqa.speed.cuda_graphs import CUDAGraphed
from stvqa.training.presets import preset
from stvqa.training.progress import Recorder
from stvqa.training.runs import load_weights
from stvqa.training.task import Shard
from stvqa.training.trainer import Trainer, make_optimisers
from stvqa.training.variants import ABLATIONS, ALL_RELEASED
from stvqa.transtr import topk

LONG = {"data.train": 12, "data.val": 2, "batch": 2, "videos.frames": 16, "model.dropout": 0.1}
COG = {"per_family": 1, "val_per_family": 1, "batch": 2, "model.width": 16, "model.steps": 2}
MODELS = {
    "transtr": ("coglong", LONG),
    "open-ended": ("coglong-open", LONG),
    "released": ("coglong", LONG | ALL_RELEASED),
    **{name: ("coglong", LONG | {"model.name": name}) for name in ("mspan", "eigv", "vgt")},
    **{name: (name, COG) for name in ("samnet-canonical", "samnet-released")},
    "cog-model": ("cog-model", COG | {"controller": 16}),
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
    monkeypatch.setattr("torch.nn.RNNBase.flatten_parameters", lambda self: None)
    monkeypatch.setattr(  # the fused cell takes only real tensors
        "torch.nn.GRUCell.forward", lambda cell, x, state: x @ cell.weight_ih[: state.shape[1]].T
    )
    monkeypatch.setattr(render, "_tables_on", lambda device: tables)
    tables = []

    def check(task):
        model, batch = built(task), task.batch(0, Shard())
        constants = [torch.from_numpy(table) for table in render._tables()]
        with FakeTensorMode(allow_non_fake_inputs=True), torch.backends.cudnn.flags(enabled=False):
            move_to_cuda(model)
            tables[:] = map(like_on_cuda, constants)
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
    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # its workspaces cannot be copied
    monkeypatch.setattr(
        "stvqa.training.cog.render",
        lambda x: render.stamp_in_parallel(x.flatten(0, 1)).view(*x.shape[:2], 112, 112, 3),
    )
    monkeypatch.setattr(topk, "_picks_on_cpu", topk._picks)
    for encoder in (PooledEncoder, StridedEncoder):
        monkeypatch.setattr(encoder, "sparse", encoder.dense)

    def make(task, recorded):
        step = Trainer(built(task), task, task.config.training)
        step.model.quick_dropout = False
        step.replay, step.optimisers = (
            True,
            make_optimisers(step.model, task, step.recipe, replay=True),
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


@pytest.mark.parametrize("model", ["transtr", "samnet-canonical"])
def test_a_replayed_run_resumes_exactly(replaying, model, tmp_path):
    task = prepared(*MODELS[model])
    whole, resumed = replaying(task, True), replaying(task, True)
    train(whole, task, range(4))
    Recorder(tmp_path, whole).save_state()
    Recorder(tmp_path, resumed)
    assert torch.equal(train(resumed, task, range(4, 9)), train(whole, task, range(4, 9)))


def test_an_earlier_run_is_not_collected_during_a_recording(replaying):
    task, seen = prepared(*MODELS["transtr"]), []
    gc.disable()
    try:
        earlier = weakref.ref(replaying(task, True))  # a step and its graphs form a cycle
        replayed = CUDAGraphed(lambda batch: seen.append(earlier()))
        replayed({})
        seen.clear()
        replayed({})
    finally:
        gc.enable()
    assert seen == [None]


@pytest.mark.parametrize("model", ["samnet-canonical", "cog-model"])
def test_weights_are_saved_as_cudnn_lays_them_out(model, tmp_path):
    task = prepared(*MODELS[model])
    network, again = built(task), task.build_model()
    for lstm in (module for module in network.modules() if isinstance(module, torch.nn.LSTM)):
        one_buffer = torch.nn.utils.parameters_to_vector(lstm.parameters())
        torch.nn.utils.vector_to_parameters(one_buffer, lstm.parameters())
    Recorder(tmp_path, Trainer(network, task, task.config.training)).save_best()
    load_weights(again, tmp_path, task)
    torch.testing.assert_close(again.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_tied_weights_are_saved_once_and_come_back(tmp_path):
    task = prepared(*with_encoder("t5", tmp_path / "text"))
    network, again = built(task), task.build_model()
    assert len(list(network.parameters())) < len(network.state_dict())
    Recorder(tmp_path, Trainer(network, task, task.config.training)).save_best()
    load_weights(again, tmp_path, task)
    torch.testing.assert_close(again.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("model", ["samnet-canonical", "samnet-released", *ENCODERS])
def test_a_tuned_model_compiles_one_graph_and_keeps_its_losses(model, monkeypatch, tmp_path):
    name, changes = MODELS.get(model) or with_encoder(model, tmp_path)
    task = prepared(name, changes | {"precision": "fp32"})
    counter, compile = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile(*a, **k, backend=counter))
    torch.compiler.reset()
    recipe = replace(task.config.training, tuned=False)
    plain, tuned = (Trainer(built(task), task, recipe) for _ in range(2))
    tuned.model.tune(torch.device("cuda"))
    torch.testing.assert_close(train(tuned, task, [0, 3]), train(plain, task, [0, 3]))
    assert counter.frame_count == 1
