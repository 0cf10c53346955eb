"""The README.md of an exported folder, from the run's config and metrics."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import yaml

from dragon_exp.config.tags import data_keys, result_keys
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import is_number, iter_rows
from dragon_exp.runs.stored import StoredModel

_USAGE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # or the name of this repository
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust})
inputs = tokenizer("The ", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=50{stops})
print(tokenizer.decode(output[0]))
```"""


def model_card(stored: StoredModel, parameters: int, has_code: bool, stops: Sequence[str]) -> str:
    """`stops` are the texts that end a generation, and that are not single tokens."""
    model = stored.config.model
    about: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    about["tags"] = ["dragon_exp", *["dragon-hatchling"] * (model.name == "dragon")]
    if (base := getattr(model, "pretrained", None)) and not PurePath(base).is_absolute():
        about["base_model"] = base
    kind = "a model with its own code" if model.has_own_code else model.title
    usage = _USAGE.format(
        trust=", trust_remote_code=True" * has_code,
        stops=f", stop_strings={list(stops)!r}, tokenizer=tokenizer" * bool(stops),
    )
    parts = [
        f"---\n{yaml.safe_dump(about, sort_keys=False)}---",
        f"# {kind[0].upper()}{kind[1:]} with {parameters:,} parameters",
        f"These are the weights of a dragon_exp run at step {stored.step:,}.",
        "## Use",
        usage,
        *["`trust_remote_code=True` runs the Python code in this folder."] * has_code,
        "## Results",
        _results(stored),
        "## Training",
        "These are the keys that decide the result. `dragon_exp.json` has the whole config.",
        _settings(stored),
    ]
    return "\n\n".join(parts) + "\n"


def _results(stored: StoredModel) -> str:
    """The last value of each loss and validation metric, up to the step of these weights."""
    last: dict[str, str] = {}
    if stored.kind == "checkpoint":
        for row in iter_rows(RunFolder(stored.path.parent.parent).metrics_file):
            for key, value in row.items():
                is_result = key == "train/loss" or key.startswith("val/")
                if is_result and is_number(value) and row["step"] <= stored.step:
                    name = " ".join(key.replace("`", "'").replace("|", "\\|").split())
                    last[key] = f"| `{name}` | {value:.6g} | {row['step']:,} |"
    if not last:
        return "The weights came without their run's metrics."
    return "\n".join(["| Metric | Value | Step |", "|---|---|---|", *last.values()])


def _settings(stored: StoredModel) -> str:
    keys = result_keys(stored.config) | data_keys(stored.config)
    shown = sorted(key for key in keys if keys[key] is not None and not key.startswith("run."))
    lines = (
        f"{key}: {json.dumps(_without_folders(keys[key]), ensure_ascii=False)}" for key in shown
    )
    return "\n".join(f"    {' '.join(line.splitlines()):.200}" for line in lines)


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    is_path = isinstance(value, str) and PurePath(value).is_absolute()
    return (PurePath(value).name or value) if is_path else value
