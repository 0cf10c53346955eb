"""Likelihoods and multiple choice, against a loop that scores one token at a time."""

import json
import random

import numpy as np
import pytest
import tokenizers
import torch
from scipy import stats

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.data.reading.tokenizers import HuggingFaceTokenizer
from dragon_exp.tasks.lm import likelihood
from dragon_exp.tasks.lm.choices import encode_questions
from dragon_exp.tasks.lm.questions import Question
from tests.support import WORDS, sentence


def questions(count=12):
    rng = random.Random(1)
    return [
        {
            "prompt": sentence(rng, 5) + " " if index else "",
            "choices": (choices := rng.sample(WORDS, rng.randint(2, 4))),
            "answer": rng.randrange(len(choices)),
        }
        for index in range(count)
    ]


def write_questions(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.fixture
def file(tmp_path):
    return write_questions(tmp_path / "my questions.jsonl", questions())


@torch.no_grad()
def by_loop(model, context, continuation, start=0):
    tokens, total, is_greedy = context[start:], 0.0, True
    for token in continuation:
        logits = model(torch.tensor([tokens]))[0, -1]
        total += logits.log_softmax(-1)[token].item()
        is_greedy &= logits.argmax().item() == token
        tokens = [*tokens, token]
    return pytest.approx(total, rel=1e-4), is_greedy


def test_scores_do_not_depend_on_batches_or_pieces(shared_lab, monkeypatch):
    trained = dragon_exp.load(shared_lab.reference().path)
    model, text = trained.model, list(b"the dragon hatches slowly")
    best = model(torch.tensor([text]))[0, -1].argmax().item()
    pairs = [(text[:1], text[1:4]), (text[:14], text[14:]), (text, [best]), (text, [])]
    expected = [by_loop(model, *pair) for pair in pairs]
    assert [each[1] for each in expected] == [False, False, True, True]
    assert likelihood.Scorer(model, 256, None).score(pairs) == expected
    monkeypatch.setattr(likelihood, "PREFILL", 7)
    assert likelihood.Scorer(model, 256, None, batch_size=2).score(pairs) == expected
    # With a window of 8, eleven tokens are eight and then three, each after a full window.
    (score,) = likelihood.Scorer(model, 256, 8).score(pairs[1:2])
    parts = by_loop(model, text[:14], text[14:22], 13), by_loop(model, text[:22], text[22:], 16)
    assert score[0] == pytest.approx(sum(part[0].expected for part in parts), rel=1e-4)


@pytest.mark.parametrize("more", [(), ("model=gpt_tiny",)], ids=["dragon", "gpt"])
def test_eval_gives_the_loops_accuracy(shared_lab, file, command, capsys, more):
    run = shared_lab.reference(*more)
    model, right = dragon_exp.load(run.path).model, []
    for prompt, choices, answer in map(dict.values, questions()):
        context, sums = list(prompt.encode() or b"\n\n"), []
        for choice in map(str.encode, choices):
            start = max(0, len(context) + len(choice) - 17) if more else 0  # the GPT's window
            sums.append(by_loop(model, context, list(choice), start)[0].expected)
        lengths = np.array([len(choice) for choice in choices])
        right.append([np.argmax(sums) == answer, np.argmax(sums / lengths) == answer])
    report = command("eval", run.path, "--choices", file)
    assert [report["accuracy"], report["accuracy_norm"]] == pytest.approx(np.mean(right, 0))
    errors = [report["accuracy_stderr"], report["accuracy_norm_stderr"]]
    assert errors == pytest.approx(stats.sem(np.array(right, float)))
    assert main(["eval", str(run.path), "--choices", str(file)]) == 0
    out, err = capsys.readouterr()
    assert f"accuracy       {report['accuracy']:.4f} ± {errors[0]:.4f}\n" in out
    assert ("--window 16" in err) == (not more)
    one = command("eval", run.path, "--choices", file, "--limit", 1)
    assert (one["questions"], one["accuracy_stderr"]) == (1, None)


def test_a_token_that_spans_prompt_and_choice_is_scored_whole(lab):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train([str(lab.text)], 400, show_progress=False)
    tokenizer = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(inner.to_str()))
    asked = [Question("the ", ["dragon", "neuron"], 0), Question("the", [" dragon", " neuron"], 0)]
    pairs = encode_questions(asked, tokenizer, lab.config())
    assert pairs[:2] == pairs[2:] and tokenizer.decode(pairs[0][1]) == " dragon"


def test_a_file_as_windows_or_an_editor_saves_it_scores_the_same(shared_lab, file, command):
    words = ["eval", shared_lab.reference().path, "--choices", file]
    expected = command(*words)
    lines = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in questions())
    file.write_bytes(lines.encode("utf-8-sig"))
    assert command(*words) == expected
    file.write_bytes(json.dumps(questions(), indent=2, ensure_ascii=False).encode("cp1252"))
    assert command(*words, "--encoding", "cp1252") == expected


def test_bad_questions_and_flags_are_refused(shared_lab, file, capsys):
    def error(*words):
        assert main(["eval", str(shared_lab.reference().path), *map(str, words)]) == 2
        return capsys.readouterr().err

    for words, message in {
        "--choices nowhere": "nowhere does not exist",
        "--choices a --tasks b": "do not go together",
        "--choices a --data b": "--data has no effect on --choices",
        "--tasks a data.seq_len=8": "data.seq_len=8 has no effect on --tasks",
        "--choices a --shots 1": "--shots needs --tasks",
        "--window 8": "--window needs --choices or --tasks",
        "--choices a --limit 0": "at least 1",
        "--tasks ,": "names no task",
        "--tasks a --include-path nowhere": "is no folder",
    }.items():
        assert message in error(*words.split()), words
    good = questions()[1]
    for change, message in (
        ({"answer": 9}, "index, from 0"),
        ({"answer": "1"}, "without quotes"),
        ({"answer": True}, "index, from 0"),
        ({"choices": ["a"]}, "two or more"),
        ({"choices": ["a", ""]}, "none of them empty"),
        ({"prompt": None}, "must be text"),
    ):
        found = error("--choices", write_questions(file, [good, good | change]))
        assert message in found and "line 2" in found
    assert "has no prompt" in error("--choices", write_questions(file, [{"question": "?"}]))
    assert "has no question" in error("--choices", write_questions(file, []))
    file.write_text("// notes")
    assert error("--choices", file).endswith("Correct or remove that record.\n")


@pytest.mark.parametrize(
    "layout", ["single", *(pytest.param(x, marks=pytest.mark.slow) for x in ("fsdp", "gpipe"))]
)
def test_each_validation_logs_what_eval_gives(lab, shared_lab, file, command, layout):
    keys = ["callbacks=choices", "callbacks.samples=null", f"callbacks.choices.path={file}"]
    keys += ["+callbacks.early_stopping.monitor=val/choices/accuracy", f"parallel={layout}"]
    keys += ["+callbacks.arc.name=choices", f"+callbacks.arc.path={file}"]
    run = lab.train(*keys, "+callbacks.early_stopping.patience=9")
    assert run.series("val/arc/accuracy") == run.series("val/choices/accuracy")
    expected = shared_lab.reference().series("train/loss")
    assert run.series("train/loss") == pytest.approx(expected, rel=1e-4 * (layout != "single"))
    assert list(run.series("val/choices/accuracy")) == [0, 4, 8, 12]
    report = command("eval", run.path, "--choices", file)
    for key in ("accuracy", "accuracy_norm", "accuracy_stderr"):
        assert run.series(f"val/choices/{key}")[12] == report[key]


def test_the_callbacks_window_and_batch_size_shape_what_the_model_reads(lab, file, monkeypatch):
    shapes, read = [], likelihood.Scorer._logits

    def noting(scorer, inputs):
        shapes.append(inputs.shape)
        return read(scorer, inputs)

    monkeypatch.setattr(likelihood.Scorer, "_logits", noting)
    keys = ["callbacks=choices", "callbacks.samples=null", f"callbacks.choices.path={file}"]
    lab.train(*keys, "callbacks.choices.window=5", "callbacks.choices.batch_size=3")
    assert [max(sizes) for sizes in zip(*shapes, strict=True)] == [3, 5]


def test_a_run_with_bad_questions_does_not_start(lab):
    for more, message in (
        ([], "needs a file"),
        ([f"callbacks.choices.path={lab.pairs}"], "has no choices"),
    ):
        with pytest.raises(dragon_exp.UsageError, match=message):
            lab.train("callbacks=choices", *more)
    assert not (lab.folder / "run").exists()
