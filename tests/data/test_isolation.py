"""data.isolate_documents, against running each document alone."""

import json
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp import GPT, Dragon, Mixer, UsageError
from dragon_exp.cli import main
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading import encoding
from dragon_exp.data.reading.corpus import open_corpora
from dragon_exp.data.reading.tokenizers import load_tokenizer
from dragon_exp.kernels import chunks
from tests.support import DEVICES, assert_same_result

ISOLATED = ("data.isolate_documents=true", "model.n_layer=2", "model.init_std=0.3")
SIZES = {"vocab_size": 11, "n_layer": 2, "n_embd": 8, "n_head": 2, "n_neurons": 16}
# Documents of one token, and starts on both sides of the edges of chunks of 5 and of 9 tokens.
EDGES = [[0, 1, 2, 9, 10, 17, 19, 20], [0, 4, 5, 8, 14, 20], [0, 20]]
ROTARY = [{}, {"decay": "learned", "shifted_heads": 1}, {"mixer": "gated", "shifted_heads": 1}]
ROTARY += [{"mixer": "delta", "shifted_heads": 1}]
OTHERS = [{"mixer": name} for name in ("rwkv8", "mamba1", "mamba2", "mamba3")]


class Mean(Mixer):
    def state_shapes(self):
        return {"state": {"head": 1, "token": 1, "embd": self.n_embd}}

    def token(self, state, x, v):
        return state[0], (0.9 * state[0] + v,)


class ChunkedMean(Mean):
    def chunk(self, state, x, v):
        outputs = []
        for each in v.split(1, -2):
            output, state = self.token(state, x, each)
            outputs.append(output)
        return torch.cat(outputs, -2), state


class Leaking(Dragon):
    def read(self, tokens):
        return super().read(tokens).cumsum(1)


def results(model, logits):
    gradients = torch.autograd.grad(logits.sin().sum(), model.parameters(), materialize_grads=True)
    return [logits, *gradients]


def assert_documents_run_alone(model, device="cpu", dtype=torch.float64, tolerance=1e-8):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    model, tokens = model.to(device, dtype), torch.randint(11, (3, 20), device=device)
    starts = torch.tensor([[t in edges[1:] for t in range(20)] for edges in EDGES], device=device)
    rows = zip(tokens, EDGES, strict=True)
    alone = [torch.cat([model(x[None, a:b]) for a, b in pairwise(e)], 1) for x, e in rows]
    expected, packed = results(model, torch.cat(alone)), [model(tokens, starts=starts)]
    if isinstance(model, Dragon):
        state, parts = model.initial_state(3), []
        for a, b in pairwise([0, 9, 10, 20]):
            logits, state = model.advance(tokens[:, a:b], state, starts=starts[:, a:b])
            parts.append(logits)
        packed.append(torch.cat(parts, 1))
    for logits in packed:
        for ours, theirs in zip(results(model, logits), expected, strict=True):
            assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("executor", ["recurrent", "autograd", "dense"])
@pytest.mark.parametrize("options", [*ROTARY, *OTHERS, {"mixer": Mean}], ids=str)
def test_each_mixer_forgets_at_a_start(options, executor):
    model = Dragon(**SIZES, **options, executor=executor)
    model.mixer.chunk_size = 5
    assert_documents_run_alone(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", ROTARY, ids=str)
def test_the_fast_executors_forget_at_a_start(options, device, monkeypatch):
    model = Dragon(**SIZES, **options)
    monkeypatch.setattr(chunks, "chunk_count", lambda length, *_: -(-length // 8))
    assert model.executor_on(torch.device(device))[0] == {"cpu": "chunked", "cuda": "fused"}[device]
    assert_documents_run_alone(model, *([] if device == "cpu" else [device, torch.float32, 2e-3]))


def test_the_gpt_masks_across_a_start():
    assert_documents_run_alone(GPT(**SIZES))


def read(path, **keys):
    config = TextConfig(path=str(path), isolate_documents=True, **keys)
    corpus = open_corpora(config, load_tokenizer(config.tokenizer))[0]
    assert not corpus.learned[corpus.starts].any()
    return [
        part.tolist()
        for part in np.split(corpus.tokens, np.flatnonzero(corpus.starts))
        if len(part)
    ]


def test_a_document_is_a_record_or_a_file_with_its_separator(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK", 300)
    long = "word " * 600
    records = [{"text": "a\n\nb"}, {"text": ""}, {"text": long}, {"input_ids": [7, 8]}]
    records.append({"prompt": "p", "completion": "c"})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "b.txt").write_text("file")
    documents = [b"a\n\nb|", long.encode(), b"\7\10|", b"pc|", b"file"]
    assert [*map(bytes, read(tmp_path, separator="|"))] == documents


def test_a_special_separator_ends_documents_in_text_and_in_token_files(tmp_path):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(["a b"], 257, show_progress=False, special_tokens=["<end>"])
    made.save(name := str(tmp_path / "bpe.json"))
    (tmp_path / "a.txt").write_text("ab<end>c<end><end>d")
    expected = [made.encode(text).ids for text in ("ab<end>", "c<end>", "<end>", "d")]
    for part, tokens in {"1": expected[0], "2": expected[1][:1], "3": [0, 0, *expected[3]]}.items():
        np.array(tokens, "<u2").tofile(tmp_path / f"{part}.bin")
    for path in ("a.txt", "*.bin"):
        assert read(tmp_path / path, tokenizer=name, separator="<end>") == expected


def test_a_runs_loss_is_that_of_each_document_alone(shared_lab, command):
    run = shared_lab.reference(*ISOLATED)
    model, pieces = dragon_exp.load(run.path).model, []
    pairs = [json.loads(line) for line in shared_lab.pairs.read_text().splitlines()]
    for index, pair in enumerate(pairs):
        completion = pair["completion"] + "\n\n" * (index < len(pairs) - 1)
        pieces += [(index, byte, False) for byte in pair["prompt"].encode()]
        pieces += [(index, byte, True) for byte in completion.encode()]
    held_out, losses = torch.tensor(pieces[int(0.9 * len(pieces)) :][:166]), []
    for window in (held_out[at : at + 17] for at in range(0, 165, 16)):
        for document in window[:, 0].unique():
            _, tokens, learned = window[window[:, 0] == document].T
            if len(tokens) > 1:
                each = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")
                losses += each[learned[1:] == 1].tolist()
    assert run.series("val/loss")[12] == pytest.approx(np.mean(losses), rel=1e-5)
    assert command("eval", run.path)["val/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    seeing = command("eval", run.path, "data.isolate_documents=false")["val/loss"]
    assert seeing != pytest.approx(np.mean(losses), rel=3e-4)
    assert main(["eval", str(run.path), "--by-position"]) == 2
    assert command("plan", *shared_lab.overrides(*ISOLATED, name="planned"))["memory"]


@pytest.mark.parametrize(
    ("experiment", "execution"),
    [
        ("", "parallel=gpipe data.micro_batch_size=2 memory.recompute_every=1"),
        ("", "memory.recompute_every=1 memory.lean=true trainer.capture=true callbacks=neurons"),
        ("task=lm_stream task.stretch=4 task.chunk=8", "model.executor=recurrent"),
    ],
)
def test_execution_keys_keep_the_result(lab, shared_lab, experiment, execution):
    keys = [*ISOLATED, *experiment.split()]
    assert_same_result(lab.train(*keys, *execution.split()), shared_lab.reference(*keys))


def test_a_stream_forgets_at_a_start(lab):
    """With documents of one window each, carried state changes nothing."""
    file = lab.folder / "even.jsonl"
    file.write_text("".join(json.dumps({"text": f"{n**7:014}"[-14:]}) + "\n" for n in range(60)))
    keys = [*ISOLATED, f"data.path={file}", f"data.val_path={lab.folder / 'val.jsonl'}"]
    (lab.folder / "val.jsonl").write_text("".join(file.read_text().splitlines(True)[-8:]))
    keys += ["optimizer.lr=0", "trainer.max_steps=1"]
    streamed = lab.train(*keys, "task=lm_stream", "task.stretch=4", name="streamed")
    assert streamed.series("val/loss") == pytest.approx(lab.train(*keys).series("val/loss"), 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=custom model._target_=tests.own_code.Bigram", "Bigram.forward has none"),
        (f"+model._target_={__name__}.Leaking", "in Leaking, a document sees the one before it"),
        (f"model.mixer={{_target_:{__name__}.ChunkedMean}}", "chunk of ChunkedMean has no arg"),
        ("task=custom task._target_=tests.own_code.Bigram", "would ignore data.isolate_documents"),
    ],
)
def test_refusals(lab, overrides, message):
    with pytest.raises(UsageError, match=message):
        lab.train("data.isolate_documents=true", *overrides.split())


def test_one_document_gets_a_warning(lab, command):
    report = command("prepare", *lab.overrides(*ISOLATED, f"data.path={lab.text}"))
    assert "is one document" in report["warnings"][0]
