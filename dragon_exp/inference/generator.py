"""Generate as a run was trained to: with its start and end of a text, and its chat template."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch
from torch import nn

from dragon_exp.config.schema import DataConfig
from dragon_exp.data.chat.conversations import conversation_of
from dragon_exp.data.chat.template import Message, compiled
from dragon_exp.data.config import unescape
from dragon_exp.data.reading.tokenizers import MARKER, Tokenizer
from dragon_exp.errors import UsageError, require_unicode
from dragon_exp.inference.limits import Request
from dragon_exp.models.contracts import Stateful, conventions_of, offers
from dragon_exp.tasks.lm.completion import Completion, Prompt, Stop, Writer
from dragon_exp.tasks.lm.contexts import Context, default_window, new_context
from dragon_exp.tasks.lm.generation import Sampling

Given = str | list[Message]  # a text to continue, or a conversation to answer
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>")  # token files have them, whatever the separator


def is_one_prompt(given: Any) -> bool:
    """Whether it is a text or a list of messages, and not a list of those."""
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    return not is_list or (len(given) > 0 and isinstance(given[0], Mapping))


class TextGenerator:
    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        data: DataConfig,
        precision: str,
        request: Request,
        sampling: Sampling,
    ) -> None:
        self.tokenizer, self.request, self.conventions = tokenizer, request, conventions_of(model)
        self.separator = unescape(getattr(data, "separator", ""))
        window = request.window or default_window(model, data.seq_len)
        self.conventions.check_length(window or 0, "The window")
        self.writer = Writer(
            model, tokenizer, request.tokens, sampling, window, precision, request.samples
        )
        self.stops = [Stop(text) for text in request.stop_texts]
        if not request.ignore_eos:
            self.stops += [Stop(text, "eos") for text in self._ends()]
            self.stops += [Stop(data.stop_text, "eos", is_written=True)] if data.stop_text else []

    def _ends(self) -> set[str]:
        """The markers that end a text. A separator of plain text, such as a newline, is none."""
        usual = (text for text in _USUAL_ENDS if self._is_token(text))
        own = self._markers(self.conventions.end_tokens).values()
        return {*MARKER.findall(self.separator), *usual, *own}

    def _is_token(self, text: str) -> bool:
        try:
            return len(self.tokenizer.encode(text)) == 1
        except UsageError:  # a vocabulary of characters lacks some of them
            return False

    def _markers(self, tokens: Sequence[int | None]) -> dict[int, str]:
        """The text of those tokens that are markers. To another tokenizer, they may be words."""
        known = (token for token in tokens if token in range(self.tokenizer.vocab_size))
        texts = {token: self.tokenizer.decode([token]) for token in known if token is not None}
        return {token: text for token, text in texts.items() if MARKER.fullmatch(text)}

    def stream(self, given: Given, kept: Context | None = None) -> Iterator[list[Completion]]:
        """Yield one prompt's samples each time that they have grown."""
        prompts = self._prompts([given])
        self._check_memory(prompts)
        return self.writer.stream(prompts, kept)

    def write(self, given: Sequence[Given]) -> list[Completion]:
        """The first prompt's samples, then the second's, and so on."""
        prompts, samples = self._prompts(given), self.request.samples
        batches, written = self._batches(prompts), dict[int, list[Completion]]()
        for batch in batches:
            self._check_memory([prompts[index] for index in batch])
        for batch in batches:
            completions = self.writer.write([prompts[index] for index in batch])
            for place, index in enumerate(batch):
                written[index] = completions[place * samples : (place + 1) * samples]
        return [each for index in sorted(written) for each in written[index]]

    def _batches(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Prompts of similar lengths go together, since a batch reads the excess token by token."""
        lengths, batches = [len(self.writer.visible(each)) for each in prompts], list[list[int]]()
        for index in sorted(range(len(prompts)), key=lengths.__getitem__):
            has_room = batches and len(batches[-1]) < self.request.batch_size
            if has_room and lengths[index] - lengths[batches[-1][0]] <= self.request.tokens:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def _prompts(self, given: Sequence[Given]) -> list[Prompt]:
        texts = [each if isinstance(each, str) else self._rendered(each) for each in given]
        self.request.check_prompts(texts)
        prompts = []
        for each, tokens in zip(given, map(self.tokenizer.encode, texts), strict=True):
            if not isinstance(each, str):
                prompts.append(Prompt(tokens, [*self.stops, *self.end_of_turn()]))
            else:
                prompts.append(Prompt(tokens or self.start_tokens(), self.stops, bool(tokens)))
        return prompts

    def start_tokens(self) -> list[int]:
        """What comes before a text, and so stands in for an empty prompt."""
        own = self._markers([self.conventions.start_token])
        if own and not MARKER.search(self.separator):
            return list(own)
        if not (tokens := self.tokenizer.encode_continuation(self.separator)):
            raise UsageError(
                "The prompt has no tokens, and this run has no data.separator to start from. Give "
                "at least one word."
            )
        return tokens

    def _rendered(self, messages: list[Message]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise UsageError(f"A prompt must be text or a list of messages, not {messages!r:.40}.")
        record = {"prompt": list(messages)}
        checked = conversation_of(record, ["prompt"], "The prompt", lambda text: text).messages
        return compiled(self.tokenizer.chat_template).render(checked, add_generation_prompt=True)

    def end_of_turn(self) -> list[Stop]:
        """What the template writes after an answer, up to the end of its first marker."""
        ending = compiled(self.tokenizer.chat_template).end_of_turn
        if marker := MARKER.search(ending):
            texts = [marker[0], ending[: marker.end()]]
        else:
            texts = [ending.rstrip() or ending]
        return [Stop(text, "eos") for text in texts if text and not self.request.ignore_eos]

    def _check_memory(self, prompts: Sequence[Prompt]) -> None:
        """Refuse if not even two copies of each sample's state, or else its logits, would fit."""
        writer, rows = self.writer, len(prompts) * self.request.samples
        if rows == 1:
            return
        if offers(writer.model, Stateful):
            each = 2 * sum(state.nbytes for state in writer.model.initial_state(1).layers)
        else:
            longest = max(len(prompt.tokens) for prompt in prompts) + writer.tokens
            each = 2 * min(longest, writer.window or longest) * self.tokenizer.vocab_size
        device = writer.device
        is_gpu = device.type == "cuda"
        room = torch.cuda.mem_get_info(device)[1] if is_gpu else psutil.virtual_memory().total
        if rows * each > room:
            raise UsageError(
                f"{rows:,} samples at once need over {rows * each / 1e9:,.1f} GB, and "
                f"{device.type} has {room / 1e9:,.1f} GB. Lower "
                f"{'--samples' if len(prompts) == 1 else '--batch-size'}."
            )


class Chat:
    """A conversation. The model keeps its state or cache, so a turn reads only what is new.

    `messages` may be edited. If its text no longer starts with what was read, it is read again.
    """

    def __init__(self, generator: TextGenerator, system: str | None = None) -> None:
        require_unicode(system or "", "The system message")
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self._generator = generator
        self._context = new_context(generator.writer.model, 1, generator.writer.device)

    def say(self, text: str) -> str:
        """Add the user's message, and return the answer."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """The answer in pieces. Once it is whole, both messages are added to `messages`."""
        question, pieces = {"role": "user", "content": text}, []
        for (answer,) in self._generator.stream([*self.messages, question], self._context):
            pieces.append(answer.take())
            yield pieces[-1]
        self.messages += [question, {"role": "assistant", "content": "".join(pieces)}]
