from dataclasses import replace

import numpy as np
import pytest
import torch

from stvqa.baselines.cog_model import CogModelConfig, SemanticMemory, pointed
from stvqa.cog.files import write_dataset
from stvqa.cog.generator import VARIANTS, generate
from stvqa.cog.render import render
from stvqa.cog.vocabulary import word_ids
from stvqa.errors import InputError
from stvqa.report.trace import trace_figure, watch
from stvqa.samnet.guidance import Guidance
from stvqa.training.cog import PRESETS, CogTask, score_frames
from stvqa.training.loop import Workers, fit
from stvqa.training.runs import open_run
from stvqa.training.task import Shard
from stvqa.training.trainer import Trainer

CPU = torch.device("cpu")


def tiny(name="samnet-canonical-cpu", model=None, **data):
    config = PRESETS[name]
    sizes = {"width": 16, "steps": 2} | ({"controller": 16} if name == "cog-model" else {})
    counts = {"per_family": 1, "val_per_family": 1, "test_per_family": 1}
    return replace(
        config,
        model=replace(config.model, **sizes | (model or {})),
        data=replace(config.data, **counts | data),
        training=replace(config.training, batch=3, steps=2, start_from=None, device="cpu"),
    )


def scores(run, data):
    return run.task.score(Workers("cpu").predict(run.task, run.model(), str(data), "auto"), data)


def losses(task, steps=3):
    task.prepare(CPU)
    torch.manual_seed(0)
    step = Trainer(task.build_model(), task, replace(task.config.training, lr=3e-4))
    return [step(task.batch(0, Shard())).item() for _ in range(steps)]


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_lowers_its_loss(name):
    first, *_, last = losses(tiny(name).task())
    assert last < first


@pytest.mark.parametrize(
    "change",
    [
        {"memory": False},
        {"slots": 1},
        {"steps": 1},
        {"steps": 6},
        {"writes": "step"},
        {"exclusive_writes": False},
        {"encoder": "pooled"},
        {"coordinates": False},
        {"word_skip": False},
        {"attention": "dot"},
        {"informed_gates": False},
        {"product": False},
    ],
    ids=str,
)
def test_every_ablation_lowers_its_loss(change):
    first, *_, last = losses(tiny(model=change).task())
    assert last < first


def test_batches_cover_each_epoch_once_and_split_into_shards():
    task = tiny(augment=False).task()
    size, _ = task.prepare(CPU)
    seen = torch.cat([task.batch(step, Shard())["family"] for step in range(16)]).tolist()
    assert sorted(seen[:size]) == sorted(seen[size : 2 * size]) == sorted(task.pool["family"])
    task = tiny().task()
    task.prepare(CPU)
    whole, part = task.batch(5, Shard()), task.batch(5, Shard(1, 2))
    assert all(torch.equal(whole[name][1::2], part[name]) for name in whole)


def test_trains_on_files_and_scores_only_their_test_split(tmp_path):
    families = ["GetColor", "Exist", "Go"]
    write_dataset("canonical", 2, 0, tmp_path / "data", families=families)
    summary = fit(tiny(path=str(tmp_path / "data")), tmp_path / "run", progress=False)
    assert set(summary["val"]["by_family"]) == {"GetColor", "Exist"}
    run = open_run(tmp_path / "run")
    assert scores(run, tmp_path / "data") == scores(run, "test")
    assert scores(run, "test")["examples"] == 4
    write_dataset("hard", 1, 0, tmp_path / "data", ["test"], families)
    assert set(scores(run, tmp_path / "data")["by_length"]) == {"4", "8"}
    with pytest.raises(InputError, match="only pointing"):
        scores(run, tmp_path / "data/data_4_3_1/test_4_3_1/cog_Go.json.gz")


def test_test_files_never_stand_in_for_validation_data(tmp_path):
    write_dataset("canonical", 1, 0, tmp_path, ["train", "test"], ["Exist"])
    with pytest.raises(InputError, match="no folder of val"):
        tiny(path=str(tmp_path)).task().prepare(CPU)


def test_a_subclass_supplies_long_videos_with_one_answer():
    class Long(CogTask):
        names = ("look-up",)

        def load(self, data):
            answers = np.full((3, 20), -1)
            answers[:, -1] = 2
            return {
                "objects": np.tile([0, 0, 500, 500], (3, 20, 1, 1)),
                "question": np.array([word_ids("color of latest circle ?")] * 3),
                "answers": answers,
                "family": np.zeros(3, int),
            }

    task = Long(replace(tiny(), guidance=Guidance(cells=1)))
    first, *_, last = losses(task)
    assert last < first
    records = task.predict(task.build_model().eval(), "test", Shard())
    assert [(r["frames"], r["answer"]) for r in records.values()] == [([19], ["red"])] * 3


def test_cog_model_is_scored_on_all_families(tmp_path):
    fit(tiny("cog-model"), tmp_path, progress=False)
    assert len(scores(open_run(tmp_path), "test")["by_family"]) == 44


def test_cog_model_ignores_padding_and_points_row_by_row():
    memory, question = SemanticMemory(CogModelConfig()), torch.tensor([word_ids("point now a")])
    torch.testing.assert_close(memory(question)[0][:, :3], memory(question[:, :3])[0])
    torch.testing.assert_close(pointed(100 * torch.eye(49)[13]), torch.tensor([1, 1 / 6]))


def test_pointing_is_right_within_the_official_distance():
    record = {"family": "Go", "length": 2, "answer": [[0.5, 0.5]] * 2}
    assert (
        score_frames({"0": record | {"prediction": [[0.6, 0.6], [0.61, 0.61]]}})["accuracy"] == 50
    )


def test_guidance_reaches_the_parts_of_the_cog_model_that_it_is_about():
    parts = {
        "words": "semantic.score.weight",
        "cells": "image.blocks.0.convolve.weight",
        "objects": "ponder.gates.weight",
        "values": "ponder.core.weight_hh",
    }
    task = replace(tiny("cog-model", pointing=False), guidance=Guidance(1, 1, 1, 0, 1)).task()
    task.prepare(CPU)
    model, batch = task.build_model(), task.batch(0, Shard())
    _, steps = model.traced(render(batch["objects"]), batch["question"].long())
    found = model.guide.losses(steps, batch)
    assert found.keys() == parts.keys()
    for name, weight in parts.items():
        (slope,) = torch.autograd.grad(found[name], model.get_parameter(weight), retain_graph=True)
        assert slope.any()


def test_impossible_settings_are_refused():
    with pytest.raises(InputError, match="no pointing output"):
        tiny(pointing=True).task()
    with pytest.raises(InputError, match="no gates to guide"):
        replace(tiny("cog-model"), guidance=Guidance(gates=1)).task()
    with pytest.raises(InputError, match="does not cover pointing"):
        replace(tiny("cog-model"), guidance=Guidance(words=1)).task()


@pytest.mark.parametrize(("name", "data"), [("canonical", "test"), ("hard", "hard")])
def test_shipped_checkpoints_answer_fresh_examples(name, data):
    run = open_run(f"samnet-{name}")
    assert run.config == PRESETS[f"samnet-{name}-cpu"]
    config = replace(run.config, data=replace(run.config.data, test_per_family=8, seed=99))
    assert scores(replace(run, task=config.task()), data)["accuracy"] > 95


def test_trace_figure_shows_the_chosen_moment():
    watched = watch(next(generate(VARIANTS["hard"], 1, families=["AndCompareShape"])))
    assert len(watched.predictions) == len(watched.frames) == 8
    figure = trace_figure(watched, frame=5, step=-1)
    assert figure.get_suptitle() == "Frame 5, step 3"
    gates = next(ax for ax in figure.axes if ax.get_title() == "Gates")
    assert [bar.get_width() for bar in gates.patches] == watched.trace.gates[5, 3].tolist()
    with pytest.raises(InputError, match="frame below 8"):
        trace_figure(watched, frame=8)
