"""Schema: what is trained, on which data, to which objective."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import Custom, Node, execution, result
from dragon_exp.models.dragon.lowbit.config import QuantConfig


@dataclass
class SizedModel(Node):
    n_layer: int = result(4, "Layers.", least=1, most=4096)
    n_embd: int = result(64, "Width of the residual stream.", least=2, most=2**20)
    n_head: int = result(4, "Heads.", least=1, most=2**16)
    dropout: float = result(0.0, "Share of units dropped.", least=0, below=1)


@dataclass
class DragonConfig(SizedModel):
    name: str = "dragon"
    n_neurons: int = result(512, "Neurons over all heads.", least=2, below=2**31)
    decay: Literal["none", "alibi", "learned"] = result("none", "How each head's state fades.")
    decay_slopes: list[float] | None = result(
        None, "A slope for each head, γ = exp(-slope), in place of ALiBi's.", above=0
    )
    executor: Literal["auto", "dense", "recurrent", "chunked", "fused"] = execution(
        "auto", "How the layer is computed."
    )
    residual: Literal["plain", "block_attention"] = result(
        "plain", "What a layer reads: the last one's output, or also a mix of earlier blocks'."
    )
    layers_per_block: int = result(2, "For `block_attention`: entries in a summary.", least=1)
    residual_heads: int = result(4, "For `block_attention`: heads of the mix.", least=1)
    quant: QuantConfig = result(QuantConfig(), "Low-bit options.")


@dataclass
class GptConfig(SizedModel):
    name: str = "gpt"
    n_neurons: int | None = result(
        None, "Width of each MLP; null is 4 × `n_embd`.", least=1, below=2**31
    )


@dataclass
class DataConfig(Node):
    batch_size: int = result(16, "Rows in a step, over all ranks.", least=1, most=2**22)
    micro_batch_size: Literal["auto"] | int | None = execution(
        None,
        "Rows in one pass on one rank; `auto` is the most that fit, and null as many as the "
        "layout and `memory.budget_mb` allow.",
        least=1,
    )


@dataclass
class TextConfig(DataConfig):
    name: str = "text"
    path: str | None = result(
        None, "A file, folder or glob; null is Python's standard library.", by_content=True
    )
    val_path: str | None = result(
        None, "Validation data; null holds out the end of `path`.", by_content=True
    )
    url: str | None = result(None, "A file to download once, if `path` is null.", by_content=True)
    sha256: str | None = result(None, "The checksum that `url` must have.", by_content=True)
    dataset: str | None = result(
        None, "A Hugging Face data set, by name or folder, in place of `path`.", by_content=True
    )
    dataset_config: str | None = result(None, "Its configuration (subset).", by_content=True)
    dataset_revision: str | None = result(None, "Its commit or tag on the hub.", by_content=True)
    dataset_split: str = result("train", "Its split to train on.", by_content=True)
    dataset_val_split: str | None = result(
        None, "Its split to validate on; null is `val_path` or `val_fraction`.", by_content=True
    )
    dataset_max_rows: int | None = result(
        None, "Read only the first rows of each split.", least=1, by_content=True
    )
    encoding: str = result("utf-8-sig", "Encoding of text and JSON Lines.", by_content=True)
    tokenizer: str = result(
        "bytes", "`bytes`, a Hugging Face name, or a tokenizer.json or its folder.", by_content=True
    )
    separator: str = result("\n\n", "Text between documents; `\\n` and `\\t` are understood.")
    text_field: str = result("text", "The field or column that holds a document.")
    prompt_field: str = result("prompt", "Without `text_field`: the part masked from the loss.")
    completion_field: str = result("completion", "Without `text_field`: the part learned.")
    seq_len: int = result(64, "Tokens in a row.", least=1, most=2**24)
    val_fraction: float = result(0.1, "Share held out, without `val_path`.", above=0, below=1)
    val_max_tokens: int = result(2_000_000, "Most targets in a validation.", least=1)
    cache_dir: str | None = execution(None, "Where tokens are cached; null is the user's cache.")


@dataclass
class CustomData(Custom, DataConfig):
    val_fraction: float = result(0.1, "Share of a map-style dataset held out.", above=0, below=1)


@dataclass
class LmConfig(Node):
    name: str = "lm"
