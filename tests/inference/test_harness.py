"""`eval --tasks`, on tasks in local files, against the harness's own model for transformers."""

import json
from types import SimpleNamespace

import pytest

import dragon_exp
from dragon_exp.cli import main
from tests.models.hf.support import fine_tuning, save_model, train
from tests.tasks.lm.test_choices import by_loop, questions, write_questions

NAMES = ["pick", "last_word", "rolling", "write"]


def write_tasks(folder, repeats=1):
    """A task for each kind of request. `repeats` makes the rolling task's texts longer."""
    records = [
        each | {"text": (each["prompt"] + "é.") * repeats, "word": each["choices"][0]}
        for each in questions(6)[1:]
    ]
    folder.mkdir()
    data = {"data_files": {"test": str(write_questions(folder / "data.jsonl", records))}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    common |= {"doc_to_text": "prompt", "doc_to_target": "word", "target_delimiter": ""}
    tasks = [
        {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        {"output_type": "loglikelihood"},
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_gen_toks": 6}},
    ]
    metrics = [["acc", "acc_norm"], ["perplexity"], ["bits_per_byte"], ["exact_match"]]
    for name, task, wanted in zip(NAMES, tasks, metrics, strict=True):
        if name == "last_word":  # a mean, since the harness would resample 100,000 times
            listed = [{"metric": "perplexity", "aggregation": "mean"}]
        else:
            listed = [{"metric": metric} for metric in wanted]
        (folder / f"{name}.yaml").write_text(
            json.dumps(common | task | {"task": name, "metric_list": listed})
        )
    return records


def adapter(run):
    from dragon_exp.inference.evaluation.harness import HarnessModel
    from dragon_exp.inference.evaluation.scoring import scorer_of

    trained = dragon_exp.load(run.path)
    return HarnessModel(trained, scorer_of(trained, None, 3))


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_a_dragon_runs_each_kind_of_task(shared_lab, tmp_path, command, capsys):
    run, folder = shared_lab.reference(), tmp_path / "my tasks"
    records, trained = write_tasks(folder), dragon_exp.load(run.path)
    names = ",".join([*NAMES[:-1], str(folder / "write.yaml")])
    report = command("eval", run.path, "--tasks", names, "--include-path", folder)
    assert report["examples"] == dict.fromkeys(NAMES, 5)
    texts = [list(each["text"].encode()) for each in records]
    nats = sum(by_loop(trained.model, [ord("\n")], text)[0].expected for text in texts)
    bits = -nats / sum(map(len, texts)) / 0.69314718
    assert report["tasks"]["rolling"]["bits_per_byte"] == pytest.approx(bits, rel=1e-4)
    assert {"acc", "acc_stderr", "acc_norm"} < report["tasks"]["pick"].keys()

    model, greedy = adapter(run), {"until": ["e"], "max_gen_toks": 6}
    prompts = [each["prompt"] for each in records]
    written = model.generate_until(requests(*((prompt, greedy) for prompt in prompts)))
    assert written == [trained.generate(each, 6, temperature=0, stop="e") for each in prompts]
    sampled = requests(("a", {"do_sample": True, "temperature": 1, "max_gen_toks": 9})) * 3
    assert len(set(model.generate_until(sampled))) == 3
    with pytest.raises(dragon_exp.UsageError, match="num_beams"):
        model.generate_until(requests(("a", {"num_beams": 2})))

    (folder / "data.jsonl").unlink()
    assert main(["eval", str(run.path), "--tasks", str(folder / "pick.yaml")]) == 2
    assert "data.jsonl" in capsys.readouterr().err


@pytest.mark.slow
def test_shots_limits_the_table_and_a_wrong_name(shared_lab, tmp_path, capsys):
    write_tasks(tmp_path / "tasks")
    words = ["eval", str(shared_lab.reference().path), "--include-path", str(tmp_path / "tasks")]
    assert main([*words, "--tasks", "pick", "--shots", "2", "--limit", "3"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:4] == ["pick", "3", "2", "acc_norm"]
    assert main([*words, "--tasks", "helaswag"]) == 2
    assert "Did you mean hellaswag?" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny", "distilbert/distilgpt2"])
def test_scores_equal_those_of_the_harnesss_own_model(lab, command, name):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    folder, options = lab.folder / "tasks", {}
    # The tiny model has 32 positions, so its rolling texts take several windows.
    records = write_tasks(folder, 9 if name == "tiny" else 1)
    if name == "tiny":
        name, options = (
            str(save_model(lab.folder / "base", lab.text, "gpt2")),
            {"prefix_token_id": 0},
        )
    keys = ["optimizer.lr=0", "trainer.max_steps=1", "data.batch_size=1", "data.val_max_tokens=16"]
    run = train(lab, *fine_tuning(name), *keys, "optimizer=sgd", "checkpoint.keep_best=0")
    theirs = HFLM(name, device="cpu", dtype="float32", batch_size=1, **options)
    names = NAMES[:-1] if options else NAMES  # the tiny tokenizer names no end of text
    manager = TaskManager(include_path=folder, include_defaults=False)
    expected = simple_evaluate(theirs, tasks=names, task_manager=manager)["results"]
    found = command("eval", run.path, "--tasks", ",".join(names), "--include-path", folder)["tasks"]
    assert found.keys() == expected.keys()
    for task, metrics in found.items():
        assert metrics and metrics == pytest.approx(
            {key: expected[task][f"{key},none"] for key in metrics}, rel=1e-4
        )
    if not options:
        asked = requests(
            *((x["prompt"] + "is", {"until": ["."], "max_gen_toks": 8}) for x in records)
        )
        assert adapter(run).generate_until(asked) == theirs.generate_until(asked)
    choices = command("eval", run.path, "--choices", folder / "data.jsonl")
    for ours, key in (("accuracy", "acc"), ("accuracy_norm_stderr", "acc_norm_stderr")):
        assert choices[ours] == pytest.approx(found["pick"][key])
