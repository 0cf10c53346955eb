"""The keys of `task=lm_stream`, and what it needs of the data, the model and the layout."""

from dataclasses import dataclass

from dragon_exp.config.fields import result
from dragon_exp.config.schema import Config, Stretches
from dragon_exp.errors import UsageError
from dragon_exp.tasks.lm.config import LmConfig

VAL_STRETCH = 64  # windows; longer stretches would leave fewer rows to run in parallel


@dataclass
class StreamConfig(LmConfig):
    name: str = "lm_stream"
    stretch: int | None = result(
        None,
        "Windows that a row reads before its state is reset; null is its share of the corpus.",
        least=1,
    )
    val_stretch: int | None = result(
        None, f"The same in validation; null is `stretch`, or else {VAL_STRETCH}.", least=1
    )
    chunk: int | None = result(
        None, "Tokens in one pass, where the gradient is cut; null is a whole window.", least=1
    )

    implementation = "dragon_exp.tasks.stream.task.StreamedLanguageModeling"
    carries_state = True
    eval_keys = ("stretch", "val_stretch", "chunk")

    @property
    def stretches(self) -> Stretches:
        return Stretches(self.stretch, self.val_stretch or self.stretch or VAL_STRETCH)

    def check(self, config: Config) -> None:
        seq_len = config.data.seq_len
        if seq_len is None:
            raise UsageError(
                "task=lm_stream reads a text in order, and your dataset's rows have none. "
                "Use data=text, or task=lm."
            )
        if not config.model.has_state:
            raise UsageError(
                f"task=lm_stream carries a model's state, and {config.model.title} has none. "
                "Use task=lm."
            )
        if config.parallel.is_pipeline:
            raise UsageError(
                f"task=lm_stream does not run under parallel={config.parallel.name}: a pipeline's "
                "stages take and return no state. Use parallel=fsdp or tensor."
            )
        if self.chunk and seq_len % self.chunk:
            raise UsageError(
                f"data.seq_len ({seq_len}) must be a multiple of task.chunk ({self.chunk}). "
                "Change either."
            )


CHOICES = [StreamConfig]
