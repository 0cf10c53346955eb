"""Each layer's active neurons, dead neurons and state, measured in a pass of its own."""

from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from dragon_exp.data.contracts import Dataset, starts_of
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import to_device, widest_float
from dragon_exp.models.contracts import Watched, require_intact
from dragon_exp.models.dragon.activity import add_activity, empty_activity, has_neuron_state
from dragon_exp.models.dragon.model import Dragon
from dragon_exp.runs.media import Histogram
from dragon_exp.tasks.lm.config import NeuronsConfig
from dragon_exp.tasks.lm.task import LanguageModeling
from dragon_exp.training.callbacks.base import StepCallback

PIECE = 512  # tokens read at once
ELEMENTS = 2**25  # the most in a pass's largest tensor, unless one row alone has more
BINS = 50


class Neurons(StepCallback):
    """Runs the model on the next step's rows, without dropout. Training is not affected."""

    def __init__(self, name: str, config: NeuronsConfig) -> None:
        self.config = config

    def check_before_launch(self, model: nn.Module, dataset: Dataset) -> None:
        if not isinstance(model, Watched):
            raise UsageError(
                f"callbacks=neurons reads Dragon's neurons, and {type(model).__name__} is not a "
                "subclass of dragon_exp.Dragon. Remove the callback."
            )
        require_intact(model, Watched, "callbacks=neurons")

    def on_step_end(self) -> None:
        module, strategy, every = self.module, self.strategy, self.config.every
        is_last = module.stop is not None and module.stop.status == "finished"
        if not module.writes_row or (every and module.step % every and not is_last):
            return
        device = strategy.root_device
        tally = empty_activity(cast(Dragon, module.model), device, widest_float(device))
        # A pipeline's first stage holds every weight but the head, since the layers share theirs.
        count = 0
        if strategy.stage == 0:
            count = strategy.run_model(lambda model: self._read_rows(model, tally))
        strategy.sum_over_world(tally)
        count = sum(strategy.gather_rows(count))
        if strategy.is_global_zero:
            self._report(tally.flatten(2).cpu().numpy(), module.config.data.batch_size, count)

    def _read_rows(self, model: nn.Module, tally: Tensor) -> int:
        """Add this rank's rows to the tally, and return how many tokens they have."""
        module, own, ranks = self.module, self.strategy.rows, self.strategy.layout.tensor
        dragon, task = cast(Dragon, model), module.objective.task
        piece = -(-PIECE // ranks) * ranks  # `sequence_parallel` splits a piece among the ranks
        config = dragon.options
        size = max(1, ELEMENTS // (config.n_neurons * max(piece, config.n_layer * config.n_embd)))
        count = 0
        for start in range(0, len(own), size):
            rows = range(len(own))[start : start + size]
            batch = module.batches.dataset.batch(module.step, own[start : start + size])
            tokens = LanguageModeling().inputs(batch).to(tally.device)
            if module.config.task.carries_state:
                state = cast(Any, task).start_state(model, module.step, rows)
            else:
                state = dragon.initial_state(len(rows))
            starts = to_device(starts_of(batch), tally.device)
            add_activity(tally, dragon, tokens, state, piece, **starts)
            count += tokens.numel()
        return count

    def _report(self, tally: np.ndarray, rows: int, tokens: int) -> None:
        """`tally` is [3, L, N], over the whole batch."""
        active, gated, squares = tally[0] / tokens, tally[1] / tokens, tally[2] / rows
        layers = {
            "active": active.mean(1),
            "gated": gated.mean(1),
            "dead": (active == 0).mean(1),
        }
        if has_state := has_neuron_state(cast(Dragon, self.module.model)):
            layers["state_norm"] = np.sqrt(squares.sum(1))
        for name, values in layers.items():
            self.module.log(f"neurons/{name}", float(values.mean()))
            for depth, value in enumerate(values.tolist()):
                self.module.log(f"neurons/{name}/{depth}", value)
        for depth, (rates, norms) in enumerate(zip(active, np.sqrt(squares), strict=True)):
            self.module.media[f"neurons/firing_rates/{depth}"] = _histogram(rates, 1)
            if has_state:
                norms = norms[np.isfinite(norms)]
                top = norms.max(initial=0) or 1
                self.module.media[f"neurons/state_norms/{depth}"] = _histogram(norms, top)


def _histogram(values: np.ndarray, top: float) -> Histogram:
    counts, edges = np.histogram(values, BINS, (0, top))
    return Histogram(counts.tolist(), edges.tolist())
