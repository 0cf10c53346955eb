"""Real runs of task=gdpo, and of its warm-up."""

import json

import pytest
import tokenizers
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.cli import main
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model
from dragon_exp.runs.rows import read_rows
from tests.parallel.nodes import train_on_nodes
from tests.support import FREEZING, TINY, Lab, Run, assert_identical, merged, needs_gpu
from tests.training.loggers.test_wandb import assert_copy, histories

OWN = "tests.tasks.gdpo.own_rewards"
# Groups of 3 span ranks and micro-batches. Prompts and answers differ in length, a batch of
# answers outlives a checkpoint, and both the ratio's clip and the gradient's bind.
GDPO = [
    "data=prompts",
    "task=gdpo",
    "model.n_layer=2",
    "data.batch_size=12",
    "data.val_prompts=5",
    "data.stop=.",
    "task.group_size=3",
    "task.updates_per_batch=3",
    "task.max_answer_tokens=6",
    "task.temperature=0.9",
    "task.val_temperature=1",
    "task.advantage_ema_decay=0.5",
    f"task.hard_reward._target_={OWN}.letters",
    f"task.easy_reward._target_={OWN}.Brevity",
    "+task.easy_reward.noise=0.1",
]
GPT = "model=gpt_tiny"
TOKENS = "ab01?."  # few, so that a draw is seldom near enough to the next token for rounding to tip


class GdpoLab(Lab):
    def overrides(self, *more, name="run"):
        tiny = [each for each in TINY if not each.startswith("data.")]
        where = [f"run.root={self.folder}", f"run.name={name}"]
        data = [f"data.path={self.corpora}/prompts.jsonl", f"data.tokenizer={self.corpora}"]
        return merged(*tiny, *GDPO, *data, *where, *more)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gdpo")
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    records = [{"prompt": f"{'a' * (n % 4)}{n:b}?", "level": n % 2} for n in range(50)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return GdpoLab(folder, folder)


@pytest.fixture
def lab(tmp_path, shared):
    return GdpoLab(tmp_path, shared.corpora)


def rollouts(run):
    return read_rows(run.path / "rollouts.jsonl")


def assert_same_result(run, reference):
    """The loss is a mean of terms near ±1 that cancel, so its bound is absolute."""
    assert rollouts(run) == rollouts(reference)
    for row, expected in zip(run.results, reference.results, strict=True):
        norm, its_norm = (each.pop("train/grad_norm", 0) for each in (row, expected))
        assert norm == pytest.approx(its_norm, rel=1e-3 if row["step"] > 1 else 1e-5)
        assert row == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_run_equals_a_plain_loop(lab):
    plain = ["optimizer=sgd", "optimizer.lr=0.3", "optimizer.clip_norm=null", "schedule=constant"]
    keys = ["schedule.warmup_steps=0", "trainer.max_steps=3", "task.policy_weight=2", *plain]
    run, config = lab.train(*keys), check_config(dragon_exp.compose(lab.overrides(*keys)))
    shown = rollouts(run)
    answers = [[*map(TOKENS.index, row["answer"] + ".")][:6] for row in shown]
    assert len(set(map(len, answers))) > 1
    model = build_model(config.model, len(TOKENS), 0).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)

    def logps(row, answer):
        tokens = [*map(TOKENS.index, row["prompt"]), *answer[:-1]]
        logits = model(torch.tensor([tokens]))[0, -len(answer) :]
        return -F.cross_entropy(logits / 0.9, torch.tensor(answer), reduction="none")

    rows = list(zip(shown, answers, strict=True))
    old = torch.cat([logps(*row) for row in rows]).detach()
    advantage = torch.tensor([row["advantage"] for row, answer in rows for _ in answer])
    for step in (1, 2, 3):
        ratio = (torch.cat([logps(*row) for row in rows]) - old).exp()
        loss = -2 * torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        assert run.series("train/loss")[step] == pytest.approx(loss.item(), abs=2e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(run.tensors(), model.state_dict(), atol=1e-4, rtol=1e-3)
    clipped = run.series("train/clipped")
    assert clipped[1] == 0 < clipped[2]
    assert run.rows[-1]["train/hard_reward"] == sum(row["hard_reward"] for row in shown) / 12


def test_the_reference_run_exercises_what_layouts_must_keep(shared):
    run = shared.reference(*FREEZING)
    assert min(run.series("train/grad_norm").values()) > 0.1
    assert [step for step, kl in run.series("train/kl").items() if kl < 1e-9] == [1, 4, 7, 10]
    assert 0 < run.series("train/cut_short")[1] < 1
    shown = rollouts(run)
    assert [row["step"] for row in shown] == [4] * 12 + [8] * 12 + [12] * 12
    prompts = [row["prompt"] for row in shown]
    assert prompts == [each for each in prompts[::3] for _ in range(3)]
    assert len(set(prompts)) == 12 and len({row["answer"] for row in shown[:3]}) > 1
    hard, loss = run.series("val/hard_reward"), run.series("val/loss")
    assert loss == pytest.approx({step: 1 - reward for step, reward in hard.items()})
    assert run.summary["best"]["val/hard_reward"] == max(hard[step] for step in (4, 8, 12))


@pytest.mark.parametrize(
    "execution",
    [
        ["data.micro_batch_size=4", "memory.recompute_every=1", "trainer.capture=true"],
        ["data.micro_batch_size=auto", "model.executor=dense", "memory=lean"],
        ["parallel=tensor", "parallel.partition=contiguous"],
    ],
    ids=" ".join,
)
def test_execution_keys_give_the_one_process_result(lab, shared, execution):
    assert_same_result(lab.train(*FREEZING, *execution), shared.reference(*FREEZING))


def test_a_resume_among_a_batchs_updates_is_exact(lab, shared):
    lab.train(*FREEZING, "trainer.stop_at=5")
    with (lab.folder / "run" / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 8}\n')  # as a crash after the checkpoint would leave
    run, reference = lab.train(*FREEZING), shared.reference(*FREEZING)
    assert_identical(run, reference)
    assert rollouts(run) == rollouts(reference)


def test_a_run_moves_from_ddp_to_fsdp_to_one_process_among_a_batchs_updates(lab, shared):
    lab.train(*FREEZING, "parallel=ddp", "data.micro_batch_size=2", "trainer.stop_at=5")
    lab.train(*FREEZING, "parallel=fsdp", "parallel.devices=3", "trainer.stop_at=10")
    assert_same_result(lab.train(*FREEZING), shared.reference(*FREEZING))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT, ["parallel=fsdp"]),
        ("model=dragon_tiny", ["parallel=deepspeed_zero", "parallel.zero_stage=3"]),
    ],
    ids=["gpt fsdp", "zero 3"],
)
def test_ranks_that_gather_for_each_pass_keep_in_step(lab, shared, model, layout):
    keys = [model, "trainer.max_steps=5"]
    run = lab.train(*keys, *layout, "data.micro_batch_size=2")
    assert_same_result(run, shared.reference(*keys))


def test_a_users_dropout_is_off(lab):
    own = ["model=custom", "model._target_=tests.own_code.Bigram", "trainer.max_steps=2"]
    runs = [lab.train(*own, f"+model.dropout={p}", name=f"p{p}") for p in (0, 0.5)]
    assert_identical(*runs)


@needs_gpu
@pytest.mark.parametrize("more", [[], ["trainer.capture=true"], ["trainer.compile=true"]], ids=str)
def test_a_gpu_gives_the_cpus_result(lab, shared, more):
    on_gpu = ["trainer.accelerator=cuda", "trainer.precision=fp32", "model.executor=chunked"]
    run, reference = lab.train(*FREEZING, *on_gpu, *more), shared.reference(*FREEZING)
    assert rollouts(run) == rollouts(reference)
    assert run.series("train/loss") == pytest.approx(reference.series("train/loss"), abs=1e-4)


@needs_gpu
def test_captured_nccl_ranks_give_the_cpus_result(lab, shared):
    on_gpu = ["trainer.accelerator=cuda", "trainer.precision=fp32", "model.executor=chunked"]
    more = [*FREEZING, *on_gpu, "trainer.capture=true", "data.micro_batch_size=3"]
    jobs = {name: lab.overrides(*more, f"parallel={name}", name=name) for name in ("ddp", "fsdp")}
    train_on_nodes(lab.folder, 2, jobs.values())
    for name in jobs:
        run, reference = Run(lab.folder / name), shared.reference(*FREEZING)
        assert rollouts(run) == rollouts(reference)
        assert run.series("train/loss") == pytest.approx(reference.series("train/loss"), abs=1e-4)


def test_the_held_out_temperature_changes_only_validation(lab, shared):
    run, reference = lab.train(*FREEZING, "task.val_temperature=0"), shared.reference(*FREEZING)
    assert rollouts(run) == rollouts(reference)
    assert run.series("val/easy_reward") != reference.series("val/easy_reward")


def test_the_longest_prompt_may_be_limited(lab):
    with pytest.raises(UsageError, match=r"max_prompt_tokens \(3\)"):
        lab.train("data.max_prompt_tokens=3")


def test_wandb_has_the_rows_and_a_table_of_rollouts(lab):
    run = lab.train("logger=wandb", "trainer.max_steps=2", "task.shown_answers=4")
    assert_copy(run, histories(run))
    [file] = (run.path / "wandb").glob("offline-run-*/files/media/table/rollouts*")
    table = json.loads(file.read_text())
    shown = [{"step": 2, **dict(zip(table["columns"], row, strict=True))} for row in table["data"]]
    assert shown == rollouts(run) and len(shown) == 4


def test_stored_rewards_are_imported_only_when_trusted(shared, tmp_path, capsys, command):
    run = shared.reference(*FREEZING)
    for words in (["eval", run.path], ["--config-path", run.path, f"run.dir={tmp_path}"]):
        assert main(list(map(str, words))) == 2
        assert f"{OWN}.letters. If you trust it" in capsys.readouterr().err
    report = command("eval", run.path, "--trust-code", "--device", "cpu")
    expected = {key: value for key, value in run.rows[-1].items() if key.startswith("val/")}
    assert {key: report[key] for key in expected} == pytest.approx(expected)
    (other := tmp_path / "other.jsonl").write_text('{"prompt": "a?", "level": -9}\n' * 2)
    report = command("eval", run.path, "--trust-code", "--data", other)
    assert (report["targets"], report["val/solved"]) == (2, 1)
    assert command("generate", run.path, "--prompt", "a?")["text"].endswith(".")


def test_a_changed_reward_does_not_continue_a_run(shared):
    name = shared.reference(*FREEZING).path.name
    with pytest.raises(UsageError, match=r"task.easy_reward.noise: 0.1 -> 0.2"):
        shared.train(*FREEZING, "+task.easy_reward.noise=0.2", name=name)


def test_the_bundle_starts_from_the_solve_rate_of_its_warm_up(tmp_path, command, capsys):
    sizes = ["data.blanks=1", "data.val_prompts=24", "trainer.accelerator=cpu", "logger=none"]
    steps = [
        "warmup:trainer.max_steps=130",
        "warmup:data.batch_size=12",
        "gdpo:trainer.max_steps=2",
    ]
    assert main(["bundle", "sudoku", *sizes, *steps, f"run.dir={tmp_path}"]) == 0
    warm_up, tuned = Run(tmp_path / "warmup"), Run(tmp_path / "gdpo")
    assert f"{tuned.rows[-1]['val/solved']:.1%}\n\nNext:" in capsys.readouterr().out
    # One is found by a pass over the solution, and the other by writing an answer from the state.
    assert 0 < warm_up.rows[-1]["val/solved"] == tuned.rows[0]["val/solved"] < 1
    assert "_target_" not in (tuned.path / "config.yaml").read_text()
    assert command("eval", tuned.path, "--device", "cpu")["val/solved"] == pytest.approx(
        tuned.rows[-1]["val/solved"]
    )
    answer = dragon_exp.load(tuned.path).generate(rollouts(tuned)[0]["prompt"], temperature=0)
    assert answer[:16].isdigit() and answer[16:] == "\n"


def test_plan_counts_the_state_that_rollouts_hold(command):
    plan = command("plan", "experiment=sudoku_gdpo", "debug=smoke")
    state = 128 * 2 * 256 * 32 * 4  # rows × layers × neurons × width, in fp32
    assert state < plan["memory"][0]["phases"]["prepare"] < 1.5 * state


@pytest.mark.parametrize(
    ("key", "value", "returned"),
    [
        ("hard", "'nan'", "nan"),
        ("hard", "'inf'", "inf"),
        ("hard", "null", "None"),
        ("hard", "'1'", "'1'"),
        ("easy", "-0.5", "-0.5"),
    ],
)
def test_a_bad_reward_is_named_with_its_answer(lab, key, value, returned):
    keys = [f"task.{key}_reward._target_={OWN}.returning", f"+task.{key}_reward.value={value}"]
    kept = [each for each in lab.overrides(*keys) if key == "hard" or "noise" not in each]
    message = rf"task.{key}_reward \(.*\) returned {returned} for the answer .* to the prompt '"
    with pytest.raises(RunError, match=message):
        dragon_exp.train(dragon_exp.compose(kept))


def test_a_rewards_own_error_says_what_it_was_scoring(lab):
    with pytest.raises(Exception, match=r"(?s)missing.*In task.hard_reward, for the answer"):
        lab.train(f"task.hard_reward._target_={OWN}.failing")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task.group_size=1"], "task.group_size must be at least 2"),
        (["task.group_size=5"], r"batch_size \(12\) counts answers"),
        (["parallel=gpipe"], "samples from the whole model"),
        (["parallel=deepspeed_pipeline"], "samples from the whole model"),
        (["parallel=tensor", "parallel.sequence_parallel=true"], "sequence_parallel splits rows"),
        (["task.gate_threshold=2"], "no effect without task.gate=fixed"),
        (["task.gate=off", "task.gate_percentile=1"], "no effect without task.gate=percentile"),
        (["task.algorithm=grpo"], "advantage_ema_decay has no effect"),
        (["task.hard_weight=0", "task.easy_weight=0"], "No reward has any weight"),
        (["task.max_answer_tokens=null"], "set task.max_answer_tokens"),
        (["task.hard_reward=exact_match"], "needs completions. .*line 1 has no field"),
        (["task.hard_reward=sudoku_solved"], "needs prompts of 16 or 81"),
        (["task.hard_reward=exact"], "Did you mean exact_match"),
        (["task.hard_reward._target_=nowhere.f"], "Cannot load task.hard_reward._target_"),
        (["+task.hard_reward.most=1"], r"must take \(answer, record\).*most"),
        (["+task.hard_reward.api_key=k"], "would be stored with the run"),
        (["data.path=null"], "needs data.path"),
    ],
)
def test_what_cannot_work_is_refused_before_a_launch(lab, keys, message):
    with pytest.raises(UsageError, match=message):
        lab.train(*keys)
    assert not (lab.folder / "run").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task=gdpo"], "task=gdpo needs prompts"),
        (["data=sudoku", "task=lm_stream"], "task=lm"),
        (["data=sudoku", "data.size=6"], "must be 4 or 9"),
        (["data=sudoku", "data.blanks=13"], "at most 12"),
    ],
)
def test_data_that_cannot_work_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        dragon_exp.compose(keys)


def test_a_warm_up_learns_only_each_completion_and_its_stop(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        '{"prompt": "1+1=", "completion": 2}\n{"prompt": "x", "completion": "yz\\n"}\n'
    )
    (other := tmp_path / "b.jsonl").write_text('{"prompt": "x", "completion": "y"}')
    keys = ["data=prompts", f"data.path={other}", f"data.val_path={file}"]
    batch = build_dataset(check_config(dragon_exp.compose(keys))).validation_batch(range(2))
    assert [bytes(row) for row in batch["inputs"].tolist()] == [b"1+1=2", b"xyz\n\0"]
    assert batch["targets"].tolist() == [[-100] * 3 + [*b"2\n"], [*b"yz\n"] + [-100] * 2]
