"""The bytes that a step sends along a pipeline."""

from dragon_exp.parallel.pipeline.base import PipelineStrategy
from dragon_exp.training.callbacks.base import StepCallback


class PipelineTraffic(StepCallback):
    strategy: PipelineStrategy

    def on_step_end(self) -> None:
        if not self.module.writes_row:
            return
        messages = [m for part in self.strategy.ranks.gather(self.strategy.traffic()) for m in part]
        if messages:  # a launch's first row may come before its first step
            self.module.log("perf/pipeline_sent_bytes", sum(m.sent for m in messages))
            self.module.log("perf/pipeline_saved_bytes", sum(m.saved for m in messages))
