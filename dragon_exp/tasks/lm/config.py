"""The keys of `task=lm`, and of the callbacks that read or write its text."""

from dataclasses import dataclass

from dragon_exp.config.fields import execution
from dragon_exp.config.paths import absolute
from dragon_exp.config.schema import CallbackConfig, Config, TaskConfig
from dragon_exp.errors import UsageError


@dataclass
class LmConfig(TaskConfig):
    name: str = "lm"

    implementation = "dragon_exp.tasks.lm.task.build_lm"
    predicts_text = isolates_documents = True


@dataclass
class SamplesConfig(CallbackConfig):
    name: str = "samples"
    every: int | None = execution(None, "Steps between samples, besides the last.", least=1)
    prompt: str = execution("\n", "The text to continue.")
    tokens: int = execution(200, "Tokens in a sample.", least=1, most=2**20)
    temperature: float = execution(0.8, "Sampling temperature; 0 is greedy.", least=0)

    implementation = "dragon_exp.tasks.lm.samples.Samples"

    def is_active(self, config: Config) -> bool:
        """Every run has this callback by default, so a run without text just skips it."""
        return config.task.predicts_text and config.data.seq_len is not None

    def check(self, config: Config) -> None:
        if self != SamplesConfig() and not self.is_active(config):
            raise UsageError(
                f"{self.key_in(config)} needs task=lm or lm_stream, and text data. Remove its keys."
            )


@dataclass
class NeuronsConfig(CallbackConfig):
    name: str = "neurons"
    every: int | None = execution(
        None, "Steps between reports, besides the last; null is each row of metrics.", least=1
    )

    implementation = "dragon_exp.tasks.lm.neurons.Neurons"

    def check(self, config: Config) -> None:
        key, log_every = self.key_in(config), config.trainer.log_every
        alike = [name for name, node in config.callbacks.items() if type(node) is type(self)]
        if len(alike) > 1:
            raise UsageError(f"The callbacks {', '.join(alike)} log the same metrics. Keep one.")
        if not config.model.has_neurons:
            raise UsageError(
                f"{key} reads Dragon's neurons, and the model is {config.model.name}. "
                "Remove the callback, or choose a Dragon."
            )
        if config.parallel.is_pipeline and getattr(config.model, "weight_sets", 1) > 1:
            raise UsageError(
                f"{key} runs all layers on one rank, and in a pipeline with model.weight_sets no "
                "rank has all weights. Remove the callback, or use parallel=fsdp."
            )
        if not config.task.predicts_text:
            raise UsageError(
                f"{key} reads the training windows of task=lm or lm_stream, and the task is "
                f"{config.task.name}. Remove the callback."
            )
        if self.every and self.every % log_every:
            raise UsageError(
                f"{key}.every ({self.every}) must be a multiple of trainer.log_every "
                f"({log_every}), since only those steps have a row. Change either."
            )


@dataclass
class ChoicesConfig(CallbackConfig):
    name: str = "choices"
    path: str | None = execution(None, "A file of [questions](evaluate.md#multiple-choice).")
    window: int | None = execution(None, "As `eval --window`.", least=1)
    batch_size: int = execution(16, "Choices scored at once.", least=1)

    implementation = "dragon_exp.tasks.lm.choices.Choices"

    def check(self, config: Config) -> None:
        key = self.key_in(config)
        if not self.path:
            raise UsageError(f"{key} needs a file of questions. Set {key}.path.")
        if not config.data.is_tokenized:
            raise UsageError(
                f"{key} scores text, and data={config.data.name} has no tokenizer. Remove the "
                "callback."
            )

    def make_paths_absolute(self) -> None:
        self.path = self.path and absolute(self.path)


CHOICES = [LmConfig, SamplesConfig, NeuronsConfig, ChoicesConfig]
