"""The choices `task=module` and `optimizer=module`."""

from dataclasses import dataclass

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import result
from dragon_exp.config.schema import Config, OptimizerConfig, TaskConfig
from dragon_exp.errors import UsageError

_LAYOUTS = ("single", "ddp", "fsdp", "hsdp")
_ADOPT = "dragon_exp.tasks.module.adopt.adopt"
_OWN = "Always null: `configure_optimizers` sets it."


@dataclass
class ModuleTaskConfig(TaskConfig):
    name: str = "module"

    implementation = "dragon_exp.tasks.module.task.ModuleTask"
    experiment = "dragon_exp.tasks.module.experiment.ModuleExperiment"
    adopts_model = _ADOPT
    calls_hooks = True

    def check(self, config: Config) -> None:
        _check_model_and_layout("task", config)
        if config.trainer.capture is True:
            raise UsageError(
                "trainer.capture=true would replay training_step without its Python code, such as "
                "self.log. Set it to auto."
            )


@dataclass
class ModuleOptimizerConfig(OptimizerConfig):
    name: str = "module"
    lr: float | None = result(None, _OWN, least=0)  # type: ignore[assignment]
    weight_decay: float | None = result(None, _OWN, least=0)  # type: ignore[assignment]
    weight_decay_final: float | None = result(None, _OWN, least=0)

    implementation = "dragon_exp.tasks.module.optimizer.build_module_optimizer"
    adopts_model = _ADOPT

    def check(self, config: Config) -> None:
        super().check(config)
        _check_model_and_layout("optimizer", config)
        for key in ("lr", "weight_decay", "weight_decay_final"):
            if getattr(self, key) is not None:
                raise UsageError(
                    f"optimizer.{key} has no effect with optimizer=module, where "
                    "configure_optimizers decides. Set your module's own key, such as model.lr."
                )


def _check_model_and_layout(group: str, config: Config) -> None:
    if not isinstance(config.model, Custom):
        raise UsageError(
            f"{group}=module needs your LightningModule. Add model=custom "
            "model._target_=my_package.MyModule."
        )
    if config.parallel.name not in _LAYOUTS:
        raise UsageError(
            f"{group}=module needs the whole module on each rank, and parallel="
            f"{config.parallel.name} takes it apart. Use parallel=fsdp or ddp."
        )


CHOICES = [ModuleTaskConfig, ModuleOptimizerConfig]
