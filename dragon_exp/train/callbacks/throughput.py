"""How fast the steps go, apart from validation, checkpoints and samples, and in how much memory."""

import time
from typing import Any, cast

from dragon_exp.data.config import TextConfig
from dragon_exp.data.text import TextDataset
from dragon_exp.hardware.devices import device_name, memory_mb, reset_peak_memory, wait_for
from dragon_exp.hardware.flops import flops_per_token, peak_flops
from dragon_exp.train.callbacks.base import StepCallback


class Throughput(StepCallback):
    """The clock runs across steps and is read only where the host waits for the device anyway."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of steps, over the whole run
        self._since: float | None = None
        self._steps, self._elapsed = 0, 0.0

    def on_fit_start(self, *_: Any) -> None:
        self._peak = peak_flops(device_name(self.strategy.layout.accelerator))
        reset_peak_memory(self.strategy.root_device)

    def on_train_batch_start(self, *_: Any) -> None:
        self._steps += 1
        if self._since is None:
            self._since = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self.pause()

    def pause(self) -> None:
        """Stop the clock until the next step starts."""
        if self._since is not None:
            wait_for(self.strategy.root_device)
            elapsed, self._since = time.perf_counter() - self._since, None
            self._elapsed += elapsed
            self.seconds += elapsed

    def on_step_end(self) -> None:
        module, data = self.module, self.module.config.data
        if not module.writes_row:
            return
        self.pause()
        module.log("perf/train_seconds", self.seconds)
        tokens = data.batch_size * data.seq_len if isinstance(data, TextConfig) else None
        if tokens:
            module.log("train/tokens", module.step * tokens)
        if self._steps:
            step_seconds = self._elapsed / self._steps
            module.log("perf/step_seconds", step_seconds)
            if tokens:
                self._log_rates(tokens / step_seconds)
        module.log_dict({f"perf/{k}": v for k, v in memory_mb(self.strategy.root_device).items()})
        self._steps, self._elapsed = 0, 0.0

    def _log_rates(self, tokens_per_second: float) -> None:
        module, layout = self.module, self.strategy.layout
        module.log("perf/tokens_per_second", tokens_per_second)
        text = cast(TextDataset, module.batches.dataset)
        if flops := flops_per_token(module.config.model, text.vocab_size, text.seq_len):
            module.log("perf/tflops", flops * tokens_per_second / 1e12)
            if self._peak and layout.precision != "fp32":
                module.log("perf/mfu", flops * tokens_per_second / (self._peak * layout.world))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]
