"""Odd values and huge ones are refused at once, in a line that helps."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.config.choices import choice_classes
from dragon_exp.config.compose import group_choices
from dragon_exp.config.fields import keys_of
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.memory import weights_advice, weights_mb
from dragon_exp.config.parse import hints, known_keys, parse, to_dict
from dragon_exp.config.schema import Config
from dragon_exp.errors import suggest
from dragon_exp.launch.check_config import check_config
from tests.support import ROOT

ODD = [
    *("", " ", "null", "???", "true", "no", "auto", "none", "nan", "inf", "-inf", "1:30", "010"),
    *("0", "1", "2", "-1", "0.5", "1e-300", "1e9", "1e300", "9" * 400, "9" * 5000),
    *("[]", "[1,2]", "[[1]]", "[null]", "[", "{}", "{a:1}", "{name:1}", "{_target_:1}", "a,b"),
    *(
        "'",
        "\\",
        "é",
        "\udcff",
        "\0",
        "\n",
        "a" * 300,
        "~nouser/x",
        "..",
        "re:(",
        "re:a{9999999999}",
    ),
    *("${", "${seed}", "${model}", "${nowhere}", "${oc.env:NOT_SET}", "http://[", "range(1,3)"),
]
KEYS = sorted(
    {*hints(Config), *group_choices(), *(k.replace("*", "samples") for k in known_keys())}
)
# A key comes with a choice that has it, or most would be refused before their value is read.
OWNERS = {
    f"{group}.{key}": f"{group}={name}"
    for group, choices in choice_classes().items()
    for name, cls in reversed(choices.items())
    for key in keys_of(cls)
    if name in group_choices()[group]
}


def composes_or_is_refused(overrides):
    with suppress(UsageError):
        typed = check_config(dragon_exp.compose(overrides))
        assert parse(to_dict(typed)) == typed
        resolve_layout(typed, Machine())


@settings(max_examples=100)
@given(
    st.sampled_from(["", "", "", "+", "++", "~"]),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ODD), min_size=1, max_size=2),
)
def test_any_override_composes_or_is_a_usage_error(sign, values):
    choices = {OWNERS[key] for key in values if key in OWNERS}
    composes_or_is_refused([*sorted(choices), *(f"{sign}{k}={v}" for k, v in values.items())])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("logger=null", "There is no logger=null. The choices: custom, none,"),
        ("model=null", "There is no model=null. The choices:"),
        ("experiment=null", "There is no experiment=null. The choices:"),
        ("callbacks=[1,2]", "Could not load 'callbacks/"),
        (f"model={'a' * 300}", "There is no model=aaa"),
        ("data.encoding=\0", "not a text encoding"),
        ("groups.a.match=re:a{99999999999}", "not a regular expression"),
        ("debug=true", "There is no debug=true. The choices:"),
        ("-m hydra/launcher=null", "must be a string"),
        (f"run.name={'a' * 300}", "run.name"),
        (f"run.name={'é' * 128}", "run.name"),
        (f"-m seed=0,1 run.name={'a' * 300}", "too long"),
        ("run.name=a\udcff", "run.name is not UTF-8"),
        ("run.dir=a\udcff", "run.dir is not UTF-8"),
        ("run.tags=[\udcff]", "run.tags is not UTF-8"),
        ("callbacks.samples.prompt=\udcff", "callbacks.samples.prompt is not UTF-8"),
        ("optimizer.clip_value=1e300", "optimizer.clip_value must be at most 1e+38"),
        (f"optimizer.lr={'9' * 400}", "must be a finite number"),
        ("trainer.max_steps=1e30", "trainer.max_steps must be below"),
        ("model.n_layer=1000000", "model.n_layer must be at most 4096"),
        ("model.n_embd=1e9", "model.n_embd must be at most"),
        ("model=gpt_tiny model.n_neurons=1e30", "model.n_neurons must be below"),
        ("data.batch_size=1000000000", "data.batch_size must be at most"),
        ("data.seq_len=1e9", "data.seq_len must be at most"),
        ("data.batch_size=1e6 data.seq_len=1e6", "1,000,000,000,000 tokens, and the limit"),
        ("callbacks.samples.tokens=1e9", "tokens must be at most"),
        ("parallel.timeout_minutes=5", "no effect on one process"),
        ("compare ~nouser/x", "unknown user"),
        (f"compare {'a' * 300}", "too long"),
        ("compare . --csv ~nouser/x", "unknown user"),
        ("bundle ~nouser/x", "unknown user"),
        ("-cd ~nouser/x", "unknown user"),
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_one_line_and_no_folder(tmp_path, monkeypatch, capsys, overrides, message):
    monkeypatch.chdir(tmp_path)
    assert main(overrides.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("model.foo", None),
        ("optimizer.banana", None),
        ("trainer.gradient_clip_val", None),
        ("checkpoint.dirpath", None),
        ("model.layers", "model.n_layer"),
        ("trainer.det", "trainer.deterministic"),
        ("optimiser.lr", "optimizer.lr"),
        ("optimizer.LR", "optimizer.lr"),
        ("optimizer_lr", "optimizer.lr"),
        ("trainer.batch_size", "data.batch_size"),
        ("lr", "optimizer.lr"),
    ],
)
def test_only_a_near_key_is_suggested(key, meant):
    with pytest.raises(UsageError) as caught:
        dragon_exp.compose([f"{key}=1"])
    advice = f" Did you mean {meant}?" if meant else ""
    assert str(caught.value) == f"There is no key {key}.{advice} See --help."


def test_a_shared_prefix_makes_no_metric_near():
    logged = ["val/loss", "val/bits_per_byte"]
    assert (suggest("val/acc", logged), suggest("val/acc", [])) == ("", "")
    assert suggest("val_loss", logged) == suggest("val/los", logged) == " Did you mean val/loss?"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "dragon_exp", "--version"]
        done = subprocess.run(command, cwd=ROOT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr


@pytest.mark.parametrize(
    ("override", "limit"),
    [("memory.budget_mb=0.1", "memory.budget_mb=0.1"), ("model.n_neurons=2e9", "a rank can have")],
)
def test_weights_that_do_not_fit_get_no_advice_about_rows(lab, override, limit):
    if sys.platform != "linux" and "neurons" in override:
        pytest.skip("elsewhere, swap grows")
    with pytest.raises(RunError, match=f"model does not fit in .*{limit}.*smaller model") as caught:
        lab.train(override)
    assert "micro" not in str(caught.value) and "seq_len" not in str(caught.value)


class Huge(torch.nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, 2**42)

    def initial_value(self, name, generator):
        return torch.empty(self.weight.shape)


def test_nor_does_a_users_model_that_cannot_be_allocated(lab):
    with pytest.raises(RunError, match=r"even without a batch\. Try a smaller model\."):
        lab.train("model=custom", f"model._target_={__name__}.Huge")


def test_nor_do_weights_that_only_a_busy_device_has_no_room_for(lab):
    from dragon_exp.hardware.memory import memory_usage
    from dragon_exp.parallel.ranks import Ranks
    from dragon_exp.training.autotune import within_memory

    config = check_config(dragon_exp.compose(lab.overrides()))
    layout, usage = resolve_layout(config, Machine()), memory_usage("cpu")
    between = int((usage.free_mb + usage.total_mb) / 2 * 2**20 / 16)
    folder = SimpleNamespace(spec=lambda: {"model": {"parameters": between}})
    job = SimpleNamespace(config=config, layout=layout, folder=folder)
    with (
        pytest.raises(RunError, match=r"MiB that were free: .* Try a smaller model\."),
        within_memory(job, Ranks.alone(layout), None, False),
    ):
        raise MemoryError


@pytest.mark.parametrize("more", ["optimizer=adamw", "optimizer=muon", "optimizer=sgd"])
def test_the_bound_on_memory_is_never_above_what_a_run_holds(lab, more):
    run = lab.train(more, "trainer.max_steps=1")
    config = check_config(dragon_exp.compose(lab.overrides(more)))
    parameters = run.read("spec.json")["model"]["parameters"]
    bound = weights_mb(config, resolve_layout(config, Machine()), parameters) * 2**20
    held = run.summary["rank_bytes"][0] + 4 * parameters  # and the gradients
    assert 0.75 * held <= bound <= held


def test_advice_for_weights_on_gpus_is_to_share_or_offload_them():
    for layout, tip in (("ddp", "parallel=fsdp"), ("fsdp", "more GPUs or memory.offload=param")):
        config = check_config(dragon_exp.compose([f"parallel={layout}"]))
        assert tip in weights_advice(config, resolve_layout(config, Machine(gpus=2)))
