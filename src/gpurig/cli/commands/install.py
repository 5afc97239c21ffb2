"""gpurig install"""

from typing import Any

import click

from gpurig.cli import options, request_options


@click.command("install")
@request_options.specs
@request_options.timeout
@options.yes
def command(yes: bool, timeout: float | None, **given: Any) -> int:
    """Choose the build that fits, install it, and prove it with a computation.

    \b
    Examples:
      gpurig install torch torchvision
      gpurig install 'tensorflow==2.10.*' --env tf210
      gpurig install -r requirements.txt --yes
      gpurig install tensorflow --find-links ./wheels
    """
    from gpurig.cli.conversation import Conversation
    from gpurig.jobs.install import install

    conversation = Conversation(yes=yes, as_json=given["as_json"], verbose=given["verbose"])
    planner = request_options.planner_of(given, installing=True)
    return conversation.conclude(
        install(planner, conversation, conversation.command, timeout), planner.question.machine
    )
