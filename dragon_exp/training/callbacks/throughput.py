"""Logs speed and memory. Validation, checkpoints and samples do not count as training time."""

from typing import Any, cast

from dragon_exp.data.text import TextDataset
from dragon_exp.hardware.devices import device_name, memory_mb, peak_flops, reset_peak_memory
from dragon_exp.training.callbacks.base import StepCallback
from dragon_exp.training.clock import StepClock


class Throughput(StepCallback):
    state_key = "Throughput"

    def __init__(self, clock: StepClock) -> None:
        self.clock = clock
        self._steps, self._logged_seconds = 0, 0.0  # since the last row, and the clock then

    def on_fit_start(self, *_: Any) -> None:
        self._peak = peak_flops(device_name(self.strategy.layout.accelerator))
        reset_peak_memory(self.strategy.root_device)

    def on_train_batch_start(self, *_: Any) -> None:
        self._steps += 1
        self.clock.start()

    def on_validation_start(self, *_: Any) -> None:
        self.clock.pause()

    def on_step_end(self) -> None:
        module, data = self.module, self.module.config.data
        if not module.writes_row:
            return
        self.clock.pause()
        module.log("perf/train_seconds", self.clock.seconds)
        tokens = data.batch_size * data.seq_len if data.seq_len else None
        if tokens:
            module.log("train/tokens", module.step * tokens)
        if self._steps:
            step_seconds = (self.clock.seconds - self._logged_seconds) / self._steps
            module.log("perf/step_seconds", step_seconds)
            if tokens:
                self._log_rates(tokens / step_seconds)
        module.log_dict({f"perf/{k}": v for k, v in memory_mb(self.strategy.root_device).items()})
        self._steps, self._logged_seconds = 0, self.clock.seconds

    def _log_rates(self, tokens_per_second: float) -> None:
        module, layout = self.module, self.strategy.layout
        module.log("perf/tokens_per_second", tokens_per_second)
        text = cast(TextDataset, module.batches.dataset)
        if flops := module.config.model.flops_per_token(text.vocab_size, text.seq_len):
            module.log("perf/tflops", flops * tokens_per_second / 1e12)
            if self._peak and layout.precision != "fp32":
                module.log("perf/mfu", flops * tokens_per_second / (self._peak * layout.world))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.clock.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.clock.seconds = self._logged_seconds = state_dict["seconds"]
