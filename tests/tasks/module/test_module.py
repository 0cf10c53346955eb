"""task=module and optimizer=module, against a plain Trainer and across layouts."""

import gc

import lightning
import pytest
import torch
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from torch.optim import lr_scheduler
from torch.testing import assert_close

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.data.datamodule import TRANSFER_HOOKS
from dragon_exp.tasks.module.adopt import REFUSED_HOOKS
from dragon_exp.tasks.module.hooks import CALLED_HOOKS
from tests.own_code import Bigram, fault
from tests.support import Run, assert_identical, assert_same_result
from tests.tasks.module import own_modules
from tests.tasks.module.own_modules import Meddler, Plain
from tests.tasks.module.support import plain_fit

OWN = own_modules.__name__
CURRENT = None  # the class that `current` builds


def current():
    return CURRENT()


def module(target, *more):
    model = ["model=custom", f"model._target_={target}", "task=module"]
    data = ["data=custom", f"data._target_={OWN}.Blobs", "trainer.val_every=3"]
    optimizer = ["optimizer=module", "optimizer.lr=null", "schedule.warmup_steps=0"]
    return [*model, *data, *optimizer, *more]


def variant(*more, **members):
    globals()["CURRENT"] = type("Own", (Plain,), members)
    return module(f"{__name__}.current", "trainer.max_steps=3", *more)


BUSY = module(f"{OWN}.Busy", f"callbacks.meddler._target_={OWN}.Meddler")
LOGGED = [
    *("acc_step", "acc_epoch", "positives", "index", "at", "rate", "momentum", "epoch_number"),
    *("val/loss", "val_auc", "margin", "top", "worst", "sample"),
]


def test_it_trains_and_logs_as_under_a_plain_trainer(shared_lab):
    run = shared_lab.reference(*BUSY)
    model, logged = plain_fit(run, Meddler())
    assert_close(run.tensors(), dict(model.state_dict()))
    for name in LOGGED:
        values = [value for step, value in run.series(name).items() if step]
        assert values == pytest.approx(logged[name], rel=1e-5), name
    assert list(run.series("train/loss_epoch").values()) == pytest.approx(logged["train/loss"])
    assert list(run.series("train/lr").values()) == pytest.approx([x / 3 for x in logged["rate"]])
    assert logged["rate"][-1] < 0.3 * 0.9**4 * 0.7 * 0.51  # each scheduler has acted
    assert not run.series("hidden")


def test_it_resumes_exactly_from_any_point(lab, shared_lab):
    for step in (3, 7):
        lab.train(*BUSY, f"trainer.stop_at={step}")
    cut = lab.train(*BUSY, *fault("SIGTERM", 9, validating=True))
    assert cut.summary["step"] == 9 and 9 not in cut.series("val/loss")
    assert_identical(lab.train(*BUSY), shared_lab.reference(*BUSY))


def test_layouts_and_micro_batches_change_no_metric(lab, shared_lab):
    lab.train(*BUSY, "parallel=fsdp", "data.micro_batch_size=2", "trainer.stop_at=4")
    lab.train(*BUSY, "parallel=ddp", "data.micro_batch_size=1", "trainer.stop_at=8")
    run, whole = lab.train(*BUSY, "data.micro_batch_size=auto"), shared_lab.reference(*BUSY)
    assert_same_result(run, whole)
    for name in (*LOGGED, "train/loss_epoch"):
        assert run.series(name) == pytest.approx(whole.series(name), rel=1e-4), name


def test_a_plateau_gets_its_validation_whatever_val_every_is(lab, shared_lab):
    run = lab.train(*BUSY, "trainer.val_every=0", "trainer.log_every=5")
    assert_close(run.tensors(), shared_lab.reference(*BUSY).tensors(), rtol=0, atol=0)


def test_eval_plan_and_load(shared_lab, command):
    run = shared_lab.reference(*BUSY)
    report = command("eval", run.path, "--trust-code")
    for name in ("val/loss", "val_auc", "margin", "top", "sample"):
        assert report[name] == pytest.approx(run.rows[-1][name], rel=1e-5), name
    assert isinstance(dragon_exp.load(run.path, trust_code=True).model, own_modules.Busy)
    for _ in range(3):  # a Metric's copies of fake tensors must not corrupt the process's memory
        assert not command("plan", *shared_lab.overrides(*BUSY))["traced"]
        gc.collect(1)
    plan = command("plan", *shared_lab.overrides(*variant(configure_optimizers=halving)))
    assert plan["traced"] and [row["lr"] for row in plan["schedule"]] == [1, 0.5, 0.25]


ASSEMBLED = f"""
_target_: {OWN}.Assembled
net: {{_target_: torch.nn.Linear, in_features: 4, out_features: 2}}
optimizer: {{_target_: torch.optim.Adam, _partial_: true, lr: 0.001}}
scheduler: {{_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 0}}
"""


def test_a_model_file_of_lightning_hydra_template(lab):
    (lab.folder / "model").mkdir()
    (lab.folder / "model" / "assembled.yaml").write_text(ASSEMBLED)
    own = [each for each in lab.overrides(*module("")) if not each.startswith("model")]
    own += ["model=assembled", "model.optimizer.lr=3"]
    run = Run(dragon_exp.train(dragon_exp.compose(own, config_dir=lab.folder)).dir)
    assert_close(run.tensors(), dict(plain_fit(run)[0].state_dict()))
    assert run.series("train/lr")[1] == 3 > run.series("train/lr")[12]


def halving(self):
    optimizer = torch.optim.SGD(self.parameters(), 1.0)
    scheduler = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def test_groups_and_schedules_act_on_the_modules_own_rates(lab):
    def by_hand(self):
        head = {"params": self.head.parameters(), "lr": 0.1, "weight_decay": 0.3}
        optimizer = torch.optim.SGD([{"params": self.body.parameters()}, head], 1.0)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda k: 0.5**k * min(1, (k + 1) / 2))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    keys = ["groups.head.lr_scale=0.1", "groups.head.weight_decay=0.3", "schedule.warmup_steps=2"]
    keys += ["callbacks.rates._target_=lightning.pytorch.callbacks.LearningRateMonitor"]
    run = lab.train(*variant(*keys, "logger=tensorboard", configure_optimizers=halving))
    assert run.series("train/lr/head") == pytest.approx({1: 0.05, 2: 0.05, 3: 0.025})
    variant(configure_optimizers=by_hand)
    assert_close(run.tensors(), dict(plain_fit(run)[0].state_dict()))


def test_the_validation_loss_is_logged_or_returned_or_else_the_training_steps(lab):
    def returning(self, batch, batch_idx, dataloader_idx=0):
        return {"loss": 3 * self.training_step(batch)}

    plain = lab.train(*variant()).series("val/loss")
    for factor, overrides in [
        (1, lambda: variant(validation_step=lambda self, batch: self(batch[0]))),
        (2, lambda: module(f"{OWN}.OldName", "trainer.max_steps=3")),
        (3, lambda: variant(validation_step=returning)),
    ]:
        losses = lab.train(*overrides(), name=f"times-{factor}").series("val/loss")
        assert losses == pytest.approx({step: factor * x for step, x in plain.items()})


def test_a_step_may_skip_its_batch_and_stop_the_run(lab):
    def training_step(self, batch, batch_idx):
        self.trainer.should_stop = self.global_step == 2 and self.training
        return None if self.global_step == 1 else Plain.training_step(self, batch)

    run = lab.train(*variant("trainer.max_steps=6", training_step=training_step))
    assert list(run.series("train/loss")) == [1, 3] and run.summary["stop_reason"] == "callback"
    assert_close(run.tensors(), dict(plain_fit(run)[0].state_dict()))


def test_passes_that_fp16_repeats_are_logged_once(lab):
    class Loud(own_modules.Busy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"] * 1e6

    own = variant("trainer.precision=fp16", "data.micro_batch_size=4")
    globals()["CURRENT"] = Loud
    run = lab.train(*own)
    positives = own_modules.Blobs()
    positives.setup("fit")
    assert sum(run.series("positives").values()) == positives.sets[0][:][1].sum()
    assert run.series("acc_epoch")[3] == pytest.approx(sum(run.series("acc_step").values()) / 3)


def test_each_of_lightnings_hooks_is_called_or_refused():
    classes = (ModelHooks, DataHooks, CheckpointHooks)
    hooks = {name for cls in classes for name, x in vars(cls).items() if callable(x)}
    hooks = {x for x in hooks if not any(word in x for word in ("test", "predict", "_dataloader"))}
    known = {*CALLED_HOOKS, *REFUSED_HOOKS, *TRANSFER_HOOKS, "setup", "prepare_data", "__init__"}
    assert hooks <= known


def test_the_hooks_are_called_as_often_as_by_a_plain_trainer(lab):
    calls, names = [], {*CALLED_HOOKS} - {"on_save_checkpoint"}
    hooks = {name: lambda *_, name=name, **__: calls.append(name) for name in names}
    run = lab.train(*variant("trainer.max_steps=6", validation_step=lambda *_: None, **hooks))
    ours, calls[:] = sorted(calls), []
    plain_fit(run)
    assert ours == sorted(calls) and set(ours) == names - {"on_load_checkpoint"}


def optimizing(make):
    return {"configure_optimizers": lambda self: make(list(self.parameters()))}


def scheduled(make, **keys):
    def configure(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        return [optimizer], [{"scheduler": make(optimizer), **keys}]

    return optimizing(configure)


@pytest.mark.parametrize(
    ("overrides", "members", "message"),
    [
        ([], {"automatic_optimization": property(lambda _: False, lambda *_: 0)}, "manual optim"),
        ([], {"optimizer_step": lambda *_: None}, "has optimizer_step, which a run never calls"),
        ([], {"training_step": lambda self, dataloader_iter: 0}, "takes dataloader_iter"),
        ([], {"setup": lambda self, stage: self.head.reset_parameters()}, "Do that in __init__"),
        ([], {"setup": lambda self, stage: self.trainer.strategy}, "only while a run trains"),
        ([], optimizing(lambda ps: [torch.optim.SGD([p]) for p in ps]), "returns 4 optimizers"),
        ([], optimizing(lambda ps: None), "does not fit Lightning"),
        ([], optimizing(torch.optim.LBFGS), "needs a closure"),
        ([], optimizing(lambda ps: torch.optim.SGD([torch.ones(1)])), "would not hold"),
        ([], optimizing(lambda ps: torch.optim.Optimizer(ps, {})), "sets no learning rate"),
        ([], scheduled(lr_scheduler.ReduceLROnPlateau, monitor="x", interval="step"), "by step"),
        (
            ["trainer.max_steps=9"],
            scheduled(lambda x: lr_scheduler.OneCycleLR(x, 1, 5), interval="step"),
            "OneCycleLR fails at step 6",
        ),
        (["groups.head.weight_decay=1"], optimizing(torch.optim.Rprop), "has no weight_decay"),
        (
            ["data._target_=tests.data.test_own_data.Counting"],
            scheduled(lr_scheduler.ConstantLR),
            "the data has no training_rows",
        ),
        (["optimizer.lr=0.1"], {}, "such as model.lr"),
        (["parallel=gpipe"], {}, "takes it apart"),
        (["trainer.capture=true"], {}, "without its Python code"),
        (["model._target_=torch.nn.PReLU"], {}, "PReLU is none"),
    ],
)
def test_what_a_run_cannot_follow_is_refused(lab, overrides, members, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*variant(*overrides, **members))
    assert not (lab.folder / "run").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {
                "training_step": lambda self, batch: self(batch[0]).sum(
                    None if not self.training else 1
                )
            },
            "must return the loss",
        ),
        ({"validation_step": lambda self, batch: self.log("x", batch[0])}, "takes one number"),
        ({"on_train_batch_start": lambda *_: -1}, "cannot skip"),
        (scheduled(lr_scheduler.ReduceLROnPlateau, monitor="val_loss"), "Did you mean val/loss"),
    ],
)
def test_a_mistake_in_a_step_is_explained(lab, members, message):
    with pytest.raises(RunError, match=message):
        lab.train(*variant(**members))


class Language(Bigram, lightning.LightningModule):
    def training_step(self, batch):
        raise NotImplementedError

    configure_optimizers = halving


def test_under_another_task_it_runs_with_a_warning(lab, capsys):
    own = ["model=custom", f"model._target_={__name__}.Language", "trainer.max_steps=2"]
    lab.train(*own)
    printed = "".join(capsys.readouterr())
    assert "training_step, which task=lm" in printed and "give optimizer=module" in printed
    run = lab.train(*own, *variant()[-4:-1], name="own optimizer")
    assert run.series("train/lr") == {1: 1.0, 2: 0.5}
    assert "give optimizer=module" not in "".join(capsys.readouterr())


def test_a_built_in_model_is_refused():
    with pytest.raises(UsageError, match="task=module needs your LightningModule"):
        dragon_exp.compose(["task=module"])
