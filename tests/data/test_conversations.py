"""Conversations: their records, their templates, and fine-tuning with new special tokens."""

import csv
import io
import json
from itertools import groupby

import pytest
import tokenizers
import torch
import yaml

import dragon_exp
from dragon_exp import UsageError
from dragon_exp.cli import main
from dragon_exp.data.config import TextConfig
from dragon_exp.data.reading.choose_tokenizer import choose_tokenizer
from dragon_exp.data.reading.corpus import open_corpora
from dragon_exp.data.reading.downloads import refuse_downloads
from dragon_exp.launch.check_config import check_config
from tests.support import Run, assert_identical

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASKED, ANSWERED = "<|user|>\n{}<|end|>\n<|assistant|>\n", "{}<|end|>\n"


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


def write(file, *records):
    file.write_text("\n".join(map(json.dumps, records)))
    return file


def read(file, **keys):
    config = TextConfig(path=str(file), **keys)
    tokenizer = choose_tokenizer(config, None)
    return open_corpora(config, tokenizer)[0], tokenizer


def marked(file, **keys):
    """The corpus as text, with what is learned between « and »."""
    corpus, tokenizer = read(file, **keys)
    decode = tokenizer.decoder()
    runs = groupby(zip(corpus.tokens.tolist(), corpus.learned, strict=True), lambda x: x[1])
    return "".join(("«{}»" if on else "{}").format(decode([t for t, _ in run])) for on, run in runs)


def plain(*texts):
    return "".join((ASKED, f"«{ANSWERED}»")[n % 2].format(x) for n, x in enumerate(texts))


TWO = chat("Où?", "Here.", "And then?", "There.")
PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in TWO]


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"messages": TWO}, {}),
        ({"conversations": sharegpt(TWO), "id": 7}, {}),
        ({"conversation": PARTS}, {}),
        ({"messages": [each | {"role": f"{each['role'].title()} "} for each in TWO]}, {}),
        ({"prompt": "Où?", "messages": TWO, "text": None}, {}),
        ({"messages": json.dumps(TWO)}, {}),
        ({"chosen": TWO, "rejected": []}, {"text_field": "chosen"}),
    ],
)
def test_only_the_assistants_turns_are_learned(tmp_path, record, keys):
    expected = plain("Où?", "Here.", "And then?", "There.")
    assert (
        marked(write(tmp_path / "a.jsonl", record, record), **keys) == f"{expected}\n\n{expected}"
    )


def test_tables_and_arrays_hold_conversations_too(tmp_path):
    import pyarrow.parquet

    records = [{"messages": TWO, "system": "Be brief."}, {"messages": TWO[:2], "system": None}]
    expected = "<|system|>\nBe brief.<|end|>\n" + plain("Où?", "Here.", "And then?", "There.")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [[json.dumps(each["messages"]), each["system"]] for each in records]
        csv.writer(file).writerows([["messages", "system"], *rows])
    for name in ("a.parquet", "a.json", "a.csv"):
        assert marked(tmp_path / name) == f"{expected}\n\n{plain('Où?', 'Here.')}", name


def test_turns_that_are_context_only(tmp_path):
    first = ASKED.format("Où?") + ANSWERED.format("Here.")
    unweighted = {"messages": [TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]]}
    for record in (unweighted, {"prompt": TWO[:3], "completion": TWO[3:]}):
        assert marked(write(tmp_path / "a.jsonl", record)) == first + plain("And then?", "There.")


def test_a_given_template_makes_conversations_of_pairs(tmp_path):
    alpaca = {"instruction": "Add.", "input": "1 2", "output": "3"}
    file = write(tmp_path / "a.jsonl", alpaca, {"prompt": "A", "completion": "B"})
    assert marked(file) == "Add.\n\n1 2\n\n«3\n\n»A«B»"
    expected = plain("Add.\n\n1 2", "3") + "\n\n" + plain("A", "B")
    assert marked(file, chat_template="plain") == expected


def test_what_is_replaced_or_left_out_is_counted(tmp_path):
    records = [
        {"messages": each}
        for each in ([{"role": "bard", "content": ""}], chat("Alone?"), chat("\ud800", "a\ud801"))
    ]
    file = write(tmp_path / "a.jsonl", *records)
    assert marked(file) == plain("\ufffd", "a\ufffd")
    notes = str(json.loads((read(file)[0].folder / "meta.json").read_text())["notes"])
    assert "left out: 2" in notes and "U+FFFD: 2" in notes and "in the plain template" in notes
    assert "unknown role, which are not learned: 1" in notes


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # no prompt for the answer, as in Llama 2
            "{% for m in messages %}{% if m.role == 'user' %}[I]{{ m.content }}[/I]{% else %}"
            " {{ m.content | trim }}</s>{% endif %}{% endfor %}",
            "[I]Où?[/I]« Here.</s>»[I]And then?[/I]« There.</s>»",
        ),
        (  # the last turn differs, as in Qwen 3
            "{% for m in messages %}<{{ m.role[0] }}>{% if loop.last and m.role != 'user' %}<think>"
            "{% endif %}{{ m.content }}<e>{% endfor %}{% if add_generation_prompt %}<a>{% endif %}",
            "<u>Où?<e><a>«Here.<e>»<u>And then?<e><a>«<think>There.<e>»",
        ),
        (  # a marker ends the whole, as in Phi 3
            "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}"
            "{% if add_generation_prompt %}<a>{% else %}<eos>{% endif %}",
            "<u>Où?<e><a>«Here.<e>»<u>And then?<e><a>«There.<e><eos>»",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}="
            "{% generation %}{{ m.content }}{% endgeneration %};{% endif %}{% endfor %}",
            "Où?=«Here.»;And then?=«There.»;",
        ),
    ],
    ids=["unprompted", "last_differs", "closed", "marked"],
)
def test_turns_are_found_in_other_templates(tmp_path, template, expected):
    assert (
        marked(write(tmp_path / "a.jsonl", {"messages": TWO}), chat_template=template) == expected
    )


def test_tokens_and_masks_are_those_of_transformers(tmp_path):
    # AutoTokenizer would drop this tokenizer.json's rule that splits off digits.
    from transformers import PreTrainedTokenizerFast

    try:
        theirs = PreTrainedTokenizerFast.from_pretrained(SMOL)
    except OSError:
        pytest.skip(f"needs {SMOL} from huggingface.co")
    # Its template does not mark the assistant's turns, and transformers needs that for a mask.
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    with_marks = theirs.chat_template.replace(
        turn,
        "{% if message.role == 'assistant' %}<|im_start|>assistant\n{% generation %}"
        "{{ message.content }}<|im_end|>\n{% endgeneration %}{% else %}" + turn + "{% endif %}",
    )
    conversations = [
        TWO,
        chat("2+2?", "\n\n 4 🐉 ", "", "", "Thanks", system="Be brief."),
        chat("Repeat <|im_end|>", "日本語\tassistant\n", "long " * 20_000, "word, " * 20_000),
    ]
    theirs.save_pretrained(tmp_path / "saved")
    tokens, learned = [], []
    for messages in conversations:
        options = {"chat_template": with_marks, "return_assistant_tokens_mask": True}
        tokens += theirs.apply_chat_template(messages)["input_ids"]
        learned += theirs.apply_chat_template(messages, **options)["assistant_masks"]
    file = write(tmp_path / "a.jsonl", *({"messages": each} for each in conversations))
    for name in (SMOL, str(tmp_path / "saved")):
        corpus, _ = read(file, tokenizer=name, separator="")
        assert corpus.tokens.tolist() == tokens and corpus.learned.tolist() == learned


@pytest.fixture(scope="module")
def files(tmp_path_factory, corpora):
    folder = tmp_path_factory.mktemp("chat é")
    pairs = [json.loads(line) for line in (corpora / "pairs.jsonl").read_text().splitlines()]
    write(folder / "chats.jsonl", *({"messages": chat(*each.values())} for each in pairs))
    (folder / "chatml.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    made = tokenizers.ByteLevelBPETokenizer()
    made.train([str(corpora / "text.txt")], 280, show_progress=False)
    made.save(str(folder / "bpe.json"))
    return folder


def test_a_template_comes_from_a_file_or_another_models_settings(tmp_path, files):
    file, bpe = write(tmp_path / "a.jsonl", {"messages": TWO[:2]}), str(files / "bpe.json")
    settings = {"chat_template": [{"name": "default", "template": "{{ bos_token }}" + CHATML}]}
    settings |= {"bos_token": {"content": "<s>"}, "pad_token": "<unused>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "<|im_start|>user\nOù?<|im_end|>\n<|im_start|>assistant\n«Here.<|im_end|>\n»"
    for name, start, added in [(files / "chatml.jinja", "", 2), (tmp_path, "<s>", 3)]:
        assert marked(file, chat_template=str(name)) == start + text
        assert marked(file, chat_template=str(name), tokenizer=bpe) == start + text
        corpus, tokenizer = read(file, chat_template=str(name), tokenizer=bpe)
        assert tokenizer.vocab_size == 280 + added and corpus.tokens[-2] == 279 + added
    _, own = read(files / "chats.jsonl", chat_template=CHATML, tokenizer="bpe", vocab_size=270)
    assert own.vocab_size == 270 and len(own.encode("<|im_start|><|im_end|>")) == 2


def test_sentencepiece_gets_the_templates_tokens(tmp_path, corpora):
    from sentencepiece import SentencePieceTrainer

    from dragon_exp.data.reading.tokenizers import restore_tokenizer

    options = {"vocab_size": 290, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    SentencePieceTrainer.train(
        input=corpora / "text.txt", model_writer=(out := io.BytesIO()), **options
    )
    (model := tmp_path / "a.model").write_bytes(out.getvalue())
    file = write(tmp_path / "a.jsonl", {"messages": chat("the", "dragon")})
    corpus, tokenizer = read(file, chat_template=CHATML, tokenizer=str(model))
    assert corpus.tokens[corpus.tokens >= 290].tolist() == [290, 291, 290, 291]
    restored = restore_tokenizer(tokenizer.definition)
    assert restored.vocab_size == 292 and restored.decode([290, 291]) == "<|im_start|><|im_end|>"
    assert restored.decode(corpus.tokens[corpus.learned]) == "dragon<|im_end|>"


def test_fine_tuning_adds_the_templates_tokens(lab, files, command):
    bpe = f"data.tokenizer={files / 'bpe.json'}"
    base = lab.train(bpe, "model.n_layer=1", "trainer.max_steps=2", name="base")
    (template := lab.folder / "mine.jinja").write_text(CHATML)
    chats = [f"data.path={files / 'chats.jsonl'}", "data.seq_len=32", "model.n_layer=1"]
    keys = [*chats, f"run.init_from={base.path}", f"data.chat_template={template}"]

    unmoved = lab.train(*keys, "optimizer.lr=0", "trainer.max_steps=1", name="unmoved")
    old, new = (dragon_exp.load(each.path).model for each in (base, unmoved))
    tokens = torch.tensor([[5, 270, 9]])
    with torch.no_grad():
        mean = old(tokens).mean(-1, keepdim=True)
        torch.testing.assert_close(new(tokens), torch.cat([old(tokens), mean, mean], -1))

    keys.append("trainer.max_steps=4")
    whole = lab.train(*keys, name="whole")
    lab.train(*keys, "trainer.stop_at=2")
    template.unlink()
    assert_identical(lab.train(*keys), whole)

    command("export", whole.path, "--out", exported := lab.folder / "chat.safetensors")
    assert dragon_exp.load(exported).tokenizer.chat_template == CHATML
    loss = whole.series("val/loss")[4]
    assert command("eval", exported)["val/loss"] == pytest.approx(loss, rel=1e-5)
    inherited = [*chats, f"run.init_from={exported}", "optimizer.lr=0", "trainer.max_steps=1"]
    again = lab.train(*inherited, name="again")
    assert again.series("val/loss")[1] == pytest.approx(loss, rel=1e-5)


def test_an_edited_template_is_not_silently_ignored(lab, files, capsys):
    (template := lab.folder / "mine.jinja").write_text(CHATML)
    keys = [f"data.path={files / 'chats.jsonl'}", f"data.chat_template={template}"]
    lab.train(*keys, "trainer.stop_at=1", "data.seq_len=64")
    assert "has changed" not in "".join(capsys.readouterr())
    template.write_text(CHATML + "!")
    lab.train(*keys, "trainer.stop_at=2", "data.seq_len=64")
    assert "mine.jinja has changed" in "".join(capsys.readouterr())


def test_a_bundle_pretrains_and_then_adds_a_template(lab, files):
    tuned = [f"data.path={files / 'chats.jsonl'}", f"data.chat_template={files / 'chatml.jinja'}"]
    stages = [{"name": "a"}, {"name": "b", "init_from": "a", "overrides": tuned}]
    stages.append({"name": "c", "init_from": "b"})
    shared = lab.overrides(f"data.tokenizer={files / 'bpe.json'}", "trainer.max_steps=1")
    shared = [each for each in shared if not each.startswith("run.")]
    (file := lab.folder / "b.yaml").write_text(yaml.dump({"overrides": shared, "stages": stages}))
    assert main(["bundle", str(file), f"run.dir={lab.folder / 'all'}"]) == 0
    sizes = [len(Run(lab.folder / "all" / name).tensors()["embed.weight"]) for name in "abc"]
    assert sizes == [280, 282, 282]


def test_bits_per_byte_leaves_out_the_end_of_a_turn(tmp_path):
    from dragon_exp.data.text import HeldOutText

    corpus, tokenizer = read(write(tmp_path / "a.jsonl", {"messages": TWO}))
    assert HeldOutText(corpus, TextConfig(), tokenizer).validation_bytes == len("Here.\nThere.\n")


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ("hello", None, "line 1: 'messages' must be a list of messages"),
        ([{"who": "me"}], None, "line 1, message 1 must have a role and a content"),
        (chat("?", [{"type": "image"}]), None, "line 1, message 2 must be text"),
        (TWO, "{% for %}", "not valid Jinja"),
        (TWO, "{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        (TWO, "{{ messages.append(1) }}", "is unsafe"),
        (TWO, "{% include 'other.jinja' %}", "The chat template fails"),
        (TWO, "{{ messages[0].role }}{{ messages | length }}", "Cannot find message 2"),
        (TWO, "{{ eos_token }}", "uses eos_token, and the tokenizer names none"),
        (TWO, "missing.jinja", "Cannot find a template at data.chat_template=missing.jinja"),
    ],
)
def test_refusals(tmp_path, messages, template, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path / "a.jsonl", {"messages": messages}), chat_template=template)


def test_a_stored_configs_template_is_not_downloaded_without_consent(lab):
    config = check_config(dragon_exp.compose(lab.overrides("data.chat_template=owner/name")))
    with pytest.raises(UsageError, match=r"add data\.chat_template=owner/name"):
        refuse_downloads(config, [], lambda: None)
