"""The keys that the built-in models share, and the GPT's."""

from dataclasses import dataclass, replace

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import result
from dragon_exp.config.schema import Config, ModelConfig
from dragon_exp.errors import UsageError


@dataclass
class SizedModel(ModelConfig):
    n_layer: int = result(4, "Layers.", least=1, most=4096)
    n_embd: int = result(64, "Width of the residual stream.", least=2, most=2**20)
    n_head: int = result(4, "Heads.", least=1, most=2**16)
    dropout: float = result(0.0, "Share of units dropped.", least=0, below=1)

    def check_rotary_pairs(self, key: str) -> None:
        if getattr(self, key) % (2 * self.n_head):
            raise UsageError(
                f"model.{key} ({getattr(self, key)}) must be a multiple of {2 * self.n_head}, "
                "which is twice model.n_head, since each head rotates pairs."
            )

    def check_at_most(self, key: str, limit: str) -> None:
        if self.is_set(key) and getattr(self, key) > (most := getattr(self, limit)):
            raise UsageError(f"model.{key} can be at most model.{limit}, which is {most}.")


@dataclass
class GptConfig(SizedModel):
    name: str = "gpt"
    n_neurons: int | None = result(
        None, "Width of each MLP; null is 4 × `n_embd`.", least=1, below=2**31
    )
    shifted_heads: int = result(0, "Heads whose keys are those of the token before.", least=0)

    implementation = "dragon_exp.models.gpt.GPT"
    title = "a GPT"

    @classmethod
    def for_subclass(cls) -> type["GptConfig"]:
        return OwnGpt

    def shrunk(self) -> "GptConfig":
        return replace(self, n_layer=min(self.n_layer, 4))

    def compilable_width(self) -> int:
        return 0 if self.has_own_code else self.n_layer * self.n_embd

    def flops_per_token(self, vocab_size: int, seq_len: int) -> int | None:
        if self.has_own_code:
            return None
        d = self.n_embd
        weights = 4 * d * d + 2 * d * (self.n_neurons or 4 * d)
        return self.n_layer * 6 * (weights + seq_len * d) + 6 * d * vocab_size

    def check(self, config: Config) -> None:
        self.check_rotary_pairs("n_embd")
        self.check_at_most("shifted_heads", "n_head")


@dataclass
class OwnGpt(Custom, GptConfig):
    name: str = "gpt"


CHOICES = [GptConfig]
