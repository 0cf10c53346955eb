"""A causal language model of transformers, as a module from tokens to logits."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.models.base import grown
from dragon_exp.models.contracts import Cached, Conventions, Head, Headed, Isolating
from dragon_exp.models.head import LinearHead
from dragon_exp.models.hf import lora
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.models.hf.config_file import in_one_line
from dragon_exp.runs.console import log

# Other architectures may take the same positions, and silently attend across documents.
ISOLATING = (
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
    *("mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
PLAIN_HEADS = {*ISOLATING} - {"granite"}  # these return the head's output as it is
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # as architectures call it


class HfModel(nn.Module):
    """The arguments are the keys under `model`. `causal_lm` is transformers' own module.

    The parameters have transformers' names. A pretrained model's are empty until a run or a
    checkpoint fills them, so that building one reads no weights.
    """

    causal_lm: Any

    def __init__(self, vocab_size: int, **keys: Any) -> None:
        super().__init__()
        self.options = HfConfig(**keys)
        self.options.require_extra()
        model, self.conventions = _build(self.options, vocab_size)
        # Sharing these tables, and not holding the model as a child, adds no prefix to the names.
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(model)[name] for name in tables}, causal_lm=model)
        if not self.options.remote_code and _has_plain_head(model):
            model.get_output_embeddings().__class__ = LinearHead
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in arguments), "")
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def forward(
        self, tokens: Tensor, starts: Tensor | None = None, head: Head | None = None
    ) -> Tensor:
        """Logits [B, T, vocab] for tokens [B, T]. Bool `starts` [B, T] marks new documents."""
        self.conventions.check_length(tokens.shape[1], "A row")
        options: dict[str, Any] = {"use_cache": False}
        if starts is not None:  # transformers masks attention wherever the positions start again
            places = torch.arange(tokens.shape[1], device=tokens.device)
            options["position_ids"] = places - (places * starts).cummax(1).values
        if head is None:
            return self._call(tokens, **options).logits
        with self.causal_lm.get_output_embeddings().computed_by(head):
            return self._call(tokens, **options).logits.loss

    def head_modules(self) -> Sequence[nn.Module]:
        return [self, self.causal_lm, self.causal_lm.get_output_embeddings()]

    def read_with_cache(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        # Given several tokens at once, transformers' Mamba would forget the state in its cache.
        is_recurrent = any(getattr(cache, "is_linear", ()))
        for piece in tokens.split(1, dim=1) if is_recurrent else [tokens]:
            output = self._call(
                piece, use_cache=True, **{self._cache_name: cache} | self._last_only
            )
            cache = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits[:, -1], cache

    def lacks(self, protocol: type) -> str | None:
        kind = self.causal_lm.config.model_type
        if protocol is Isolating and (kind not in ISOLATING or self.options.remote_code):
            return f"only these types are known to keep documents apart: {', '.join(ISOLATING)}"
        if protocol is Headed:
            is_plain = type(self.causal_lm.get_output_embeddings()) is LinearHead
            return None if is_plain else "its logits may be more than one product"
        # transformers' RWKV mixes up the rows of a batch when it reads one token from its cache.
        has_cache = self._cache_name and kind != "rwkv"
        return "it has no usable cache" if protocol is Cached and not has_cache else None

    def _call(self, tokens: Tensor, **options: Any) -> Any:
        self.causal_lm.training = self.training
        return self.causal_lm(input_ids=tokens, **options)

    def layer_modules(self) -> Sequence[nn.Module]:
        return list(self._layer_list()[1])

    def _layer_list(self) -> tuple[str, nn.ModuleList]:
        """Of the model's lists of modules, the one with the most parameters, and its name."""
        lists = [(k, each) for k, each in self.named_modules() if isinstance(each, nn.ModuleList)]
        return max(
            lists,
            key=lambda pair: sum(p.numel() for p in pair[1].parameters()),
            default=("", nn.ModuleList()),
        )

    def hidden_matrices(self) -> Sequence[str]:
        prefix, layers = self._layer_list()
        # A short convolution's weight is [channels, 1, width], which is no matrix.
        return [
            name
            for name, p in layers.named_parameters(prefix)
            if p.requires_grad and p.ndim >= 2 and (p.ndim == 2 or p.shape[1] > 1)
        ]

    def initial_value(self, name: str, generator: torch.Generator) -> Tensor:
        parameter = self.get_parameter(name)
        if lora.is_adapter(name):
            return lora.initial_adapter(name, parameter.shape, generator)
        if not self.options.pretrained:
            return parameter.detach()  # as transformers drew it
        return grown(self._pretrained[lora.plain_name(name)], parameter.shape).to(parameter.dtype)

    def initial_buffers(self) -> dict[str, Tensor]:
        names = self.state_dict().keys() & dict(self.named_buffers(remove_duplicate=False)).keys()
        weights = self._read_pretrained() if names and self.options.pretrained else {}
        return {name: weights[name] for name in names & weights.keys()}

    @cached_property
    def _pretrained(self) -> dict[str, Tensor]:
        return self._read_pretrained()

    def _read_pretrained(self) -> dict[str, Tensor]:
        from dragon_exp.models.hf.pretrained import read_pretrained

        return read_pretrained(self.options)

    def check_start(self, config: Config, added_tokens: int) -> None:
        pretrained, embedding = self.options.pretrained, self.causal_lm.get_input_embeddings()
        if pretrained and config.run.init_from is None:
            self._read_pretrained()  # so the download happens once, and not on every rank
            if config.data.tokenizer not in (None, pretrained):
                log.warning(
                    f"data.tokenizer={config.data.tokenizer} is not the tokenizer of {pretrained}. "
                    "Unless their tokens are the same, its embeddings will not fit the text."
                )
        if added_tokens and not embedding.weight.requires_grad:
            log.warning(
                "data.chat_template adds tokens, and LoRA freezes their embeddings. To train them, "
                "add model.lora.also_train=[embed,lm_head]."
            )


def _build(keys: HfConfig, vocab_size: int) -> tuple[Any, Conventions]:
    """The buffers get real values even on meta, since checkpoints lack the rotary frequencies."""
    is_meta = torch.get_default_device().type == "meta"
    with ExitStack() as stack:
        if is_meta:
            stack.enter_context(torch.device("cpu"))
        from transformers import AutoModelForCausalLM

        from dragon_exp.models.hf.architecture import build_config

        stack.enter_context(_explaining())
        config = build_config(keys, vocab_size)
        if is_meta or keys.pretrained:
            stack.enter_context(register_module_parameter_registration_hook(_on_meta))  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=keys.remote_code
        )
        conventions = _conventions(model, keys)
        if keys.lora.rank:
            lora.add_adapters(model, keys.lora, conventions.modules)
    if keys.pretrained and not is_meta:
        _allocate(model)
    return model, conventions


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a bad value fails anywhere in a config's or a model's constructor
        if type(torch.empty(0)) is not Tensor:  # on fake tensors, `plan` tries again on real ones
            raise
        raise UsageError(
            f"Cannot build the model: {in_one_line(error)}. Check model.options and model.lora."
        ) from error


def _has_plain_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    is_capped = getattr(model.config, "final_logit_softcapping", None)
    is_linear = type(head) is nn.Linear and head.bias is None
    return model.config.model_type in PLAIN_HEADS and is_linear and not is_capped


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta:  # so a tied weight stays the same object
        return parameter
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _allocate(model: nn.Module) -> None:
    """Unlike `to_empty`, this keeps the buffers' values and the ties between weights."""
    made = {
        p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad)
        for p in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, made[parameter])


def _conventions(model: Any, keys: HfConfig) -> Conventions:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    # Of two modules with a tied weight, the first gives the parameter its name.
    owners = {id(p): name.rpartition(".")[0] for name, p in model.named_parameters()}
    ends = {"embed": model.get_input_embeddings(), "lm_head": model.get_output_embeddings()}
    eos = getattr(config, "eos_token_id", None)
    return Conventions(
        modules={word: owners[id(end.weight)] for word, end in ends.items() if end is not None},
        window=positions if keys.pretrained else None,
        most_tokens=None if getattr(config, "rope_parameters", None) else positions,
        start_token=getattr(config, "bos_token_id", None),
        end_tokens=[eos] if isinstance(eos, int) else eos or [],
    )
