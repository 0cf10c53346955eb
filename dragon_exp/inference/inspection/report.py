"""Everything that `inspect` finds, as plain values."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from dragon_exp.data.config import TextConfig
from dragon_exp.data.workers import validation_parts
from dragon_exp.errors import UsageError
from dragon_exp.inference.activations import (
    Advance,
    Text,
    probabilities,
    require_dragon,
    watch,
)
from dragon_exp.inference.evaluation.data import open_data
from dragon_exp.inference.inspection.graph import describe_graph, node_count
from dragon_exp.inference.inspection.neurons import Statistics, Traces, X, describe_neuron
from dragon_exp.inference.inspection.words import Responses, Word, why_no_synapses
from dragon_exp.inference.trained import open_trained
from dragon_exp.models.build import build_model
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import restoring_generators


class Wanted(NamedTuple):
    words: Sequence[str]
    neurons: int  # how many of the most excitable
    named: Sequence[tuple[int, int]]  # more neurons, as layer and index


def inspect_stored(
    stored: StoredModel,
    wanted: Wanted,
    path: str | None,
    max_tokens: int,
    overrides: Sequence[str],
    device: str,
    trust_code: bool,
) -> dict[str, Any]:
    """Inspect the model on the files at `path`, or on its validation set."""
    trained, data = open_trained(stored, device, trust_code), stored.config.data
    model = require_dragon(trained.model, "inspect")
    if not isinstance(data, TextConfig):
        raise UsageError(
            f"inspect reads text, and this model was trained on data={data.name}. In Python, "
            "Trained.activations and Dragon.watch give its neurons."
        )
    dataset = open_data(
        stored, trained, path, {"val_max_tokens": max_tokens}, trust_code, overrides
    )
    text = _as_text(dataset, max_tokens)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UsageError(f"{stored.path} has weights that are not finite. Name another checkpoint.")
    report = {"path": str(stored.path), "step": stored.step, "tokens": len(text.tokens)}
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:

        def task(name: str, total: int) -> Advance:
            return partial(bar.advance, bar.add_task(name, total=total))

        report |= read_neurons(model, text, wanted, task("Reading the text", 3 * len(text.tokens)))
        with restoring_generators():
            initial = build_model(trained.config.model, stored.vocab_size, stored.config.seed)
        untrained = require_dragon(initial.to(next(model.parameters()).device), "inspect")
        graphs = {}
        for name, each in (("trained", model), ("untrained", untrained)):
            # The communities take about as long as the edges, and report no progress.
            advance = task(f"The {name} graph", 2 * node_count(each))
            graphs[name] = describe_graph(each, advance)
            advance(node_count(each))
    return report | {"graph": graphs}


def read_neurons(model: Dragon, text: Text, wanted: Wanted, advance: Advance) -> dict[str, Any]:
    """Reads the text three times: for predictions, for sums, and for the chosen neurons' values."""
    layers, size, count = model.n_layer, model.options.n_neurons, len(text.tokens)
    for layer, index in wanted.named:
        if layer >= layers or index >= size:
            raise UsageError(
                f"There is no neuron {layer}:{index}. This model's last is {layers - 1}:{size - 1}."
            )
    words = [Word(word, text) for word in dict.fromkeys(wanted.words)]
    marks = torch.stack([word.marks for word in words]) if words else torch.zeros(0, count) > 0
    statistics, predicted = Statistics(layers, size, marks), probabilities(model, text, advance)
    watch(model, text, statistics.add, advance)

    named = [(X, layer, index) for layer, index in wanted.named]
    shown = list(dict.fromkeys([*named, *statistics.most_excitable(wanted.neurons, text.tokens)]))
    responses = [Responses(model, word, statistics.correlations(i)) for i, word in enumerate(words)]
    traces = Traces([*shown, *(unit for each in responses for unit in each.units)], count)
    watch(model, text, traces.add, advance)
    return {
        "layers": statistics.by_layer(),
        "by_probability": statistics.by_probability(predicted),
        "neurons": [describe_neuron(unit, traces, text, model.head_size) for unit in shown],
        "words": [each.describe(traces) for each in responses],
        "notes": [reason] if words and (reason := why_no_synapses(model)) else [],
    }


def _as_text(dataset: Any, max_tokens: int) -> Text:
    """The held-out text in the rows of a validation. A mixture's sources have equal parts."""
    parts = list(validation_parts(dataset).values())
    corpora = [part.held_out[: max(1, max_tokens // len(parts))] for part in parts]
    tokens = np.concatenate([corpus.tokens for corpus in corpora]).astype(np.int64)
    starts = [corpus.starts for corpus in corpora if corpus.starts is not None]
    return Text(
        torch.from_numpy(tokens),
        max(part.val_stretch for part in parts) * dataset.seq_len,
        dataset.tokenizer,
        torch.from_numpy(np.concatenate(starts)) if starts else None,
    )
