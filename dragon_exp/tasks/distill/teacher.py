"""A frozen DINOv2 (Oquab et al., arXiv 2304.07193), whose features are the targets."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dragon_exp.data.reading.sources import content_hash, disk_cached, short_hash
from dragon_exp.errors import UsageError, require_extra, suggest
from dragon_exp.tasks.distill.config import TEACHERS, local_teacher

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which DINOv2 was trained on
# Only these keys of config.json are read, since some others can name code to download.
_ARCHITECTURE = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "hidden_act"),
    *("layer_norm_eps", "image_size", "patch_size", "qkv_bias", "use_swiglu_ffn", "use_mask_token"),
)
_ADVICE = f"Give {', '.join(TEACHERS)}, a name on huggingface.co, or a folder of save_pretrained."


class Teacher(nn.Module):
    """Its state dict is empty. The first call loads the network, onto the device given to `to`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        require_extra("task=distill", "transformers", "vision")
        self.name = name
        self.anchor: Tensor  # empty; it records where `to` has moved the module
        self.register_buffer("anchor", torch.empty(0, device="cpu"), persistent=False)
        try:
            stored = json.loads(self._file("config.json").read_bytes())
            if stored["model_type"] != "dinov2":
                raise ValueError(f"its model_type is {stored['model_type']}, not dinov2")
            self.width, self.patch_size = int(stored["hidden_size"]), int(stored["patch_size"])
        except json.JSONDecodeError as error:
            raise self._refusal(f"its config.json is not JSON ({error})") from None
        except KeyError as error:
            raise self._refusal(f"its config.json has no {error}") from None
        except (OSError, ValueError, TypeError) as error:
            raise self._refusal(error) from None
        self.architecture = {key: stored[key] for key in _ARCHITECTURE if key in stored}

    def digest(self, cache: Path) -> str:
        """A hash of the architecture and of the weights' contents, but not of their paths."""
        parts = [self.architecture, *(content_hash(file, cache) for file in self._weights)]
        return short_hash(repr(parts))

    def check(self, cache: Path) -> None:
        """Refuse weights that do not load. A success is cached, so only one launch pays for it."""
        key = f"loads as {self.architecture}"
        disk_cached(key, self._weights, cache, lambda: bool(self._load()))

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Features [B, 1 + patches, width] of pixels [B, 3, S, S] in 0..1, always in fp32."""
        network, x = self._network, pixels.to(self.anchor.device)
        x = (x - x.new_tensor(MEAN)[:, None, None]) / x.new_tensor(STD)[:, None, None]
        with torch.backends.cudnn.flags(enabled=False):  # it would round the patches to TF32
            return network(pixel_values=x).last_hidden_state

    @cached_property
    def _network(self) -> Any:
        """A cached property is no submodule, so no state dict has these weights."""
        return self._load().to(self.anchor.device)

    def _load(self) -> Any:
        from transformers import Dinov2Config, Dinov2Model
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            loaded: Any = Dinov2Model.from_pretrained(
                self._weights[0].parent,
                config=Dinov2Config(**self.architecture),
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                output_loading_info=True,
            )
        except Exception as error:  # a wrong type in config.json raises a bare Exception
            raise self._refusal(error) from None
        network, report = loaded
        if missing := sorted(report["missing_keys"]):  # which transformers fills at random
            raise self._refusal(f"its weights lack {missing[0]}")
        return network.requires_grad_(False).eval()

    @cached_property
    def _weights(self) -> list[Path]:
        folder = local_teacher(self.name)
        try:
            shards = sorted(folder.glob("model-*-of-*.safetensors")) if folder else []
            files = shards or [self._file("model.safetensors")]
            for file in files:
                with safe_open(file, framework="numpy"):
                    pass
        except (OSError, SafetensorError) as error:
            raise self._refusal(f"it has no whole model.safetensors ({error})") from None
        return files

    def _file(self, name: str) -> Path:
        if folder := local_teacher(self.name):
            return folder / name
        if self.name not in TEACHERS and (self.name.count("/") != 1 or self.name[0] in "./~"):
            raise UsageError(
                f"task.teacher={self.name} does not exist.{suggest(self.name, TEACHERS)} {_ADVICE}"
            )
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        repository = TEACHERS.get(self.name, self.name)
        try:  # the cached copy comes first, so that later launches need no network
            known = try_to_load_from_cache(repository, name)
            return Path(known if isinstance(known, str) else hf_hub_download(repository, name))
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            raise self._refusal(f"it is no folder, and {name} was not fetched: {error}") from None

    def _refusal(self, cause: object) -> UsageError:
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        return UsageError(f"Cannot load task.teacher={self.name}: {reason}. {_ADVICE}")
