"""Read `hydra.sweeper` and `hydra.launcher`, whose config groups are in conf/hydra/plugins/."""

from collections.abc import Mapping
from typing import Any

from omegaconf import BooleanNode, FloatNode, IntegerNode, StringNode, ValidationError

from dragon_exp.config.compose import resolve
from dragon_exp.errors import UsageError

# A YAML group declares no types, and `${oc.env:NAME}` always gives text.
_KEYS_BY_TYPE: dict[Any, str] = {
    IntegerNode: """n_trials n_jobs seed n_startup_trials n_ei_candidates population_size nodes
        tasks_per_node cpus_per_task cpus_per_gpu gpus_per_node gpus_per_task mem_gb timeout_min
        signal_delay_s max_num_timeout array_parallelism""",
    FloatNode: "max_failure_rate prior_weight sigma0 mutation_prob crossover_prob swapping_prob",
    BooleanNode: """multivariate constant_liar consider_prior consider_magic_clip consider_endpoints
        consider_pruned_trials warn_independent_sampling use_separable_cma stderr_to_stdout""",
    StringNode: "name study_name submitit_folder gres",
}


def read_options(node: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The keys of the node `name` that are not null, each converted to its type."""
    options = {key: value for key, value in resolve(node).items() if value is not None}
    for kind, keys in _KEYS_BY_TYPE.items():
        for key in options.keys() & keys.split():
            try:
                options[key] = kind().validate_and_convert(options[key])
            except ValidationError:
                wanted = kind.__name__.removesuffix("Node").lower()
                raise UsageError(f"{name}.{key} must be of type {wanted}.") from None
    return options
