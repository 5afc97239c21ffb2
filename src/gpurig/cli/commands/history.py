"""gpurig history"""

import click

from gpurig.cli import options, output


@click.command("history")
@options.only_env
@options.as_json
@options.verbose
def command(env: str | None, as_json: bool, verbose: bool) -> None:
    """List the runs that changed something, oldest first.

    \b
    Examples:
      gpurig history
      gpurig history --env .venv -v
    """
    from gpurig.jobs.history import history

    found = history(env)
    if as_json:
        output.print_json(found)
        return
    for run in found.runs:
        output.say(f"{run.id}  {run.outcome:<8}  {run.command}")
        for line in filter(None, (run.root, run.environment, run.why, *(run.changes if verbose else ()))):
            output.say(line, indent=4)
    if not found.runs:
        output.say("gpurig has changed nothing yet.")
