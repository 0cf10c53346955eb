"""Streamed training against one long pass, a plain loop, and itself on other layouts."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.data.build import build_dataset
from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.reading.tokenizers import load_tokenizer
from dragon_exp.data.text import TextDataset
from dragon_exp.models.build import build_model
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.runs.checkpoints import Checkpoint, without_carried
from dragon_exp.tasks.stream.config import StreamConfig
from dragon_exp.tasks.stream.task import read_in_chunks
from tests.support import assert_identical, assert_same_result, needs_gpu

# Stretches end at steps 5 and 10. Validation has three rows, and the last is short.
STREAM = ("task=lm_stream", "task.stretch=5", "model.n_layer=2", "model.decay=learned")
CHUNKED = (*STREAM, "task.chunk=8")
SHARDED, ASYNC = "checkpoint.format=sharded", "checkpoint.async_write=true"
OWN = ["model=custom", "model._target_=tests.tasks.stream.own_stream.Shifts"]
CUDA, FP32 = "trainer.accelerator=cuda", "trainer.precision=fp32"

every_decay = pytest.mark.parametrize("decay", ["none", "alibi", "learned"])
every_executor = pytest.mark.parametrize(
    ("executor", "device"),
    [
        *((name, "cpu") for name in ("dense", "recurrent", "chunked")),
        pytest.param("fused", "cuda", marks=needs_gpu),
    ],
)


def dragon(decay, executor, device):
    torch.manual_seed(0)
    model = Dragon(256, 2, 16, 2, 64, executor=executor, decay=decay)
    model.lm_head.data *= 25  # logits as large as a trained model's
    return model.to(device).eval()


def tokens(length, device="cpu"):
    return torch.randint(256, (2, length), generator=torch.Generator().manual_seed(1)).to(device)


@every_decay
@every_executor
@torch.no_grad()
def test_windows_with_carried_state_are_one_long_pass(decay, executor, device):
    text, model = tokens(301, device), dragon(decay, executor, device)
    whole = dragon(decay, "dense", device).double()(text).float()
    for window in (60, 280):  # the first leaves a single token, and the second has inner chunks
        windows = torch.cat(list(read_in_chunks(model, text, window, "none")), dim=1)
        torch.testing.assert_close(windows, whole, rtol=0, atol=1e-3)
    assert (model(text[:, 60:120]) - whole[:, 60:120]).abs().max() > 0.1  # the state matters


@every_decay
@every_executor
@torch.no_grad()
def test_a_shift_of_ten_million_positions_changes_no_logit(decay, executor, device):
    model, text = dragon(decay, executor, device), tokens(120, device)
    state = model.initial_state(2)._replace(position=torch.tensor(10_000_000, device=device))
    first, state = model.advance(text[:, :60], state)
    shifted = torch.cat([first, model.advance(text[:, 60:], state)[0]], dim=1)
    assert (shifted - model(text)).abs().max() < 1e-3


@every_executor
@pytest.mark.parametrize(
    ("decay", "gammas"),
    [("none", [1, 1]), *((name, np.exp([-1 / 16, -1 / 256])) for name in ("alibi", "learned"))],
)
@torch.no_grad()
def test_each_head_fades_at_its_own_rate(decay, gammas, executor, device):
    model = dragon(decay, executor, device)
    model.encoder.zero_()  # nothing new is written
    state = model.initial_state(2)
    state.layers[0].fill_(1)
    faded = model.advance(tokens(60, device), state)[1].layers[0]
    assert faded[0, :, 0, 0].tolist() == pytest.approx([gamma**60 for gamma in gammas], rel=1e-4)


@given(st.integers(1, 9), st.integers(1, 5), st.none() | st.integers(1, 6), st.integers(0, 9))
def test_rows_walk_their_stretches_and_validation_counts_each_target_once(
    tmp_path_factory, seq_len, rows, stretch, seed
):
    file = tmp_path_factory.getbasetemp() / "counting.txt"
    file.write_text("".join(map(chr, range(33, 127))))  # each token is its own place
    config = TextConfig(path=str(file), seq_len=seq_len, batch_size=rows, val_fraction=0.25)
    stretches = StreamConfig(stretch=stretch).stretches
    data = TextDataset(config, seed, load_tokenizer("bytes"), stretches)
    assert data.stretch == (stretch or max(2, (70 // seq_len - 1) // rows))

    def walk(turn):
        steps = range(turn * data.stretch, (turn + 1) * data.stretch)
        assert [data.position(step) for step in steps] == [i * seq_len for i in range(len(steps))]
        return torch.cat([data.batch(step, range(rows))["inputs"] for step in steps], dim=1)

    stretches = data.windows // data.stretch
    walked = torch.cat([walk(turn) for turn in range(stretches)])
    assert (walked.diff() == 1).all() and walked.max() < 33 + 70 - 1
    assert len(walked[:stretches].unique()) == data.windows * seq_len  # an epoch repeats nothing
    targets = data.validation_batch(range(data.validation_rows))["targets"]
    assert targets[targets != IGNORE].tolist() == list(range(33 + 71, 127))
    assert targets.shape[1] == seq_len * min(stretch or 64, -(-23 // seq_len))


def test_validation_may_have_a_stretch_of_its_own(lab, shared_lab):
    run, reference = lab.train(*STREAM, "task.val_stretch=1"), shared_lab.reference(*STREAM)
    assert run.series("train/loss") == reference.series("train/loss")
    assert run.series("val/loss")[12] != pytest.approx(reference.series("val/loss")[12], rel=1e-5)


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


@pytest.mark.parametrize(
    ("more", "chunk"), [(["model.dropout=0"], 16), (["model.dropout=0"], 4), (OWN, 16)], ids=str
)
def test_training_is_a_plain_loop_that_carries_the_state(lab, more, chunk):
    plain = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.clip_norm=null", "schedule=constant"]
    plain += ["schedule.warmup_steps=0", "trainer.max_steps=7", "data.micro_batch_size=4"]
    overrides = [*STREAM, *plain, f"task.chunk={chunk}", *more]
    run = lab.train(*overrides)
    config = dragon_exp.load(run.path, trust_code=True).config
    data, model = build_dataset(config), build_model(config.model, 256, config.seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(7):
        if step % 5 == 0:
            state = model.initial_state(8)
        batch, loss = data.batch(step, range(8)), 0
        for x, y in zip(*(part.split(chunk, 1) for part in batch.values()), strict=True):
            logits, state = model.advance(x, state)
            state = state._replace(layers=tuple(layer.detach() for layer in state.layers))
            loss += summed_loss(logits, y) / (batch["targets"] != IGNORE).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert list(run.series("train/loss").values()) == pytest.approx(losses, rel=1e-5)
    if isinstance(model, Dragon):  # each stretch of the validation text, in one pass
        x, y = data.validation_batch(range(3)).values()
        expected = summed_loss(model(x), y) / (y != IGNORE).sum()
        assert run.series("val/loss")[7] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "execution",
    [
        ["data.micro_batch_size=2", "trainer.capture=true", "memory.recompute_every=1"],
        ["model.executor=dense", "memory=lean"],
    ],
    ids=" ".join,
)
def test_an_execution_option_changes_no_result(lab, shared_lab, execution):
    assert_same_result(lab.train(*CHUNKED, *execution), shared_lab.reference(*CHUNKED))


def test_chunks_and_recomputation_lower_what_a_pass_keeps(lab):
    def most_kept(name, *more):
        kept = [0]

        def keep(x):
            kept[-1] += x.nbytes
            return x

        def use(x):
            kept.append(0)
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, use):
            lab.train(*STREAM, "data.seq_len=64", "trainer.max_steps=1", *more, name=name)
        return max(kept)

    whole = most_kept("whole")
    assert most_kept("chunks", "task.chunk=16") < whole / 3
    assert most_kept("recomputed", "memory.recompute_every=1") < whole / 2


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_a_resume_is_bit_exact_within_and_between_stretches(lab, shared_lab, codec):
    experiment = [*CHUNKED, *[f"model.quant.state={codec}"] * (codec != "none")]
    for step, storage in ((3, [SHARDED]), (5, [])):
        lab.train(*experiment, f"trainer.stop_at={step}", *storage)
    # The next steps change the state while it is being written.
    run = lab.train(*experiment, "trainer.stop_at=8", "checkpoint.every=7", ASYNC)
    shutil.rmtree(run.path / "checkpoints" / run.checkpoints[-1])
    assert run.checkpoints[-1] == "step-00000007"
    assert_identical(lab.train(*experiment), shared_lab.reference(*experiment))
    held = load_file(run.path / "checkpoints" / "last" / "carried-0.safetensors")["1.0"]
    dtype = torch.int8 if codec == "int8" else torch.float32
    assert (held.shape, held.dtype) == ((8, 2, 32, 16), dtype)


def test_a_run_moves_through_the_layouts(lab, shared_lab):
    """Each takes over in mid-stretch, from blocks that were cut another way."""
    cut = ["parallel.partition=contiguous", "parallel.sequence_parallel=true"]
    layouts = {
        2: ["parallel=ddp", "data.micro_batch_size=2", ASYNC],
        4: ["parallel=tensor", SHARDED, "memory=lean"],
        7: ["parallel=hybrid", *cut, SHARDED, ASYNC, "memory.recompute_every=1"],
        11: ["parallel=deepspeed_zero", "parallel.zero_stage=3", "data.micro_batch_size=1"],
        12: ["parallel=single"],
    }
    for step, layout in layouts.items():
        run = lab.train(*CHUNKED, *layout, f"trainer.stop_at={step}")
    assert_same_result(run, shared_lab.reference(*CHUNKED))


def test_no_checkpoint_is_sealed_when_one_rank_cannot_write_its_state(lab):
    block = "callbacks.block._target_=tests.tasks.stream.own_stream.BlockSecondRank"
    with pytest.raises(RunError, match=r"Cannot write the checkpoint .*step-00000002"):
        lab.train(*STREAM, "parallel=ddp", "checkpoint.every=1", block)
    assert [path.name for path in (lab.folder / "run").glob("*/*step-*")] == ["step-00000001"]


def test_a_step_that_overflows_in_fp16_reads_the_same_state_again(lab):
    half = [*CHUNKED, "trainer.precision=fp16", "trainer.max_steps=4"]
    run = lab.train(*half, "callbacks.spike._target_=tests.tasks.stream.own_stream.Overflow")
    assert run.series("own/scale")[4] < 2**16
    expected = lab.train(*half, name="calm").series("train/loss")
    assert run.series("train/loss") == pytest.approx(expected, rel=2e-4)


def test_a_copy_without_the_state_opens_but_does_not_continue(lab, capsys):
    run = lab.train(*STREAM, "trainer.stop_at=4")
    last = (run.path / "checkpoints" / "last").resolve()
    with without_carried(Checkpoint(last)) as folder:
        copy = shutil.copytree(folder, lab.folder / "copy")
    assert list(last.glob("carried-*")) and not list(copy.glob("carried-*"))
    exported = lab.folder / "model.safetensors"
    assert main(["export", str(last), "--out", str(exported)]) == 0
    assert load_file(exported).keys() == run.tensors().keys()
    for stored in (copy, exported):
        capsys.readouterr()
        assert main(["eval", str(stored), "--json", "--device", "cpu"]) == 0
        loss = json.loads(capsys.readouterr().out)["val/loss"]
        assert loss == pytest.approx(run.series("val/loss")[4], rel=1e-6)
    shutil.rmtree(last)
    copy.rename(last)
    with pytest.raises(RunError, match="without the carried state"):
        lab.train(*STREAM)


def test_a_sample_sees_as_far_back_as_training_did(lab):
    greedy = ["callbacks=default", "callbacks.samples.temperature=0", "callbacks.samples.tokens=70"]
    run = lab.train(*STREAM, *greedy, "optimizer.clip_norm=1", "optimizer.lr=5e-2")
    text = json.loads((run.path / "samples.jsonl").read_text())["text"]
    assert text == dragon_exp.load(run.path).generate("\n", 70, temperature=0)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model=gpt_tiny"], "a GPT has none"),
        (["model=custom", "model._target_=tests.own_code.Bigram"], "Bigram offers no initial_st"),
        (["data=custom", "data._target_=tests.own_code.Points"], "reads a text in order"),
        (["parallel=gpipe"], "does not run under parallel=gpipe"),
        (["parallel=deepspeed_pipeline"], "does not run under parallel=deepspeed_pipeline"),
        (["task.chunk=5"], r"multiple of task.chunk \(5\)"),
        (["task.stretch=9999"], "task.stretch needs 9999 windows"),
        (["task.chunk=1", "parallel=tensor", "parallel.sequence_parallel=true"], "tensor_size"),
        ([*OWN, "memory.recompute_every=1"], "lower task.chunk"),
    ],
)
def test_what_cannot_be_streamed_is_refused_before_the_launch(lab, more, message):
    with pytest.raises(UsageError, match=message):
        lab.train("task=lm_stream", *more)
    assert not (lab.folder / "run").exists()


def test_a_state_that_neither_fades_nor_is_reset_gets_a_warning(lab, capsys):
    for more, warns in (([], True), (["model.decay=alibi"], False), (["task.stretch=4"], False)):
        assert main(["plan", *lab.overrides("task=lm_stream", *more)]) == 0
        assert ("never fades" in "".join(capsys.readouterr())) == warns


def test_a_state_that_grows_is_refused(lab):
    with pytest.raises((UsageError, RunError), match="a state of a fixed size"):
        lab.train("task=lm_stream", *OWN, "+model.grows=true")


def test_the_paper_preset_has_the_papers_settings():
    config = dragon_exp.compose(["experiment=paper"])
    model, optimizer, schedule = config.model, config.optimizer, config.schedule
    assert (config.task.name, config.data.seq_len) == ("lm_stream", 2048)
    assert (model.n_layer, model.n_embd, model.n_neurons, model.decay) == (8, 256, 32768, "alibi")
    assert (optimizer.name, optimizer.lr, optimizer.weight_decay) == ("adamw", 1e-3, 0.1)
    assert (schedule.name, schedule.warmup_steps, schedule.final_scale) == ("linear", 1000, 0.1)


@needs_gpu
def test_the_captured_fused_stream_gives_the_cpus_result(lab, shared_lab):
    lab.train(*CHUNKED, CUDA, FP32, "data.micro_batch_size=4", "trainer.stop_at=7", ASYNC)
    run = lab.train(*CHUNKED, CUDA, FP32, "memory.recompute_every=1")
    assert run.read("spec.json")["kernel"]["capture"] == "cuda_graph"
    assert_same_result(run, shared_lab.reference(*CHUNKED))


@needs_gpu
@pytest.mark.parametrize("codec", ["none", "int8"])
def test_capture_changes_no_bit_of_a_stream(lab, codec):
    experiment = [*CHUNKED, CUDA, f"model.quant.state={codec}"]
    watch = "callbacks.watch._target_=tests.own_code.ForbidWaiting"
    quiet = ["trainer.log_every=100", "trainer.val_every=0", watch]
    plain = lab.train(*experiment, *quiet, "trainer.capture=false", name="plain")
    assert_identical(lab.train(*experiment, *quiet), plain)


@needs_gpu
def test_a_stream_on_ranks_that_share_the_gpu(lab, shared_lab):
    ranks = [*CHUNKED, CUDA, FP32, "parallel.devices=2", "parallel.backend=gloo"]
    lab.train(*ranks, "parallel=fsdp", "trainer.stop_at=7")
    assert_same_result(lab.train(*ranks, "parallel=tensor"), shared_lab.reference(*CHUNKED))


@needs_gpu
def test_a_compiled_stream(lab, shared_lab):
    run = lab.train(*CHUNKED, CUDA, FP32, "data.micro_batch_size=4", "trainer.compile=true")
    assert_same_result(run, shared_lab.reference(*CHUNKED))
