"""`python -m dragon_exp -m [overrides]`"""

import argparse

from dragon_exp.cli.options import sources_of
from dragon_exp.cli.output import code_flags, display_path, print_jobs, print_next, resume_arguments
from dragon_exp.errors import UsageError
from dragon_exp.sweep.multirun import run_sweep


def run(options: argparse.Namespace) -> int:
    if options.cfg:
        raise UsageError("--cfg prints one job's config. Remove -m, and give each key one value.")
    result = run_sweep(
        options.overrides, sources_of(options), options.trust_code, options.jobs or 1
    )
    print_jobs("job, best first", [job.to_json() for job in result.jobs])
    path, best = display_path(result.dir), result.jobs[0]
    commands = [["compare", path]]
    if result.signal or any(job.status != "finished" for job in result.jobs):
        jobs = ["--jobs", str(options.jobs)] if options.jobs else []
        commands.insert(0, ["-m", *jobs, *resume_arguments(options, path)])
    if best.status == "finished":
        commands.append(["eval", display_path(best.dir), *code_flags(options, best.dir)])
    print_next(commands)
    return result.exit_code
