"""A callback that samples text from the model, every so many steps and at the end."""

from typing import cast

from torch import Tensor, nn

from dragon_exp.checkpoint.snapshot import gather_weights
from dragon_exp.data.contracts import Dataset
from dragon_exp.data.text import TextDataset
from dragon_exp.errors import UsageError
from dragon_exp.models.base import evaluating
from dragon_exp.models.build import construct
from dragon_exp.runs.console import log
from dragon_exp.runs.rows import append_row
from dragon_exp.tasks.lm.completion import Prompt, Writer
from dragon_exp.tasks.lm.config import SamplesConfig
from dragon_exp.tasks.lm.generation import Sampling
from dragon_exp.training.callbacks.averaging import averaged_weights
from dragon_exp.training.callbacks.base import Order, StepCallback
from dragon_exp.training.module import Experiment


def weights_to_copy(module: Experiment) -> dict[str, Tensor] | None:
    """Gather the weights on rank 0, unless there is only one process. Every rank must call it."""
    return None if module.strategy.layout.name == "single" else gather_weights(module.strategy)


def whole_model(module: Experiment, weights: dict[str, Tensor] | None) -> nn.Module:
    """A model that rank 0 can run by itself, from the result of `weights_to_copy`."""
    if weights is None:
        return module.model
    model = construct(module.config.model, cast(TextDataset, module.batches.dataset).vocab_size)
    model.load_state_dict(weights)
    return model.to(module.strategy.root_device)


class Samples(StepCallback):
    order = Order.SHOW

    def __init__(self, name: str, config: SamplesConfig) -> None:
        self.name, self.config = name, config

    def check_before_launch(self, model: nn.Module, dataset: Dataset) -> None:
        """Every run has this callback, so with its default keys it refuses none."""
        tokenizer = cast(TextDataset, dataset).tokenizer
        if self.config != SamplesConfig() and not tokenizer.encode(self.config.prompt):
            raise UsageError(f"callbacks.{self.name}.prompt has no tokens. Give at least one word.")

    def on_step_end(self) -> None:
        if self.is_due(self.config.every):
            with averaged_weights(self.module):
                self._record_sample()

    def _record_sample(self) -> None:
        step, stop = self.module.step, self.module.stop
        self.module.clock.pause()
        weights = weights_to_copy(self.module)
        if not self.strategy.is_global_zero:
            return
        try:
            text = self._sample(weights)
        except Exception as error:  # a user's model may not sample, or the gathered one not fit
            log.warning(f"No sample at step {step}: {error}")
            return
        row = {"step": step, "prompt": self.config.prompt, "text": text}
        self.module.samples.append(append_row(self.module.folder.samples_file, row))
        if not stop:
            log.info(f"Sample at step {step}:\n{self.config.prompt}{text}")

    def _sample(self, weights: dict[str, Tensor] | None) -> str:
        config, model = self.module.config, whole_model(self.module, weights)
        text = cast(TextDataset, self.module.batches.dataset)
        writer = Writer(
            model,
            text.tokenizer,
            self.config.tokens,
            Sampling(self.config.temperature, seed=config.seed),
            text.seq_len * text.stretch,  # a sample sees as far back as training did
            config.trainer.precision,
        )
        with evaluating(model):
            return writer.write([Prompt(text.tokenizer.encode(self.config.prompt))])[0].text
