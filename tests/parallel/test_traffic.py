"""The bytes that real ranks send in a step, against what the step needs and what `plan` says."""

import pytest

from tests.support import assert_same_result

MEASURED = ["trainer.max_steps=2", "callbacks.own._target_=tests.measuring.SecondStep"]
THREE_PASSES = ["data.batch_size=12", "model.n_layer=2", "data.val_max_tokens=16"]
TOTALS = 3 * 8  # the loss, the count and the squared norm, in fp64


def sent_and_planned(command, lab, *more):
    """Bytes that rank 0 gives each collective. Every group here has two ranks, except the world."""
    overrides = [*THREE_PASSES, *more, *MEASURED]
    [planned] = command("plan", *lab.overrides(*overrides))["sent_bytes"]
    run = lab.train(*overrides)
    given = run.read("measured-0.json")["given"]
    gathered = given.get("c10d::_allgather_base_", 0)
    scattered = given.get("c10d::_reduce_scatter_base_", 0)
    summed = given["gloo:all_reduce"] - scattered - TOTALS  # gloo scatters with an all-reduce
    # Of two ranks, each sends half of a gather or a scatter, and the whole size of a sum.
    assert (2 * planned["all_gather"], 2 * planned["reduce_scatter"]) == (gathered, scattered)
    assert planned["all_reduce"] == pytest.approx(summed + TOTALS, abs=TOTALS)
    return run, (gathered, scattered, summed)


def weight_bytes(run, prefix=""):
    return sum(x.nbytes for name, x in run.tensors().items() if name.startswith(prefix))


@pytest.mark.parametrize(
    ("layout", "models"),
    [
        (["parallel=fsdp", "data.micro_batch_size=2"], (1, 1, 0)),
        (["parallel=hsdp", "data.micro_batch_size=1"], (1, 1, 0.5)),
        (["parallel=ddp", "data.micro_batch_size=2"], (0, 0, 1)),
        (["parallel=ddp", "data.micro_batch_size=2", "trainer.capture=true"], (0, 0, 1)),
    ],
    ids=["fsdp", "hsdp", "ddp", "captured ddp"],
)
def test_a_dragon_is_gathered_once_and_reduced_once(command, lab, shared_lab, layout, models):
    run, sent = sent_and_planned(command, lab, *layout)
    assert sent == tuple(weight_bytes(run) * count for count in models)
    assert_same_result(run, shared_lab.reference(*THREE_PASSES, "trainer.max_steps=2"))


def test_separate_layers_are_gathered_for_each_use_and_replicas_summed_once(command, lab):
    more = ["model=gpt_tiny", "parallel=hsdp", "data.micro_batch_size=1"]
    run, sent = sent_and_planned(command, lab, *more)
    whole, layers = weight_bytes(run), weight_bytes(run, "blocks")
    assert sent == (whole - layers + 3 * 2 * layers, whole - layers + 3 * layers, whole / 2)


def test_gradients_are_not_added_up_in_bf16(command, lab):
    more = ["parallel=fsdp", "data.micro_batch_size=2", "parallel.reduce_dtype=bf16"]
    run, sent = sent_and_planned(command, lab, *more)
    assert sent == (weight_bytes(run), 3 * weight_bytes(run) / 2, 0)
