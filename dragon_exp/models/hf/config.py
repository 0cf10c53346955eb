"""The keys of `model=hf`."""

import json
from dataclasses import dataclass
from typing import Any

from dragon_exp.config.fields import keys_of, result
from dragon_exp.config.paths import absolute_if_local
from dragon_exp.config.schema import Config, ModelConfig
from dragon_exp.errors import UsageError, require_extra
from dragon_exp.models.hf.config_file import CONFIG_FILE, SOURCE, parse_config, read_config


@dataclass
class LoraConfig:
    rank: int | None = result(
        None, "Train adapters of this rank, and freeze the model.", least=1, most=2**16
    )
    targets: list[str] = result(
        [], "Modules to adapt, such as `[q_proj,v_proj]`, or `all-linear`; empty is peft's choice."
    )
    alpha: float | None = result(
        None, "An adapter is scaled by alpha / rank; null is the rank.", above=0
    )
    dropout: float = result(0.0, "Share of an adapter's inputs dropped.", least=0, below=1)
    also_train: list[str] = result([], "Modules to train in full, such as `[embed,lm_head]`.")


@dataclass
class HfConfig(ModelConfig):
    name: str = "hf"
    pretrained: str | None = result(None, "A causal language model's name or folder.")
    architecture: str | None = result(None, "Or a type to build from scratch, such as `llama`.")
    options: dict[str, Any] = result({}, "Keys of its transformers config, by name.")
    lora: LoraConfig = result(LoraConfig(), "Low-rank adapters.")
    pretrained_config: str | None = result(
        None, "The launch copies config.json here, so that the run opens offline.", by_content=True
    )
    remote_code: bool = result(False, "The model brings its own code. `--trust-code` sets it.")

    implementation = "dragon_exp.models.hf.model.HfModel"
    conversion = "dragon_exp.models.hf.conversion.convert_adapters"
    title = "a transformers model"
    is_from_library = True

    @property
    def own_tokenizer(self) -> str | None:
        return self.pretrained

    @property
    def foreign_code(self) -> str | None:
        return f"the code that comes with {self.pretrained}" if self.remote_code else None

    def keys_when_trusted(self) -> dict[str, Any]:
        return {"remote_code": True} if self.pretrained else {}

    def hub_files(self) -> dict[str, list[str]]:
        return {"pretrained": [self.pretrained, CONFIG_FILE]} if self.pretrained else {}

    def check(self, config: Config) -> None:
        if self.pretrained and self.architecture:
            raise UsageError(
                "model.pretrained and model.architecture are both set. To fine-tune, start from "
                "model=hf and set only model.pretrained."
            )
        if not self.pretrained and not self.architecture:
            raise UsageError(
                "model=hf needs model.pretrained=NAME_OR_FOLDER, or model.architecture=llama to "
                "train from scratch."
            )
        for key in ("pretrained_config", "remote_code"):
            if self.is_set(key) and not self.pretrained:
                raise UsageError(f"model.{key} needs model.pretrained. Remove it.")
        for key in keys_of(self.lora) if self.lora.rank is None else ():
            if getattr(self.lora, key) != getattr(LoraConfig(), key):
                raise UsageError(f"model.lora.{key} needs model.lora.rank. Set that too.")
        if config.memory.recompute_every > 1:
            raise UsageError(
                "A transformers model recomputes its layers one by one. Set "
                "memory.recompute_every=1."
            )
        self.require_extra()

    def require_extra(self) -> None:
        for module in ["transformers", *["peft"] * bool(self.lora.rank)]:
            require_extra("model=hf", module, "hf")

    def make_paths_absolute(self) -> None:
        self.pretrained = self.pretrained and absolute_if_local(self.pretrained)

    def keep_as_stored(self, stored: ModelConfig) -> None:
        if isinstance(stored, HfConfig) and stored.pretrained == self.pretrained:
            self.pretrained_config = stored.pretrained_config
            self.remote_code &= stored.remote_code

    def resolve(self, config: Config) -> None:
        if not self.pretrained:
            return
        known = parse_config(self.pretrained_config or "{}", "model.pretrained_config")
        if known.get(SOURCE) != self.pretrained:  # it may be the copy of an inherited model's
            known = read_config(self.pretrained)
            self.pretrained_config = json.dumps(known)
        self.remote_code &= "auto_map" in known


CHOICES = [HfConfig]
