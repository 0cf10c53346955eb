"""The transformers config that the keys of `model=hf` describe."""

import inspect
import re
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from dragon_exp.errors import UsageError, suggest
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.models.hf.config_file import cannot_load, parse_config

ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flex_attention")
CAUSAL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_SET_BY_RUN = ("dtype", "torch_dtype", "use_cache", "return_dict", "output_hidden_states")
# Through these keys, a stranger's config.json could name a kernel to download and run.
_NAMES_CODE = re.compile(r"^_|_implementation|^(fusion|distributed|kernel)_config$")
_DRAWS = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter_noise")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def build_config(keys: HfConfig, vocab_size: int | None) -> Any:
    """Its vocabulary has at least `vocab_size` tokens. None leaves the model's own size."""
    given = _pretrained_settings(keys) if keys.pretrained else {}
    kind, options = _config_class(keys, given), dict(keys.options)
    attention = options.pop("attn_implementation", None)
    if attention not in (None, *ATTENTIONS):
        raise UsageError(f"model.options.attn_implementation must be {' or '.join(ATTENTIONS)}.")
    options = _checked_options(options, kind, given)
    if not keys.pretrained:  # the defaults are those of some other tokenizer
        given = {key: None for key in _TOKEN_IDS if key in _parameters(kind)}
    config = kind(**_without_code(_merged(given, options)), attn_implementation=attention)
    config.name_or_path = keys.pretrained or ""
    _require_causal(config)
    text = config.get_text_config()
    _check_heads(text)
    if vocab_size is not None:
        is_own_size = keys.pretrained or "vocab_size" in options
        text.vocab_size = max(text.vocab_size, vocab_size) if is_own_size else vocab_size
    for part, chosen in ((config, options), (text, options.get("text_config", options))):
        # Masks from torch's generator would differ from one layout to another.
        for key, value in list(vars(part).items()):
            if _DRAWS.search(key) and isinstance(value, float) and key not in chosen:
                setattr(part, key, 0.0)
    return config


def _pretrained_settings(keys: HfConfig) -> dict[str, Any]:
    settings = parse_config(keys.pretrained_config or "", "model.pretrained_config")
    if settings.get("quantization_config"):
        raise UsageError(
            f"model.pretrained={keys.pretrained} is quantized, and training needs its weights as "
            "floats. Name the model that it was made from."
        )
    return {key: value for key, value in settings.items() if key not in _SET_BY_RUN}


def _config_class(keys: HfConfig, settings: dict[str, Any]) -> Any:
    if keys.remote_code:
        return type(AutoConfig.from_pretrained(keys.pretrained, trust_remote_code=True))
    name, known = str(settings.get("model_type", keys.architecture)), CAUSAL_TYPES
    if name in known:
        return CONFIG_MAPPING[name]
    if not keys.pretrained:
        raise UsageError(
            f"model.architecture={name} is not a causal language model of transformers."
            f"{suggest(name, known)} Give a model_type, such as llama, qwen3 or gpt2."
        )
    if "auto_map" in settings:
        raise UsageError(
            f"Opening {keys.pretrained} would import and run the code that comes with it. If you "
            "trust it, pass --trust-code (in Python, trust_code=True)."
        )
    raise cannot_load(keys.pretrained, f"transformers has no causal language model of type {name}")


def _require_causal(config: Any) -> None:
    """transformers also lists encoders such as BERT, in which a token sees its own target."""
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_masked |= config.model_type in ("xlnet", "cpmant")
    if config.is_encoder_decoder or (is_masked and not getattr(config, "is_decoder", False)):
        raise UsageError(
            f"A model of type {config.model_type} lets a token read later tokens too. "
            "Choose a causal language model."
        )


def _check_heads(config: Any) -> None:
    """transformers would build the model, and fail only in its first forward pass."""
    heads, shared = (vars(config).get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared:
        raise UsageError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({shared}). "
            "Set both in model.options."
        )


def _parameters(kind: Any) -> set[str]:
    return set(inspect.signature(kind.__init__).parameters) - {"self", "args", "kwargs"}


def _checked_options(options: dict[str, Any], kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The options by the architecture's own names. transformers would ignore an unknown one."""
    known = _parameters(kind) | given.keys() | kind.attribute_map.keys()
    for key in options:
        if key in _SET_BY_RUN or _NAMES_CODE.search(key):
            fix = "Use trainer.precision" if key.endswith("dtype") else "Remove it"
            raise UsageError(f"model.options.{key} is set by the run. {fix}.")
        if key not in known:
            is_rope = key.startswith("rope_") and "rope_parameters" in known
            near = f" Did you mean rope_parameters.{key}?" if is_rope else suggest(key, known)
            raise UsageError(
                f"model.options.{key} is not a key of {kind.__name__}.{near} See that class in "
                "transformers' documentation."
            )
    if given and "vocab_size" in options:
        raise UsageError("A pretrained model keeps its vocab_size. Remove it from model.options.")
    return {kind.attribute_map.get(key, key): value for key, value in options.items()}


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _without_code(node: Any) -> Any:
    if isinstance(node, dict):
        return {k: _without_code(v) for k, v in node.items() if not _NAMES_CODE.search(str(k))}
    return [_without_code(each) for each in node] if isinstance(node, list) else node
