"""`--format hf`: a folder that transformers loads, also where dragon_exp is not installed."""

import dataclasses
import importlib.util
import json
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from dragon_exp.checkpoint.tensors import save_tensors
from dragon_exp.errors import UsageError
from dragon_exp.inference.export.hf_tokenizer import write_tokenizer
from dragon_exp.inference.export.model_card import model_card
from dragon_exp.inference.export.model_file import CONFIG_CLASS, MODEL_CLASS, model_source
from dragon_exp.inference.limits import Request
from dragon_exp.inference.trained import Trained, open_trained
from dragon_exp.models.contracts import Stateful, conventions_of, offers
from dragon_exp.models.hf.config import HfConfig, LoraConfig
from dragon_exp.models.hf.config_file import in_one_line
from dragon_exp.models.hf.lora import merged_weights
from dragon_exp.models.hf.pretrained import quietly
from dragon_exp.runs.console import log
from dragon_exp.runs.stored import HF_HEADER, HF_PREFIX, HF_WEIGHTS, StoredModel
from dragon_exp.tasks.lm.generation import Sampling

MODULE = "modeling_dragon_exp"
_SAMPLE = "The 2 dragons  flew,\nand hatched. "


def write_folder(stored: StoredModel, folder: Path, trust_code: bool) -> None:
    """Fill the empty `folder`."""
    trained = open_trained(stored, "cpu", trust_code)
    ends, stops = _endings(trained)
    config = stored.config
    with quietly():
        tokens = _write_tokenizer(folder, trained, ends)
        if isinstance(keys := config.model, HfConfig):
            _write_library_model(folder, trained.model)
            config = dataclasses.replace(config, model=dataclasses.replace(keys, lora=LoraConfig()))
        else:
            _write_own_model(folder, trained, stored.vocab_size, tokens)
        sampled = {"do_sample": True, "top_k": 0, "use_cache": True}  # as `generate` here does
        GenerationConfig(**tokens, **sampled).save_pretrained(folder)
    named = trained.model.named_parameters()
    parameters = sum(p.numel() for name, p in named if ".lora_" not in name)
    card = model_card(stored, parameters, any(folder.glob("*.py")), stops)
    (folder / "README.md").write_text(card, encoding="utf-8")
    header = dataclasses.replace(stored, config=config).header()
    header["files"] = sorted(file.name for file in folder.iterdir())
    (folder / HF_HEADER).write_text(json.dumps(header, indent=2) + "\n", encoding="utf-8")


def _endings(trained: Trained) -> tuple[list[int], list[str]]:
    """What ends a generation: single tokens, and longer texts."""
    generator = trained.generator(Request(tokens=1), Sampling())
    tokenizer = generator.tokenizer
    turn, texts = [x.text for x in generator.end_of_turn()], sorted(x.text for x in generator.stops)
    single: dict[str, int] = {}
    for text in turn + texts:
        with suppress(UsageError):  # a vocabulary of characters lacks some of them
            if len(tokens := tokenizer.encode_continuation(text)) == 1:
                single[text] = tokens[0]
    texts = turn + texts if tokenizer.chat_template else texts
    longer = {text: None for text in texts if not any(end in text for end in single)}
    return [*single.values()], [*longer]


def _write_tokenizer(folder: Path, trained: Trained, ends: list[int]) -> dict[str, Any]:
    """Returns the special tokens, as transformers' configs name them."""
    ours, config = trained.tokenizer, trained.config
    assert ours is not None
    start = conventions_of(trained.model).start_token
    is_pretrained = config.data.tokenizer == config.model.own_tokenizer
    theirs = write_tokenizer(folder, ours, start, ends, is_pretrained)
    loaded = AutoTokenizer.from_pretrained(folder)
    for text in (_SAMPLE, *(f"a{token}b" for token in theirs.get_added_vocab())):
        with suppress(UsageError):
            if loaded.encode(text, add_special_tokens=False) != ours.encode(text):
                log.warning(f"transformers' tokenizer splits {text!r} differently from the run's.")
                break
    special = {"bos_token_id": theirs.bos_token_id, "pad_token_id": theirs.pad_token_id}
    return special | {"eos_token_id": ends or None}


def _write_library_model(folder: Path, model: Any) -> None:
    model.causal_lm.save_pretrained(folder, state_dict=merged_weights(model))


def _write_own_model(
    folder: Path, trained: Trained, vocab_size: int | None, tokens: dict[str, Any]
) -> None:
    model, config = trained.model, trained.config
    source, options = model_source(config.model, vocab_size)
    (folder / f"{MODULE}.py").write_text(source, encoding="utf-8")
    has_state = offers(model, Stateful)
    settings = {
        "model_type": "dragon_exp",
        "architectures": [MODEL_CLASS],
        "auto_map": {
            "AutoConfig": f"{MODULE}.{CONFIG_CLASS}",
            "AutoModelForCausalLM": f"{MODULE}.{MODEL_CLASS}",
        },
        "dtype": "float32",
        "vocab_size": vocab_size,
        "has_state": has_state,
        "window": None if has_state else config.data.seq_len,
        "options": options,
    }
    (folder / "config.json").write_text(json.dumps(settings | tokens, indent=2) + "\n", "utf-8")
    # Copies, since safetensors refuses tied tensors.
    weights = {HF_PREFIX + k: x.clone().contiguous() for k, x in model.state_dict().items()}
    save_tensors(weights, folder / HF_WEIGHTS, {"format": "pt"})
    _check(folder, model, min(8, config.data.seq_len or 8), vocab_size or 1)


@torch.no_grad()
def _check(folder: Path, model: Any, length: int, vocab_size: int) -> None:
    """Run the written file, and refuse it unless it gives the model's logits."""
    tokens = torch.randint(vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    if hasattr(model, "executor_on"):
        model.executor = "autograd"  # a fast executor may round a low-bit activation the other way
    expected, name = model(tokens), f"{MODULE}_{secrets.token_hex(4)}"
    spec: Any = importlib.util.spec_from_file_location(name, file := folder / f"{MODULE}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))  # leaves no __pycache__
        found = getattr(module, MODEL_CLASS).from_pretrained(folder)(tokens).logits
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    except Exception as error:  # a user's code may fail in any way
        raise UsageError(
            f"The copy of {type(model).__name__}'s code does not give the model's logits "
            f"({type(error).__name__}: {in_one_line(error)}). The code may read files, or depend "
            "on code that it does not name. Use --format safetensors."
        ) from error
    finally:
        del sys.modules[name]
