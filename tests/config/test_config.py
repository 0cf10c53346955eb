import re
import subprocess
import sys
from itertools import product

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.config.compose import SWEEPS, Sources, escaped, group_choices, unescaped
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.tags import differences, result_keys
from dragon_exp.launch.check_config import check_config
from dragon_exp.launch.compose_config import compose_config
from dragon_exp.models.build import meta_model
from dragon_exp.sweep.bundle_file import read_bundle
from tests.support import ROOT

CHOICES = [f"{g}={c}" for g, choices in group_choices().items() for c in choices if c != "custom"]
# The overrides that some choices cannot be composed without.
NEEDS = {
    choice: overrides
    for file in ROOT.glob("tests/*/*/needs.yaml")
    for choice, overrides in yaml.safe_load(file.read_text()).items()
}


def config(*overrides):
    return check_config(dragon_exp.compose(overrides))


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_and_fits_a_cpu(choice):
    typed = config(*NEEDS.get(choice, []), choice)
    assert parse(to_dict(typed)) == typed
    assert resolve_layout(typed, Machine()).accelerator == "cpu"


@pytest.mark.parametrize("file", sorted(SWEEPS.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_job_of_every_ready_sweep_and_bundle_composes(file):
    raw = yaml.safe_load(file.read_text(encoding="utf-8"))
    if "stages" in raw:
        bundle = read_bundle(file.stem)
        jobs = [[*bundle.overrides, *stage.overrides] for stage in bundle.stages]
    else:
        if "program" in raw:
            axes = {
                k: v.get("values") or [v["min"], v["max"]] for k, v in raw["parameters"].items()
            }
        else:
            params = raw["hydra"]["sweeper"]["params"].items()
            # An interval is tried at its ends.
            axes = {k: re.findall(r"[\w.-]+", v.rpartition("(")[2]) for k, v in params}
        jobs = list(product(*([f"{key}={x}" for x in values] for key, values in axes.items())))
    sources = Sources(config_name=file.stem if "hydra" in raw else "config", multirun=True)
    configs = [repr(check_config(compose_config(job, sources))) for job in jobs]
    assert len(set(configs)) == len(jobs) > 1


def test_the_studys_pairs_match_in_parameters_and_tokens():
    for size, parameters in (("1m", 851_968), ("3m", 3_276_800)):
        dragon, gpt = (config(f"experiment=study_{name}_{size}") for name in ("dragon", "gpt"))
        assert (dragon.data, dragon.trainer) == (gpt.data, gpt.trainer)
        for each in (dragon, gpt):
            assert sum(p.numel() for p in meta_model(each.model, 256).parameters()) == parameters


@pytest.mark.parametrize(
    "text", ["~/a b/é[1].txt", "1.10", "a,b=c", "(x)", "it's", "C:\\a\\", "{a}", "true", "*.txt"]
)
def test_paths_and_names_go_as_typed(text):
    typed = config(f"data.path={text}", f"run.name={text}")
    assert typed.data.path == typed.run.name == text


def test_values_as_people_write_them():
    typed = config(
        "trainer.max_steps=1e3",
        "run.tags=[été, b]",
        "+groups.embed.freeze_until=5",
        "run.name=lr${optimizer.lr}",
        "data.path='a b'",
        "+experiment=shakespeare_cpu",
    )
    assert (typed.trainer.max_steps, typed.run.tags) == (1000, ["été", "b"])
    assert (typed.run.name, typed.data.path) == ("lr0.005", "a b")
    assert typed.groups["embed"].freeze_until == 5


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5m", 90), ("2h", 7200), ("1:02:00:03", 93603)]
)
def test_durations(text, seconds):
    assert config(f"trainer.max_time={text}").trainer.max_seconds == seconds


@given(st.text("a\\${}", max_size=8))
def test_stored_text_is_never_interpolated(text):
    assert unescaped(escaped({"a": [text]})) == {"a": [text]}


def test_a_bad_config_is_refused_before_torch_loads():
    code = "import sys, dragon_exp.cli as c; print(c.main(sys.argv[1:]), 'torch' in sys.modules)"
    for bad in ("optimiser.lr=1", "data.micro_batch_size=5"):
        done = subprocess.run([sys.executable, "-c", code, bad], capture_output=True, text=True)
        assert done.stdout == "2 False\n"


def test_only_result_keys_tell_experiments_apart():
    execution = ["parallel=hybrid", "data.micro_batch_size=2", "model.executor=dense"]
    execution += [
        "logger=none",
        "trainer.val_every=7",
        "memory.recompute_every=1",
        "callbacks=none",
    ]
    base = result_keys(config())
    assert differences(base, result_keys(config(*execution))) == {}
    lossy = result_keys(config("parallel=gpipe", "parallel.transport_dtype=bf16"))
    assert list(differences(base, lossy)) == ["parallel.transport_dtype"]
    assert "trainer.val_every" in result_keys(config("callbacks=early_stopping"))


def test_a_difference_shows_null_but_keeps_text_that_says_none():
    found = differences({"NoneOf": 'it\'s "None"'}, {"key": ["a/None", None]})
    assert list(found.values()) == [
        r"""NoneOf: 'it\'s "None"' -> null""",
        "key: null -> ['a/None', null]",
    ]


GPUS, ONE_GPU, MAC = Machine(gpus=8, bf16=True), Machine(gpus=1), Machine(mps=True)


@pytest.mark.parametrize(
    ("overrides", "machine", "expected"),
    [
        ([], GPUS, {"world": 1, "accelerator": "cuda", "precision": "bf16"}),
        ([], ONE_GPU, {"precision": "fp32"}),
        ([], MAC, {"accelerator": "mps", "note": None}),
        (["parallel=fsdp"], Machine(), {"world": 2, "backend": "gloo", "micro_batch_size": 8}),
        (["parallel=fsdp"], GPUS, {"world": 8, "backend": "nccl", "shard": 8}),
        (["parallel=fsdp"], MAC, {"world": 2, "accelerator": "cpu"}),
        (["parallel=gpipe"], ONE_GPU, {"world": 2, "accelerator": "cpu", "micro_batch_size": 4}),
        (["parallel=hybrid"], GPUS, {"tensor": 2, "data": 4}),
        (["parallel=hybrid", "parallel.tensor_size=4"], GPUS, {"tensor": 4, "data": 2}),
        (
            ["parallel=interleaved", "parallel.virtual_stages=3", "model.n_layer=6"],
            GPUS,
            {"virtual": 3},
        ),
        (["parallel=hsdp", "parallel.num_nodes=2"], GPUS, {"world": 16, "shard": 8}),
        (["parallel=hsdp", "parallel.shard_size=4"], GPUS, {"shard": 4}),
        (["parallel=ddp", "parallel.devices=2", "parallel.backend=gloo"], ONE_GPU, {"world": 2}),
    ],
)
def test_what_auto_becomes(overrides, machine, expected):
    layout = resolve_layout(config(*overrides), machine)
    assert {key: getattr(layout, key) for key in expected} == expected
    assert bool(layout.note) == (layout.accelerator == "cpu" and machine != Machine())


@pytest.mark.parametrize(
    ("overrides", "machine", "message"),
    [
        (["trainer.accelerator=cuda"], Machine(), "no such device"),
        (["parallel=ddp", "parallel.devices=2"], ONE_GPU, "needs as many GPUs"),
        (["parallel=fsdp", "trainer.accelerator=mps"], MAC, "does not run on MPS"),
        (["parallel=ddp", "parallel.backend=nccl"], Machine(), "needs CUDA"),
        (
            ["parallel=deepspeed_zero", "parallel.zero_stage=3", "parallel.backend=gloo"],
            GPUS,
            "wrongly on gloo",
        ),
        (["trainer.precision=bf16"], ONE_GPU, "no bf16"),
        (["parallel=tensor"], GPUS, "parallel.partition=contiguous"),
        (["parallel=interleaved", "model.n_layer=3"], Machine(), "4 ranges"),
        (["parallel=gpipe", "data.micro_batch_size=16"], Machine(), "at least 2 micro-batches"),
        (["parallel=fsdp", "parallel.param_dtype=bf16"], Machine(), "trainer.precision=bf16"),
    ],
)
def test_layouts_that_cannot_run(overrides, machine, message):
    with pytest.raises(UsageError, match=message):
        resolve_layout(config(*overrides), machine)
