"""The work that is timed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    n_layer: int
    n_embd: int
    n_neurons: int
    dropout: float
    batch_size: int
    seq_len: int
    device: str = "cuda"
    windows: int = 5  # timed, after the warm-up
    window: int = 10  # steps between the clock's waits for the device
    log_every: int = 10  # the Trainer's default
    lean: bool = False
    n_head: int = 4
    layout: str = "single"  # any other runs as one rank
    capture: str = "auto"
    options: tuple[str, ...] = ()  # overrides that change the layer
    vocab_size: int = 256  # any other is random tokens, in place of the default text
    is_gpt: bool = False

    @property
    def marked_steps(self) -> range:
        """The steps after which the clock is read. None precedes step 2, which is the capture."""
        first = max(self.window, 2)
        return range(first, first + self.windows * self.window + 1, self.window)

    @property
    def model(self) -> dict[str, float]:
        keys = ("n_layer", "n_embd", "n_head", "n_neurons", "dropout")
        return {key: getattr(self, key) for key in keys}


PAPER = Workload(6, 256, 32768, 0.1, batch_size=32, seq_len=512)
LONG = replace(PAPER, dropout=0.0, batch_size=2, seq_len=8192, windows=3)
SMALL = Workload(4, 128, 2048, 0.0, batch_size=16, seq_len=128, windows=20, window=100)
TRAINING = {
    "paper": PAPER,
    "lean": replace(PAPER, lean=True),
    "long": LONG,
    "small": SMALL,
    "small-100": replace(SMALL, log_every=100),  # as often as the authors' script logs
    "cpu": Workload(2, 64, 1024, 0.0, batch_size=16, seq_len=64, device="cpu", windows=30),
}
ON_BYTES = Workload(6, 256, 8192, 0.0, batch_size=64, seq_len=512)
VOCABULARY = replace(ON_BYTES, vocab_size=50257)
GPT = Workload(12, 768, 3072, 0.0, 16, 1024, n_head=12, vocab_size=50257, is_gpt=True)
TRAINING |= {
    "wide-512": Workload(8, 512, 16384, 0.0, batch_size=16, seq_len=1024, windows=3),
    "wide-1024": Workload(4, 1024, 16384, 0.0, batch_size=8, seq_len=1024, windows=3),
    "vocabulary": VOCABULARY,
    "gpt": GPT,
    "gpt-free": replace(GPT, options=("trainer.deterministic=false",)),
    "gpt-short": replace(GPT, options=("trainer.compile=false",)),
    "cpu-wide": replace(SMALL, n_layer=2, device="cpu", windows=8, window=3),
}
_SLOW = replace(PAPER, windows=3, window=5)
LAYERS = {
    "plus": replace(PAPER, options=("model.mixer=gated", "model.shifted_heads=2")),
    "delta": replace(PAPER, options=("model.mixer=delta", "model.shifted_heads=2")),
    "gelu": replace(_SLOW, options=("model.activation=gelu",)),
    "rwkv8": replace(_SLOW, options=("model.mixer=rwkv8",), lean=True, window=1),
    "mamba1": replace(_SLOW, options=("model.mixer=mamba1",), window=1),
    **{f"mamba{i}": replace(_SLOW, options=(f"model.mixer=mamba{i}",)) for i in (2, 3)},
}
TRAINING |= LAYERS
_HOST_BOUND = Workload(4, 256, 4096, 0.0, batch_size=32, seq_len=256, windows=10, window=50)
LAYOUTS = [
    *(replace(_HOST_BOUND, layout=name) for name in ("single", "ddp", "fsdp", "tensor", "hybrid")),
    *(replace(_HOST_BOUND, layout=name, capture="false", window=10) for name in ("ddp", "fsdp")),
]
# The same number of tokens a step, in short rows and in one long one.
LENGTHS = [replace(LONG, batch_size=32768 // t, seq_len=t, windows=2) for t in (4096, 32768)]
