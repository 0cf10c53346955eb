"""Bad input exits with 2 and a short message that names the cause, and leaves no run folder."""

import re

import pytest

from dragon_exp.cli import main

FILES = {
    "empty.txt": b"",
    "short.txt": b"too short",
    "latin.txt": "déjà vu ".encode("cp1252") * 50,
    "utf16.txt": "no byte-order mark ".encode("utf-16-le") * 50,
    "broken.jsonl": b'{"text": "a"}\n\n{"text": \n',
    "array.jsonl": b'[\n{"text": "a"}\n',
    "fields.jsonl": b'{"body": "a"}\n',
    "list.jsonl": b'{"text": [1]}\n',
    "prompts.jsonl": b'{"prompt": "' + b"a" * 500 + b'", "completion": ""}\n',
    "cut.txt.gz": b"\x1f\x8b\x08\x00",
    "odd.bin": b"\0" * 501,
    "list.yaml": b"- seed=1",
    "gpt2.bin": b"\x50\xc4" * 500,
}
CASES = {
    "optimizer.lrr=1": r"no key optimizer.lrr. Did you mean optimizer.lr\?",
    "modle=gpt_tiny": r"Did you mean model\?",
    "+trainer.max_step=1": r"Did you mean trainer.max_steps\?",
    "parallel=fdsp": r"Did you mean fsdp\?",
    "trainer.precision=bf61": r"Did you mean bf16\?",
    "trainer.accelerator=gpu": r"Did you mean cuda\?",
    "trainer.precision=16": r"Did you mean fp16\?",
    "model.quant=int8": "such as model.quant.weights",
    "data=my_texts/": "write data.path=my_texts/",
    "data=short.txt": "write data.path=short.txt",
    "mine.yaml": "write -cn mine.yaml",
    "-cn list.yaml": "list.yaml is a list",
    "-m -cn pretrain_finetune": "is a bundle. .* dragon_exp bundle .*pretrain_finetune.yaml",
    "-m -cn wandb_agent": "wandb sweep .*wandb_agent.yaml",
    "groups.embed.freeze_untill=3": r"Did you mean groups.embed.freeze_until\?",
    "trainer.max_steps=many": "trainer.max_steps must be a whole number, not 'many'",
    "trainer.max_steps=true": "must be a whole number",
    "trainer.max_steps=2.5": "must be a whole number",
    "parallel.devices=some": "must be auto or a whole number",
    "optimizer.lr=nan": "must be a finite number",
    "optimizer.lr=-1": "optimizer.lr must be at least 0",
    "optimizer.betas=[0.9]": "a list of 2 values",
    "optimizer.clip_value=1": "both set",
    "model.n_neurons=70": r"model.n_neurons \(70\) must be a multiple of 4, which is twice",
    "data.micro_batch_size=3": r"must be a multiple of data.micro_batch_size \(3\)",
    "parallel=ddp parallel.devices=3": r"data.batch_size \(8\) must be a multiple",
    "parallel.devices=2": "use parallel=ddp",
    "parallel=ddp parallel.num_nodes=2": "needs a launcher",
    "parallel=fsdp parallel.zero_stage=3": "only to deepspeed_zero",
    "parallel=hybrid parallel.bucket_cap_mb=1": "needs parallel.data_parallel=ddp",
    "model=gpt_tiny model.executor=dense": "only to dragon",
    "model.executor=fused": "needs Triton and an NVIDIA GPU",
    "model=gpt_tiny memory=lean": "memory.recompute_every",
    "model.decay_slopes=[1,2]": "needs model.decay",
    "groups.embedd.freeze_until=3": r"matches no parameter. Did you mean embed\? .* decoder",
    "groups.a.match=re:(": "not a regular expression",
    "groups.all.match=* groups.all.freeze_from=5": "No parameter is trainable at step 5",
    "groups.embed.freeze_from=5 groups.embed.freeze_until=5": "must be above",
    "trainer.max_time=soon": "not a duration",
    "run.init_from=nowhere": "run.init_from: nowhere does not exist",
    "run.init_from=short.txt": "not a file that `export` wrote",
    "data.path=nowhere.txt": "nowhere.txt does not exist",
    "data.path=empty.txt": "empty.txt is empty",
    "data.path=short.txt": "too short: 8 tokens .* data.seq_len",
    "data.path=latin.txt": "latin.txt is not utf-8-sig text .* data.encoding",
    "data.path=utf16.txt": "looks like UTF-16. Set data.encoding=utf-16-le",
    "data.encoding=rot13": "not a text encoding",
    "data.path=broken.jsonl": "broken.jsonl, line 3",
    "data.path=array.jsonl": "ends inside its array",
    "data.path=fields.jsonl": r"\['body'\]. Set data.text_field",
    "data.path=list.jsonl": "line 1: 'text' must be text",
    "data.path=prompts.jsonl": "only prompts",
    "data.path=cut.txt.gz": "Cannot read .*cut.txt.gz",
    "data.path=odd.bin": "odd size",
    "data.path=gpt2.bin": "token 50256, .* openai-community/gpt2",
    "data.val_path=empty.txt": "no token to predict",
    "data.tokenizer=missing.json": "Cannot load data.tokenizer",
    "data.cache_dir=short.txt": "Set data.cache_dir",
    "run.root=short.txt": "Cannot write",
    "--epochs": "unrecognized arguments",
}


@pytest.mark.parametrize("case", CASES)
def test_bad_training_input(lab, case, capsys, monkeypatch):
    monkeypatch.chdir(lab.folder)
    for name, content in FILES.items():
        (lab.folder / name).write_bytes(content)
    assert main(lab.overrides(*case.split())) == 2
    message = capsys.readouterr().err
    assert re.search(CASES[case], message) and len(message) < 500
    assert {file.name for file in lab.folder.iterdir()} == FILES.keys()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("genrate x", "Did you mean generate?"),
        ("eval nowhere", "does not exist"),
        ("eval {run}/..", "holds several runs. Name one, such as"),
        ("bundle lr_grid", "is a sweep or a config, not a bundle"),
        ("eval {run} --data nowhere", "--data=nowhere does not exist"),
        ("generate {run} --top-p 2", "top-p must be"),
        ("generate {run} --temperature nan", "temperature must be"),
        ("generate {run} --stop=", "stop is empty"),
        ("generate {run} --system=x", "needs --chat"),
        ("generate {run} --chat --samples=2", "one answer a turn"),
        ("generate {run} --batch-size=2", "needs --prompts"),
        ("generate {run} --prompts=absent.txt", "is not a file"),
        ("export {run} --out {run}/spec.json", "--force"),
        ("export {run}", "--out"),
    ],
)
def test_bad_input_to_other_commands(shared_lab, command, message, capsys):
    run = shared_lab.reference().path
    assert main([word.format(run=run) for word in command.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_runs_name_is_pointed_to_its_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs" / "first").mkdir(parents=True)
    assert main(["generate", "first"]) == 2
    assert "Did you mean outputs/first?" in capsys.readouterr().err


def test_a_run_that_made_its_model_worse_says_so(lab, shared_lab, capsys):
    source = f"run.init_from={shared_lab.reference().path}"
    for rate, is_worse in (("1", True), ("1e-3", False)):
        assert main(lab.overrides(source, f"optimizer.lr={rate}", name=rate)) == 0
        assert ("as good as the first" in capsys.readouterr().err) == is_worse
