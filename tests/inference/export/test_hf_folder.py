import io
import json
import re
import shutil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils, pipeline

import dragon_exp
from dragon_exp.config.custom import CustomData
from dragon_exp.data.reading.tokenizers import SentencePieceTokenizer
from dragon_exp.inference.export import export as write_export
from dragon_exp.inference.export.hf_tokenizer import write_tokenizer
from dragon_exp.runs.stored import find_stored
from tests.data.reading.samples import LINES, sentencepiece_model
from tests.inference.export.support import LIVELY, PROMPT, export, exported, refusal, run_of
from tests.models.hf import support as hf
from tests.support import ROOT

PROMPTS = [PROMPT, "a", "hatch"]


@pytest.fixture(scope="module", autouse=True)
def modules_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("hf")))
        yield


@pytest.fixture(scope="module")
def folder(export_lab):
    return exported(export_lab, "stock", "hf")


@pytest.fixture(scope="module")
def of_bytes(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def load(folder):
    kinds = AutoModelForCausalLM, AutoTokenizer
    return [kind.from_pretrained(folder, trust_remote_code=True) for kind in kinds]


def test_the_model_file_has_the_text_of_the_layer_and_no_kernels(folder):
    source = (ROOT / "dragon_exp/models/dragon/model.py").read_text(encoding="utf-8")
    text = (folder / "modeling_dragon_exp.py").read_text(encoding="utf-8")
    assert source[source.index("class Dragon") :] in text
    assert not re.search(r"^ *(import|from) (triton|dragon_exp|hydra|lightning)", text, re.M)


def test_generate_reads_each_token_once_and_can_go_on_from_its_cache(folder, monkeypatch):
    model, tokenizer = load(folder)
    prompt, read, advance = (
        tokenizer(PROMPT, return_tensors="pt").input_ids,
        [],
        model.model.advance,
    )
    monkeypatch.setattr(
        model.model, "advance", lambda x, state: read.append(x.shape[1]) or advance(x, state)
    )
    greedy = {"do_sample": False, "max_new_tokens": 4}
    first = model.generate(prompt, **greedy, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, prompt], 1)
    second = model.generate(longer, **greedy, cache=first.cache)
    assert read == [prompt.shape[1], 1, 1, 1, prompt.shape[1] + 1, 1, 1, 1]
    assert second.equal(model.generate(longer, **greedy, use_cache=False))
    beams = greedy | {"num_beams": 3, "num_return_sequences": 3}
    assert model.generate(prompt, **beams).equal(model.generate(prompt, **beams, use_cache=False))


@pytest.mark.parametrize("case", ["options", "gpt"])
def test_each_row_of_a_padded_batch_gives_what_it_would_alone(export_lab, case):
    model, tokenizer = load(exported(export_lab, case, "hf"))
    options = {"do_sample": False, "max_new_tokens": 5}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def logits(prompts):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return torch.stack(model.generate(**inputs, **options).logits, 1)

    alone = torch.cat([logits([prompt]) for prompt in PROMPTS])
    torch.testing.assert_close(logits(PROMPTS), alone, rtol=0, atol=1e-4)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="right")
    with pytest.raises(ValueError, match="padding_side to left"):
        model.generate(**inputs, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "case",
    ["options", *(pytest.param(x, marks=pytest.mark.slow) for x in ("learned", "mamba2", "gpt"))],
)
def test_it_loads_in_a_narrow_dtype_and_keeps_its_state_wide(export_lab, case, dtype):
    folder, tokens = exported(export_lab, case, "hf"), torch.tensor([list(PROMPT.encode())])
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=dtype)
    output, ours = model(tokens, use_cache=True), dragon_exp.load(folder).model
    expected = ours(tokens)
    for weight in ours.parameters():
        weight.data.copy_(weight.to(dtype))
    with torch.autocast("cpu", dtype):
        usual_error = (ours(tokens) - expected).norm()
    most = 0.1 if (case, dtype) == ("learned", torch.bfloat16) else 0.05  # that one errs by 7%
    assert model.get_input_embeddings().weight.dtype == dtype
    assert (output.logits - expected).norm() < min(2 * usual_error, most * expected.norm())
    assert case == "gpt" or {x.dtype for x in output.cache.state.layers} == {torch.float32}


def test_a_pipeline_writes_the_same_text(export_lab, folder):
    writer = pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu")
    (written,) = writer(PROMPT, do_sample=False, max_new_tokens=8, return_full_text=False)
    expected = dragon_exp.load(folder).generate(PROMPT, 8, temperature=0)
    assert written["generated_text"].rstrip("\ufffd") == expected.rstrip("\ufffd")


def test_it_trains_in_transformers_and_comes_back(folder, tmp_path):
    model, tokenizer = load(folder)
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    output = model(tokens, labels=tokens)
    expected = torch.nn.functional.cross_entropy(output.logits[0, :-1], tokens[0, 1:])
    torch.testing.assert_close(output.loss, expected)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.save_pretrained(tmp_path)
    with pytest.raises(dragon_exp.UsageError, match=r"no dragon_exp\.json"):
        dragon_exp.load(tmp_path)
    shutil.copy(folder / "dragon_exp.json", tmp_path)
    logits = dragon_exp.load(tmp_path).model(tokens)
    torch.testing.assert_close(logits, model(tokens).logits, rtol=0, atol=1e-4)
    assert not logits.allclose(output.logits, atol=1e-2)


def test_the_folder_is_a_source_for_eval_generate_and_init_from(export_lab, folder, lab, command):
    run = run_of(export_lab, "stock")
    assert command("eval", folder)["val/loss"] == command("eval", run.path)["val/loss"]
    assert command("generate", folder) == command("generate", run.path)
    more = [f"run.init_from={folder}", f"data.path={lab.text}", "trainer.max_steps=1"]
    later = lab.train(*more, "model.n_layer=2")
    assert later.series("val/loss")[0] == pytest.approx(run.series("val/loss")[12], rel=1e-6)


def test_the_card_has_the_results_and_an_example_that_runs(export_lab, folder, monkeypatch, capsys):
    card, run = (folder / "README.md").read_text(encoding="utf-8"), run_of(export_lab, "stock")
    assert f"| `val/loss` | {run.series('val/loss')[12]:.6g} | 12 |" in card
    assert "model.n_neurons: 64" in card and str(export_lab.corpora) not in card
    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec(re.findall(r"```python\n(.*?)```", card, re.S)[0], {})
    assert capsys.readouterr().out.startswith("The ")


@given(text=st.text(st.characters(codec="utf-8")))
@example(text="a\x00 Ā\r\n .")
def test_the_tokenizer_of_bytes(of_bytes, text):
    assert of_bytes.encode(text) == list(text.encode())
    assert of_bytes.decode(list(text.encode())) == text


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_keeps_its_tokens(tmp_path, kind):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=45, minloglevel=2
    )
    ours = SentencePieceTokenizer(sentencepiece_model() if kind == "bpe" else model.getvalue())
    ours = ours.with_template(None, ["<|new|>"])
    write_tokenizer(tmp_path, ours, None, [], is_pretrained=False)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in (*LINES[:20], " two  é\n", "</s>x <|new|> ﬁ ", "龍龍"):
        assert theirs.encode(text) == ours.encode(text)
    assert theirs.decode(ours.encode(LINES[0])) == ours.decode(ours.encode(LINES[0]))


def test_the_tokenizer_keeps_its_template_and_its_end_of_turn(lab):
    messages = [{"role": "user", "content": "two  é"}, {"role": "assistant", "content": "yes"}]
    (data := lab.folder / "chat.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 40)
    (template := lab.folder / "chat.jinja").write_text(hf.TEMPLATE)
    keys = [f"data.path={data}", f"data.chat_template={template}", "data.val_max_tokens=99"]
    run = lab.train(*LIVELY, *keys, "data.tokenizer=bpe", "data.vocab_size=270")
    folder, ours = export(run.path, lab.folder / "out", "hf"), dragon_exp.load(run.path).tokenizer
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    text = theirs.apply_chat_template(messages, tokenize=False)
    assert text == "<|start|>user\ntwo  é<|stop|>\n<|start|>assistant\nyes<|stop|>\n"
    assert theirs.encode(text) == ours.encode(text) and theirs.decode(ours.encode(text)) == text
    ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert theirs.eos_token == "<|stop|>" and ends[0] == theirs.eos_token_id
    assert dragon_exp.load(folder).tokenizer.definition == ours.definition


def test_a_library_model_comes_out_as_itself_with_its_adapters_merged(lab, command):
    base = hf.save_model(lab.folder / "base", lab.text)
    run = hf.train(lab, *hf.fine_tuning(base), "model.lora.rank=2", "optimizer.lr=0.1")
    folder, trained = export(run.path, lab.folder / "out", "hf"), dragon_exp.load(run.path)
    tokens = torch.tensor([trained.tokenizer.encode(PROMPT)])
    before = hf.load_reference(base)(tokens).logits
    shutil.rmtree(base)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), load(folder)[1]
    assert type(model).__name__ == "LlamaForCausalLM" and not [*folder.glob("*.py")]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tokenizer.chat_template == hf.TEMPLATE and tokenizer.eos_token == "<|stop|>"
    assert tokenizer(PROMPT, return_tensors="pt").input_ids.equal(tokens)
    torch.testing.assert_close(model(tokens).logits, trained.model(tokens), rtol=0, atol=1e-4)
    assert not before.allclose(trained.model(tokens), atol=1e-2)
    loss = run.series("val/loss")[4]
    assert command("eval", folder)["val/loss"] == pytest.approx(loss, rel=1e-5)
    later = hf.train(lab, f"run.init_from={folder}", "trainer.max_steps=1", name="later")
    assert later.series("val/loss")[0] == pytest.approx(loss, rel=1e-5)


def test_force_replaces_only_the_files_of_an_export(export_lab, folder, tmp_path, capsys):
    out, source = tmp_path / "out", run_of(export_lab, "gpt").path
    words = ["export", source, "--format", "hf", "--out"]
    shutil.copytree(folder, out)
    header = json.loads((out / "dragon_exp.json").read_text())
    (out / "dragon_exp.json").write_text(json.dumps(header | {"files": ["old", "../mine"]}))
    for file in (out / "old", out / "LICENSE", tmp_path / "mine"):
        file.touch()
    assert "--force" in refusal(capsys, *words, out)
    assert "did not write" in refusal(capsys, *words, tmp_path, "--force")
    assert "is a file" in refusal(capsys, *words, tmp_path / "mine", "--force")
    export(source, out, "hf", "--force")
    found, expected = ({file.name for file in each.iterdir()} for each in (out, folder))
    assert found == expected | {"LICENSE"} and (tmp_path / "mine").exists()
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert type(dragon_exp.load(out).model) is dragon_exp.GPT


def test_a_model_that_reads_no_text_is_refused(folder, tmp_path):
    stored = find_stored(folder)
    stored.config.data = CustomData()
    for kind in ("hf", "onnx"):
        with pytest.raises(dragon_exp.UsageError, match="needs a model of text"):
            write_export(stored, tmp_path / "out", kind, overwrite=False)


@pytest.mark.slow
def test_a_module_of_ones_own_exports(lab, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "language_model")
    run = hf.train(
        lab,
        "model=custom",
        "model._target_=gated_conv.GatedConv",
        "+model.width=8",
        "+model.depth=1",
        "+model.kernel=3",
    )
    model, _ = load(export(run.path, lab.folder / "out", "hf", "--trust-code"))
    tokens, trained = torch.tensor([list(b"dragon")]), dragon_exp.load(run.path, trust_code=True)
    torch.testing.assert_close(model(tokens).logits, trained.model(tokens))


def test_a_damaged_folder_is_named(folder, tmp_path, capsys):
    out = shutil.copytree(folder, tmp_path / "out")
    (out / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors is missing or damaged" in refusal(capsys, "generate", out)
    (out / "dragon_exp.json").write_text("[")
    assert "dragon_exp.json is damaged" in refusal(capsys, "eval", out)


def test_own_code_needs_trust_and_must_survive_the_copy(lab, monkeypatch, capsys):
    (lab.folder / "scale.txt").write_text("2")
    (lab.folder / "reads_a_file.py").write_text(
        "from pathlib import Path\nimport dragon_exp\n"
        "class Scaled(dragon_exp.Dragon):\n"
        "    def write(self, v):\n"
        "        return super().write(v) * float(Path(__file__).with_name('scale.txt').read_text())"
    )
    monkeypatch.syspath_prepend(lab.folder)
    run, out = lab.train(*LIVELY, "model._target_=reads_a_file.Scaled"), lab.folder / "out"
    words = ["export", run.path, "--format", "hf", "--out", out]
    assert "--trust-code" in refusal(capsys, *words)
    assert "The copy of Scaled's code" in refusal(capsys, *words, "--trust-code")
    assert not out.exists()
