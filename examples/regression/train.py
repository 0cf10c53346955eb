"""The regression through the Python API. Arguments are overrides, as on the command line.

python examples/regression/train.py parallel=fsdp
"""

import sys
from pathlib import Path

import dragon_exp


def main() -> None:
    overrides = ["experiment=regression", *sys.argv[1:]]
    config = dragon_exp.compose(overrides, config_dir=Path(__file__).parent)
    config.run.tags = [*config.run.tags, "example"]  # a config may be edited before it is run
    result = dragon_exp.train(config)
    model = dragon_exp.load(result, trust_code=True).model
    print(f"{result.status} at step {result.step}, in {result.dir}")
    print("frozen.weight", model.frozen.weight.tolist())
    print("active", model.active.tolist())


if __name__ == "__main__":  # each rank imports this file again
    main()
