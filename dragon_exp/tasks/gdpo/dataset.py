"""The dataset of `data=sudoku` or `data=prompts`, in the form that the task wants."""

from dragon_exp.config.schema import Config
from dragon_exp.data.reading.tokenizers import tokenizer_for
from dragon_exp.errors import UsageError
from dragon_exp.runs.stored import Stored
from dragon_exp.tasks.gdpo.config import GdpoConfig, PromptsConfig, SudokuConfig
from dragon_exp.tasks.gdpo.examples import CompletionDataset, Examples, PromptDataset
from dragon_exp.tasks.gdpo.prompts import PromptFiles
from dragon_exp.tasks.gdpo.sudoku import Sudoku


def prompted_dataset(config: Config, source: Stored | None) -> PromptDataset | CompletionDataset:
    examples = _examples(config, source)
    if isinstance(config.task, GdpoConfig):
        return PromptDataset(examples, config.data.batch_size)
    if examples.lacks_completion:
        raise UsageError(f"task={config.task.name} needs completions. {examples.lacks_completion}")
    return CompletionDataset(examples, config.data.batch_size)


def _examples(config: Config, source: Stored | None) -> Examples:
    data = config.data
    if isinstance(data, SudokuConfig):
        return Sudoku(data, config.seed)
    assert isinstance(data, PromptsConfig)
    return PromptFiles(data, config.seed, tokenizer_for(data.tokenizer, source))
