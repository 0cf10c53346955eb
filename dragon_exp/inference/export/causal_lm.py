"""Gives a model from tokens to logits the interface of transformers.

This code runs in the exported model file, where it needs only torch and transformers.
"""

from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from dragon_exp.models.contracts import State

PREFILL = 1024  # tokens that the state reads at once
_NARROW = (torch.bfloat16, torch.float16)


def always_as_written(*_: Any) -> str:
    """An exported model has no fast executors. This and `nothing` stand in for choosing one."""
    return "autograd"


def nothing(*_: Any) -> None:
    return None


class CausalLMConfig(PreTrainedConfig):
    """`options` go to the model's constructor. Without a state, `generate` sees `window` tokens."""

    model_type = "dragon_exp"
    keys_to_ignore_at_inference = ("cache", "past_key_values")


class StateCache:
    """The model's state, in the place of a cache of keys and values. Its size is constant."""

    is_compileable = False

    def __init__(self, state: State) -> None:
        self.state = state

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.state.position)

    def reorder_cache(self, rows: Tensor) -> None:
        layers = tuple(x[rows.to(x.device)] for x in self.state.layers)
        self.state = self.state._replace(layers=layers)


class CausalLM(PreTrainedModel, GenerationMixin):
    config_class = CausalLMConfig
    base_model_prefix = "model"
    _is_stateful = True  # a state cannot step back, which assisted generation needs
    _keep_in_fp32_modules_strict = ("mixer", "decay_logit")  # a decay near 1 needs the digits
    build: Any  # makes the model from `config.options`

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        with torch.device("cpu"):  # on meta, tensors that no file holds would have no values
            self.model = self.build(config.options)
        stored = self.model.state_dict().keys()
        self.constants = {k: x for k, x in self.model.named_buffers() if k not in stored}
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """transformers empties the buffers that no file holds, and then calls this."""
        for name, value in self.constants.items():
            if module is self.model.get_submodule(name.rpartition(".")[0]):
                self.model.get_buffer(name).copy_(value)

    def get_input_embeddings(self) -> nn.Module:
        return next(each for each in self.modules() if isinstance(each, nn.Embedding))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: StateCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        past_key_values: StateCache | None = None,  # `cache`, as older transformers call it
    ) -> Any:
        """`attention_mask` [B, all tokens so far] may mark padding at either end of a row."""
        cache = cache or past_key_values
        seen = cache.get_seq_length() if cache else 0
        if cache is None and use_cache and self.config.has_state:
            state = self.model.initial_state(len(input_ids))
            layers = (x.float() if x.dtype in _NARROW else x for x in state.layers)
            cache = StateCache(state._replace(layers=tuple(layers)))
        starts = _starts(attention_mask, input_ids, seen)
        dtype = min((p.dtype for p in self.parameters()), key=lambda dtype: dtype.itemsize)
        # With narrow weights it computes as in training, where sums over the past are in fp32.
        with torch.autocast(input_ids.device.type, dtype) if dtype in _NARROW else nullcontext():
            if cache is None:
                logits = self._read_whole(input_ids, starts)
            else:
                logits = self._read_on(input_ids, starts, cache)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        output = CausalLMOutputWithPast(loss, logits, cache)
        return output.to_tuple() if return_dict is False else output

    def _read_whole(self, tokens: Tensor, starts: Tensor) -> Tensor:
        """Each row's padding is moved to its end, where no token can read it."""
        places, length = torch.arange(tokens.shape[1], device=tokens.device), tokens.shape[1]
        if not starts.any():
            return self.model(tokens)
        logits = self.model(tokens.gather(1, (places + starts[:, None]) % length))
        return logits.take_along_dim(((places - starts[:, None]) % length)[..., None], 1)

    def _read_on(self, tokens: Tensor, starts: Tensor, cache: StateCache) -> Tensor:
        """A row's state is cleared where its text starts. Only distances in the text matter."""
        length, logits = tokens.shape[1], []
        inner = {start for start in starts.tolist() if 0 <= start < length}
        for start, stop in pairwise(sorted({*range(0, length, PREFILL), *inner, length})):
            state, is_new = cache.state, starts == start
            if start in inner:
                layers = (x * ~is_new.view(-1, *[1] * (x.ndim - 1)) for x in state.layers)
                state = state._replace(layers=tuple(layers))
            part, cache.state = self.model.advance(tokens[:, start:stop], state)
            logits.append(part)
        return torch.cat(logits, 1)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        cache: StateCache | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool | None = True,
        past_key_values: StateCache | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        if cache := cache or past_key_values:
            input_ids = input_ids[:, cache.get_seq_length() :]
        elif window := self.config.window:
            input_ids = input_ids[:, -window:]
            attention_mask = None if attention_mask is None else attention_mask[:, -window:]
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        return inputs | {"cache": cache, "use_cache": use_cache}


def _starts(mask: Tensor | None, tokens: Tensor, seen: int) -> Tensor:
    """[B]: the index in `tokens` at which each row's text starts, negative if it has started."""
    if mask is None:
        return tokens.new_full([len(tokens)], -seen)
    if mask.shape != (len(tokens), seen + tokens.shape[1]):
        raise ValueError("attention_mask needs an entry for each token, those in the cache too.")
    is_text = mask.bool()
    if ((is_text & ~F.pad(is_text, (1, -1))).sum(1) > 1).any():
        raise ValueError(
            "This model cannot skip padding inside a text. To generate in a batch, set the "
            "tokenizer's padding_side to left."
        )
    return (is_text.cumsum(1) == 0).sum(1) - seen
