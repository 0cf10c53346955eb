"""`generate` and `Trained.generate`: ends, stops, files of prompts and conversations."""

import io
import json

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import dragon_exp
from dragon_exp.cli import main
from dragon_exp.config.schema import Config
from dragon_exp.data.reading.tokenizers import ByteTokenizer, HuggingFaceTokenizer
from dragon_exp.inference.limits import Request
from dragon_exp.inference.prompt_files import read_prompts
from dragon_exp.inference.trained import Trained
from dragon_exp.models.build import build_model
from dragon_exp.models.config import GptConfig
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.tasks.lm.completion import Completion, Prompt, Stop
from dragon_exp.tasks.lm.generation import Sampling
from tests.inference import support
from tests.support import DEVICES

END, STORY = "<|endoftext|>", "the otter finds the lantern."
SMALL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_neurons": 64}
LLAMA = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
MODELS = {
    "state": DragonConfig(**SMALL),
    "cache": HfConfig(architecture="llama", options=LLAMA),
    "neither": GptConfig(**SMALL),
}
ANSWERS = {"who": "the otter", "what": "the lantern."}


@pytest.fixture(scope="module")
def run(shared_lab):
    """It knows one story by heart, and two answers."""
    turns = [
        {"role": role, "content": text}
        for pair in ANSWERS.items()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    records = [{"text": STORY}, {"text": STORY}, {"messages": turns}] * 30
    file, template = shared_lab.folder / "story.jsonl", shared_lab.folder / "template.jinja"
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    template.write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    words = tokenizers.ByteLevelBPETokenizer()
    special = [END, "<|user|>", "<|assistant|>", "<|end|>"]
    texts = [STORY, *ANSWERS] * 2
    words.train_from_iterator(texts, 400, special_tokens=special, show_progress=False)
    words.save(str(shared_lab.folder / "words.json"))
    return shared_lab.train(
        f"data.path={file}",
        f"data.tokenizer={shared_lab.folder / 'words.json'}",
        f"data.chat_template={template}",
        f"data.separator='{END}'",
        *("model.n_layer=1", "model.dropout=0", "optimizer.lr=0.03", "optimizer.clip_norm=1"),
        *("trainer.max_steps=80", "trainer.val_every=80", "trainer.log_every=80"),
        name="story",
    ).path


@pytest.mark.parametrize(
    ("flags", "text", "tokens", "ending"),
    [
        ([], STORY, 4, "eos"),
        (["--temperature=1e-40"], STORY, 4, "eos"),
        (["--temperature=1e-300"], STORY, 4, "eos"),
        (["--prompt="], STORY, 6, "eos"),
        (["--tokens=2"], "the otter finds the", 2, "length"),
        (["--tokens=0"], "the otter", 0, "length"),
        (["--stop=ds the l", "--stop=\\n"], "the otter fin", 1, "stop"),
        (["--stop=otter", "--stop=the lamp"], STORY, 4, "eos"),
        (["--ignore-eos", "--tokens=6"], f"{STORY}{END}the", 6, "length"),
    ],
)
def test_where_a_text_starts_and_ends(run, command, capsys, flags, text, tokens, ending):
    words = ["generate", str(run), "--prompt=the otter", "--temperature=0", *flags]
    report = command(*words)
    assert (report["text"], report["tokens"], report["endings"]) == (text, tokens, [ending])
    assert main(words) == 0 and capsys.readouterr().out == f"{text}\n"


@pytest.mark.parametrize("marker", [END, "</s>", "[SEP]", "[END_OF_TEXT]"])
def test_a_marker_in_the_separator_ends_a_text(marker):
    trained = support.untrained(data={"separator": f"\n{marker}\n"})
    assert trained.generator(Request(1), Sampling()).stops == [Stop(marker, "eos")]


def test_a_conversation_in_the_terminal(run, capsys, monkeypatch, command):
    words = ["generate", str(run), "--chat", "--temperature=0"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffwho\r\n\nwhat"))
    capsys.readouterr()
    assert main(words) == 0 and capsys.readouterr().out == "the otter\nthe lantern.\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("who\n"))
    report = command(*words, "--system=be brief", "--tokens=1")
    assert [each["role"] for each in report["messages"]] == ["system", "user", "assistant"]
    assert command(*words, "--prompt=who")["text"] == "the otter"


def test_a_file_of_texts_and_conversations(run, command, tmp_path, capsys):
    asked = [{"role": "user", "content": "who"}]
    records = [{"prompt": "the otter finds"}, {"messages": asked}, {"prompt": ""}]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = ["generate", str(run), "--prompts", str(file), "--temperature=0"]
    expected = [" the lantern.", "the otter", STORY]
    report = command(*words, "--samples=2", "--batch-size=2")
    assert report["completions"][::2] == report["completions"][1::2] == expected
    assert report["prompts"][::2] == ["the otter finds", asked, ""]
    assert main(words) == 0
    assert capsys.readouterr().out == f"{STORY}\n---\nthe otter\n---\n{STORY}\n"
    assert dragon_exp.load(run).generate(report["prompts"][::2], temperature=0) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("my prompts.txt", "\ufeffa, b \r\n\r\n {é}\u2028c\r\n", ["a, b ", " {é}\u2028c"]),
        ("a.csv", '\ufeffid;Prompt\r\n1;"a;\nb"\r\n2;007\r\n', ["a;\nb", "007"]),
        ("a.json", '["a", {"prompt": 1.50}]', ["a", "1.50"]),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}',
            [[{"role": "user", "content": "a"}]],
        ),
        ("a.txt", " \n\n", "holds no prompt"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2 has nothing to answer"),
        ("a.csv", "question\na", "no column named prompt"),
        ("a.parquet", "", "Give text, JSON or CSV"),
        ("a.txt", "a\0b\0c\0d\0e\0", r"^(?!.*data\.encoding).* is "),
    ],
)
def test_files_of_prompts_as_people_save_them(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    if isinstance(expected, list):
        assert read_prompts(str(tmp_path / name)) == expected
    else:
        with pytest.raises(dragon_exp.UsageError, match=expected):
            read_prompts(str(tmp_path / name))


class Letters(ByteTokenizer):
    vocab_size = 128  # so that any sample is valid UTF-8


def untrained(kind, device="cpu"):
    model = build_model(MODELS[kind], 256, 0).to(device).eval()
    for matrix in (p for p in model.parameters() if p.ndim > 1):
        matrix.data *= 10
    return Trained(model, Letters(), Config(), 0, "fp32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("kind", MODELS)
def test_each_row_of_a_batch_gives_what_it_would_alone(kind, window, device):
    trained, prompts = (
        untrained(kind, device),
        ["a dragon", "a", "", "hatches slowly", "x" * 40, "a"],
    )
    options = {"seed": 5, "top_k": 30, "window": window}
    whole = trained.generate(prompts, 14, **options)
    options["stop"] = whole[1][5:7]
    alone = [trained.generate(prompt, 14, **options) for prompt in prompts]
    assert alone == [text.partition(options["stop"])[0] for text in whole]
    assert trained.generate(prompts, 14, batch_size=3, **options) == alone
    assert len(set(alone)) == 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_chat_reads_each_token_once_and_answers_as_if_it_read_all(kind, device):
    trained, read = untrained(kind, device), []
    chat = trained.chat("Be brief.", 6, window=999)
    embedding = next(x for x in trained.model.modules() if isinstance(x, torch.nn.Embedding))
    chat.say("one")
    embedding.register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1]))
    answer = chat.say("two")
    if kind != "neither" and device == "cpu":  # a graph's replays call no hook
        assert sum(read) == 6 + len("<|end|>\n<|user|>\ntwo<|end|>\n<|assistant|>\n")
    assert answer == trained.generate(chat.messages[:-1], 6, window=999)
    chat.messages[1]["content"] = "edited"
    assert chat.say("three") == trained.generate(chat.messages[:-1], 6, window=999)
    assert len(chat.messages) == 7


def test_an_empty_prompt_needs_something_to_start_from():
    trained = untrained("state")
    assert trained.generate("", 5) == trained.generate("\n\n", 5)
    trained.config.data.separator = ""
    with pytest.raises(dragon_exp.UsageError, match="The prompt has no tokens"):
        trained.generate("")


class Pieces(ByteTokenizer):
    def __init__(self, pieces):
        self.pieces = pieces

    def decoder(self):
        return lambda tokens: "".join(self.pieces[token] for token in tokens)


@given(
    st.lists(st.text("ab", max_size=3), min_size=1, max_size=12),
    st.text("ab", min_size=1, max_size=4),
    st.booleans(),
)
def test_a_stop_is_found_wherever_the_tokens_cut_it(pieces, stop, is_written):
    prompt = Prompt([], [Stop(stop, is_written=is_written)])
    completion, shown = Completion(Pieces(pieces), prompt, len(pieces)), ""
    for token in range(len(pieces)):
        completion.add(token)
        shown += completion.take()
    before, found, _ = "".join(pieces).partition(stop)
    assert shown == completion.text == before + found * is_written
    assert completion.ending == ("stop" if found else "length")
    started = sum(len("".join(pieces[:token])) < len(shown) for token in range(len(pieces)))
    assert completion.tokens == (started if found else len(pieces))


def with_byte_fallback():
    """As Llama 2's: token b is the byte b, 256 is "▁the" and 257 is "n"."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁the": 256, "n": 257}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return HuggingFaceTokenizer(inner)


@given(st.lists(st.sampled_from([256, 257, 10, 0xC3, 0xA9, 0xFF, 0xE2, 0x82]), max_size=10))
def test_stray_bytes_of_a_fallback_tokenizer_decode_as_utf8_does(tokens):
    tokens, decode = [*tokens, 256], with_byte_fallback().decoder()
    spelled = b"".join({256: b" the", 257: b"n"}.get(token) or bytes([token]) for token in tokens)
    expected = spelled.decode(errors="replace").removeprefix(" ")
    assert "".join(decode([token]) for token in tokens) == expected
