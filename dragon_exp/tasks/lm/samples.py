"""Text from the model, now and then and at the end."""

from collections.abc import Callable

from torch import Tensor

from dragon_exp.checkpoint.snapshot import gather_weights
from dragon_exp.config.sections import SamplesConfig
from dragon_exp.data.reading.tokenizers import Tokenizer
from dragon_exp.models.base import evaluating
from dragon_exp.models.build import construct
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.rows import Row, append_row
from dragon_exp.tasks.lm.generation import Sampling, continue_text
from dragon_exp.train.callbacks.base import StepCallback


class Samples(StepCallback):
    def __init__(
        self,
        config: SamplesConfig,
        folder: RunFolder,
        tokenizer: Tokenizer,
        window: int,
        before: Callable[[], None],
    ) -> None:
        self.config, self.folder, self.tokenizer, self.window = config, folder, tokenizer, window
        self.before = before
        self.latest: Row | None = None

    def on_step_end(self) -> None:
        if not self.is_due(self.config.every):
            return
        step, stop = self.module.step, self.module.stop
        self.before()
        weights = None if self.strategy.layout.name == "single" else gather_weights(self.strategy)
        if not self.strategy.is_global_zero:
            return
        try:
            text = self._write(weights)
        except Exception as error:  # a user's model may not sample, or a whole one may not fit
            log.warning(f"No sample at step {step}: {error}")
            return
        row = {"step": step, "prompt": self.config.prompt, "text": text}
        self.latest = append_row(self.folder.samples_file, row)
        if not stop:
            log.info(f"Sample at step {step}:\n{self.config.prompt}{text}")

    def _write(self, weights: dict[str, Tensor] | None) -> str:
        config, model = self.module.config, self.module.model
        if weights is not None:
            model = construct(config.model, self.tokenizer.vocab_size)
            model.load_state_dict(weights)
            model.to(self.strategy.root_device)
        with evaluating(model):
            pieces = continue_text(
                model,
                self.tokenizer,
                self.config.prompt,
                self.config.tokens,
                Sampling(self.config.temperature, seed=config.seed),
                self.window,
                config.trainer.precision,
            )
            return "".join(piece for (piece,) in pieces)
