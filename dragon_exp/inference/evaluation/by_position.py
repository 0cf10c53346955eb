"""A stored model's loss against position, far past its training window."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dragon_exp.data.config import TextConfig
from dragon_exp.data.contracts import IGNORE
from dragon_exp.data.text import HeldOutText, windows_at
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import autocast, to_device
from dragon_exp.inference.evaluation.data import open_data, rows_at_once
from dragon_exp.inference.trained import Trained, open_trained
from dragon_exp.models.contracts import Stateful, offers
from dragon_exp.runs.console import log
from dragon_exp.runs.stored import StoredModel
from dragon_exp.tasks.stream.task import chunk_of, codec_of, read_in_chunks

WINDOWS = 16


def by_position(
    runs: Sequence[StoredModel],
    windows: int | None = None,
    device: str = "auto",
    path: str | None = None,
    data_keys: dict[str, Any] | None = None,
    trust_code: bool = False,
    overrides: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """A report for each run. All use the first run's validation text and window length."""
    first = runs[0]
    for stored in runs:
        if stored.config.data.seq_len is None:
            raise UsageError(f"--by-position needs a model of text, and {stored.path} is not one.")
        if stored.tokenizer != first.tokenizer:
            raise UsageError(
                f"{stored.path} has another tokenizer than {first.path}, so their losses do not "
                "compare. Evaluate each on its own."
            )
    trained = open_trained(first, device, trust_code)
    text = open_data(first, trained, path, data_keys, trust_code, overrides)
    if not isinstance(text, HeldOutText):
        raise UsageError(f"{first.path} has no validation text of its own. Give one with --data.")
    if text.held_out.starts is not None:
        raise UsageError(
            "--by-position reads far past a document's start. Add data.isolate_documents=false."
        )
    length = _row_length(text, windows)
    starts = _row_starts(text, length, cast(TextConfig, trained.config.data).val_max_tokens)
    edges = [*range(0, length, text.seq_len), length]
    reports = []
    for stored in runs:
        trained = trained if stored is first else open_trained(stored, device, trust_code)
        losses, counts = _loss_sums(trained, text, starts, length)
        rows = [_window_report(losses, counts, *span) for span in pairwise(edges)]
        about = {"path": str(stored.path), "step": stored.step, "targets": int(counts.sum())}
        reports.append(about | {"window": text.seq_len, "rows": len(starts), "by_position": rows})
    return reports


def _row_length(text: HeldOutText, windows: int | None) -> int:
    """Tokens in a row: `windows` training windows, or by default what the text has room for."""
    wanted, available = (windows or WINDOWS) * text.seq_len, len(text.held_out) - 1
    if wanted > available:
        problem = (
            f"{windows or WINDOWS} windows are {wanted:,} tokens, and the text has {available:,}. "
            "Give a longer one with --data, raise --max-tokens, or lower --windows."
        )
        if windows:
            raise UsageError(problem)
        log.warning(problem)
    return min(wanted, available)


def _row_starts(text: HeldOutText, length: int, most_targets: int) -> list[int]:
    """Where each row starts. Rows overlap, so that all positions see nearly the same text."""
    last = (len(text.held_out) - 1 - length) // text.seq_len
    count = min(last + 1, max(1, most_targets // length))
    return (np.linspace(0, last, count).round().astype(int) * text.seq_len).tolist()


@torch.no_grad()
def _loss_sums(
    trained: Trained, text: HeldOutText, starts: list[int], length: int
) -> tuple[Tensor, Tensor]:
    """The summed loss and the number of targets at each position."""
    device, size = next(trained.model.parameters()).device, rows_at_once(trained.config)
    if not offers(trained.model, Stateful):  # it reads a whole row in one pass
        size = max(1, size * text.seq_len // length)
    losses, counts = torch.zeros(2, length, dtype=torch.float64)
    for first in range(0, len(starts), size):
        batch = to_device(windows_at(text.held_out, starts[first : first + size], length), device)
        done = 0
        with autocast(device, trained.precision):
            for logits in _logits(trained, batch["inputs"]):
                span = slice(done, done := done + logits.shape[1])
                targets = batch["targets"][:, span]
                each = F.cross_entropy(
                    logits.float().flatten(0, 1), targets.flatten(), reduction="none"
                )
                losses[span] += each.view_as(targets).sum(0).cpu()
                counts[span] += (targets != IGNORE).sum(0).cpu()
    return losses, counts


def _logits(trained: Trained, tokens: Tensor) -> Iterable[Tensor]:
    model, config = trained.model, trained.config
    if offers(model, Stateful):
        return read_in_chunks(trained.model, tokens, chunk_of(config), codec_of(config))
    try:
        return [model(tokens)]
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        if not config.model.has_own_code:
            raise
        raise UsageError(
            f"{type(model).__name__} cannot read {tokens.shape[1]:,} tokens at once ({error}). "
            "Lower --windows."
        ) from None


def _window_report(losses: Tensor, counts: Tensor, start: int, stop: int) -> dict[str, Any]:
    """The loss is null where every target is masked, or where it is not finite."""
    targets = counts[start:stop].sum()
    loss = losses[start:stop].sum() / targets
    value = float(loss) if loss.isfinite() else None
    return {"start": start, "stop": stop, "targets": int(targets), "loss": value}
