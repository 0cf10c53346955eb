"""The arithmetic that a training step needs, and what a GPU can do at most."""

from dragon_exp.config.fields import Node
from dragon_exp.data.config import DragonConfig, GptConfig

# Dense bf16 TFLOP/s by NVIDIA's datasheets. The first name that a device's name contains counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
}


def flops_per_token(model: Node, vocab_size: int, length: int) -> int | None:
    """Matrix products of a forward and a backward pass, without recomputation or masked scores."""
    if isinstance(model, DragonConfig):
        d, n = model.n_embd, model.n_neurons
        # Half the scores forward and one product backward; or, if less, a state read and written.
        attention = min(3 * length * (n + model.n_head * d), 12 * d * n)
        return model.n_layer * (18 * d * n + attention) + _over_depth(model) + 6 * d * vocab_size
    if isinstance(model, GptConfig):
        d = model.n_embd
        weights = 4 * d * d + 2 * d * (model.n_neurons or 4 * d)
        return model.n_layer * 6 * (weights + length * d) + 6 * d * vocab_size
    return None


def _over_depth(model: DragonConfig) -> int:
    """Block attention: a key and a value for each candidate, a mix a layer, a summary a block."""
    if model.residual == "plain":
        return 0
    block = model.layers_per_block
    candidates = sum(sum(divmod(entries, block)) for entries in range(1, model.n_layer + 1))
    return 6 * model.n_embd**2 * (2 * candidates + model.n_layer + model.n_layer // block)


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_name), None)
