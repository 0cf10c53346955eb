"""task=distill from end to end: layouts, resume, artifacts and the commands."""

import json
import shutil
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.tasks.distill.drawing import GAP, HEADER, TILE, colours
from dragon_exp.tasks.distill.teacher import Teacher
from tests.support import FREEZING, Run, assert_identical, assert_same_result
from tests.tasks.distill.support import write_images, write_teacher

EXPERIMENT = ("optimizer=muon", "callbacks=artifacts", "callbacks.artifacts.images=2", *FREEZING)
OWN = ("model=custom", "model._target_=tests.tasks.distill.support.Flat")


@pytest.fixture
def reference(shared_studio):
    return shared_studio.reference(*EXPERIMENT, "task.features=live")


def picture(run):
    return np.asarray(Image.open(run.path / "artifacts" / "artifacts-00000012.png")).astype(int)


def frames(path):
    with av.open(path) as video:
        return [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]


def validation(row):
    return {key: value for key, value in row.items() if key.startswith("val/")}


@pytest.mark.parametrize(
    "execution",
    [
        ["data.micro_batch_size=4", "memory.recompute_every=2", "trainer.capture=true"],
        ["parallel=ddp", "data.cache_dir={}/cold"],  # both ranks fill it
        ["parallel=fsdp", "data.micro_batch_size=2"],
        ["parallel=gpipe"],
    ],
    ids=["cached", "ddp", "fsdp", "gpipe"],
)
def test_each_way_to_run_gives_the_live_one_process_result(studio, reference, execution):
    run = studio.train(*EXPERIMENT, *(each.format(studio.folder) for each in execution))
    assert_same_result(run, reference, muon=True)
    assert validation(run.rows[-1]) == pytest.approx(validation(reference.rows[-1]), rel=1e-4)
    assert np.abs(picture(run) - picture(reference)).mean() < 0.5
    assert min(run.series("train/grad_norm").values()) > 0.1  # the clip binds


def test_a_resume_is_exact_and_refuses_another_teacher(studio, reference):
    live = [*EXPERIMENT, "task.features=live"]
    studio.train(*live, "trainer.stop_at=5")
    other = write_teacher(studio.folder / "other", seed=1)
    with pytest.raises(UsageError, match="the teacher differ"):
        studio.train(*live, f"task.teacher={other}")
    moved = shutil.copytree(studio.corpora / "teacher", studio.folder / "moved")
    run = studio.train(*live, f"task.teacher={moved}")
    assert_identical(run, reference)
    assert (picture(run) == picture(reference)).all()


def test_an_export_holds_the_student_alone_and_starts_a_run(studio, reference, command):
    file, teacher = studio.folder / "student.safetensors", studio.corpora / "teacher"
    command("export", reference.path, "--out", file)
    assert validation(command("eval", file)) == pytest.approx(validation(reference.rows[-1]))
    others = write_images(studio.folder / "others", range(12, 15))
    assert command("eval", file, "--data", others, "--max-tokens", 45)["targets"] == 5

    teacher.rename(hidden := studio.folder / "hidden")
    try:
        model = dragon_exp.load(file).model
    finally:
        hidden.rename(teacher)
    assert model(torch.rand(2, 3, 12, 12)).shape == (2, 10, 24)
    assert reference.tensors().keys() == dict(model.named_parameters()).keys()
    weights = 4 * sum(p.numel() for p in model.parameters())
    stored = (reference.path / "checkpoints" / "last").iterdir()
    spare = (teacher / "model.safetensors").stat().st_size / 2
    assert file.stat().st_size < weights + spare
    assert sum(each.stat().st_size for each in stored) < 3 * weights + spare

    start = [f"run.init_from={file}", "freeze=all_but_head", "trainer.max_steps=2"]
    inheriting = [each for each in studio.overrides(*start) if not each.startswith("model.")]
    run = Run(dragon_exp.train(dragon_exp.compose(inheriting)).dir)
    assert validation(run.rows[0]) == pytest.approx(validation(reference.rows[-1]))
    moved = [name for name, x in run.tensors().items() if not x.equal(reference.tensors()[name])]
    assert sorted(moved) == ["lm_head.bias", "lm_head.weight"]


def test_a_sweep_sizes_each_student_for_its_teacher(studio, command):
    wide = write_teacher(studio.folder / "wide", width=32)
    cache = f"data.cache_dir={studio.folder / 'cache'}"
    assert [command("prepare", *studio.overrides(cache))["cached"] for _ in "12"] == [False, True]
    teachers = f"task.teacher={studio.corpora / 'teacher'},{wide}"
    assert main(["-m", *studio.overrides(teachers, "trainer.max_steps=1")]) == 0
    specs = [json.loads(file.read_text()) for file in studio.folder.glob("run/*/spec.json")]
    assert sorted(spec["model"]["n_features"] for spec in specs) == [24, 32]


def test_videos_have_a_frame_for_each_layer_and_reach_wandb(studio, reference):
    avi = ["callbacks.film.name=artifacts", "callbacks.film.format=avi", "callbacks.film.images=2"]
    run = studio.train(*EXPERIMENT, *avi, "callbacks.artifacts.every=5", "logger=wandb")
    assert sorted(file.name for file in (run.path / "artifacts").iterdir()) == [
        *(f"artifacts-{step:08}.png" for step in (5, 10, 12)),
        *(f"film-00000012.{kind}" for kind in ("avi", "mp4")),
    ]
    [media] = run.path.glob("wandb/offline-run-*/files/media")
    assert [len([*media.glob(f"*/*.{kind}")]) for kind in ("png", "mp4")] == [3, 1]

    # A student with fewer layers and the same weights gives an earlier frame.
    shallow = ["model.n_layer=1", "callbacks.artifacts.format=mp4", "optimizer.lr=1e-12"]
    first = studio.train(*EXPERIMENT, *shallow, f"run.init_from={run.path}", name="shallow")
    [expected] = frames(first.path / "artifacts" / "artifacts-00000012.mp4")
    for kind in ("avi", "mp4"):
        film = np.stack(frames(run.path / "artifacts" / f"film-00000012.{kind}"))
        assert film.shape == (3, HEADER + 2 * TILE + GAP, 4 * TILE + 3 * GAP, 3)
        for place, sheet in ((0, expected), (2, picture(reference))):
            distances = np.abs(film - sheet)[:, HEADER:].mean((1, 2, 3))
            assert distances.argmin() == place and distances.min() < 5


def test_colours_follow_the_teachers_principal_axes():
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    teacher = signs @ torch.tensor([[6.0, -3, -3, 0, 0, 0], [0, 0, 0, 2, -1, -1]])
    spread = ((54 + 6) / 3) ** 0.5
    lengths = torch.tensor([54**0.5, 6**0.5]) / (4 * spread)
    expected = torch.cat([0.5 + signs * lengths, torch.full((4, 1), 0.5)], dim=1).clamp(0, 1)
    torch.testing.assert_close(colours(teacher, teacher), expected)
    torch.testing.assert_close(colours(-3 * teacher + 1, teacher), 1 - expected)
    assert (colours(torch.ones(1, 6), teacher[:1]) == 0.5).all()


def test_a_users_own_student_learns_and_is_drawn(studio):
    run = studio.train(*OWN, "callbacks=artifacts", "optimizer.lr=1e-3")
    assert run.rows[-1]["val/loss"] < run.rows[0]["val/loss"]
    assert picture(run).shape[0] == HEADER + 4 * TILE + 3 * GAP


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["parallel=tensor"], "does not split the vision student"),
        (["parallel=hybrid"], "does not split the vision student"),
        (["memory.lean=true"], "memory.lean is for"),
        (["model=gpt_tiny"], "needs a model that reads images"),
        (["model.n_head=3"], "multiple of model.n_head"),
        (["model.n_features=32"], "the width of task.teacher.* is 24"),
        (["data.image_size=13"], r"patch size \(4\), such as 16"),
        (["data.val_path=a", "data.val_fraction=0.5"], "no effect"),
        (["data.crops=1e8"], "would take 96 GB"),
        (["task.features=live", "task.cache_max_gb=1"], "no effect"),
        (["task.teacher=vit_s"], "does not exist. Did you mean vits"),
        ([*OWN, "callbacks.artifacts.format=mp4"], "needs a model whose stages"),
    ],
)
def test_what_cannot_work_is_refused_before_the_launch(studio, overrides, reason):
    with pytest.raises(UsageError, match=reason):
        studio.train(*overrides)
    assert not (studio.folder / "run").exists()


def test_a_teacher_that_lacks_a_tensor_is_refused_before_the_launch(studio):
    file = write_teacher(studio.folder / "teacher") / "model.safetensors"
    save_file({k: x.clone() for k, x in load_file(file).items() if k != "layernorm.bias"}, file)
    with pytest.raises(UsageError, match="lack layernorm"):
        studio.train(f"task.teacher={file.parent}")
    assert not (studio.folder / "run").exists()


@pytest.mark.parametrize("choice", ["model=dragon_vision", "data=images", "callbacks=artifacts"])
def test_the_parts_need_the_task(choice):
    with pytest.raises(UsageError, match="needs task=distill"):
        dragon_exp.compose([choice])


@pytest.mark.parametrize("module", ["transformers", "skimage", "av"])
def test_a_missing_package_names_the_extra(studio, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"pip install .*\[vision\]"):
        studio.train("data.path=null", "callbacks.artifacts.format=avi")


def test_a_miniature_of_the_experiment_beats_the_mean_of_the_real_teacher(tmp_path):
    from transformers import AutoModel

    small = ["data.image_size=28", "data.crops=240", "data.val_max_tokens=240", "logger=none"]
    short = ["trainer.max_steps=80", "trainer.accelerator=cpu", f"run.dir={tmp_path / 'run'}"]
    last = dragon_exp.train(dragon_exp.compose(["experiment=distill_dino", *small, *short])).last
    assert last["val/patch_mse"] < 0.97 * last["val/mean/patch_mse"]

    pixels = torch.rand(1, 3, 28, 28)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = AutoModel.from_pretrained("facebook/dinov2-small")((pixels - mean) / std)
    torch.testing.assert_close(Teacher("vits")(pixels), expected.last_hidden_state)
