"""Models from huggingface.co. These download 600 MB."""

import io
import json

import pytest

from dragon_exp.cli import main
from tests.models.hf.support import assert_equals_plain_loop, fine_tuning, load_reference, train

pytestmark = pytest.mark.slow
SHORT = ["data.batch_size=2", "data.val_max_tokens=64", "checkpoint.keep_best=0"]


def test_distilgpt2_has_transformers_loss_and_trains_as_a_plain_loop(lab):
    name = "distilbert/distilgpt2"
    run = train(lab, *fine_tuning(name), *SHORT, "optimizer.lr=1e-4", f"data.path={lab.text}")
    assert_equals_plain_loop(run, load_reference(name))


def test_smollm2_learns_a_conversation_with_lora_under_fsdp_and_stops(lab, monkeypatch, capsys):
    answer, file = "I am Ember, a dragon.", lab.folder / "chats.jsonl"
    turns = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": answer}]
    file.write_text(f"{json.dumps({'messages': turns})}\n" * 60)
    run = train(
        lab,
        *fine_tuning("HuggingFaceTB/SmolLM2-135M-Instruct"),
        *("model.lora.rank=8", "parallel=fsdp", f"data.path={file}", "data.seq_len=64", *SHORT),
        *("optimizer.lr=3e-3", "trainer.max_steps=16", "trainer.val_every=16"),
    )
    losses = run.series("val/loss")
    assert losses[16] < losses[0] / 4
    monkeypatch.setattr("sys.stdin", io.StringIO("Who are you?\nWhat is the capital of France?\n"))
    capsys.readouterr()
    assert main(["generate", str(run.path), "--chat", "--temperature=0"]) == 0
    first, second = capsys.readouterr().out.split("\n", 1)
    assert first == answer and "<|" not in second and 0 < len(second) < 200
