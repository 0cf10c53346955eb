"""`python -m dragon_exp -m [overrides]`"""

import argparse

from dragon_exp.cli.closing import continuation, print_next, print_outcomes, shown
from dragon_exp.cli.options import sources_of
from dragon_exp.errors import UsageError
from dragon_exp.sweep.multirun import run_sweep


def run(options: argparse.Namespace) -> int:
    if options.cfg:
        raise UsageError("--cfg prints one job's config. Remove -m, and give one value a key.")
    result = run_sweep(
        options.overrides, sources_of(options), options.trust_code, options.jobs or 1
    )
    print_outcomes("job, best first", [job.to_json() for job in result.jobs])
    path, best = shown(result.dir), result.jobs[0]
    is_done = all(job.status == "finished" for job in result.jobs) and not result.signal
    again = ["-m", *(["--jobs", str(options.jobs)] if options.jobs else [])]
    print_next(
        [
            *([] if is_done else [[*again, *continuation(options, path)]]),
            ["compare", path],
            *([["eval", shown(best.dir)]] if best.status == "finished" else []),
        ]
    )
    return result.exit_code
