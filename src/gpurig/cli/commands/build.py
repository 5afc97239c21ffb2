"""gpurig build"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpurig.cli import build_options, options, output, request_options

_OPTIONS = (
    click.argument("specs", nargs=-1, metavar="SPEC..."),
    click.option(
        "--out",
        type=click.Path(path_type=Path, file_okay=False),
        default="wheels",
        metavar="DIR",
        help="Default: wheels.",
    ),
    click.option(
        "--against", metavar="SPEC", help="The torch for extensions. Default: the environment's, or the best."
    ),
    options.env,
    options.python,
    options.machine,
    request_options.device,
    click.option("--gpu", "gpus", type=int, multiple=True, metavar="N", help="Compile only for this GPU."),
    click.option("-f", "--find-links", multiple=True, metavar="DIR_OR_URL", help="Wheels and source archives."),
    *build_options.OPTIONS,
    options.mirror,
    options.offline,
    options.yes,
    options.as_json,
    options.verbose,
)


def _with_options(function: Callable[..., int]) -> Callable[..., int]:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@click.command("build")
@_with_options
def command(out: Path, against: str | None, yes: bool, as_json: bool, verbose: bool, **given: Any) -> int:
    """Compile wheels from source, for this machine or for --machine.

    \b
    Examples:
      gpurig build flash-attn
      gpurig build torch torchvision --machine rx580.json
      gpurig build 'tensorflow==2.10.*' --python 3.8 --out wheels
      gpurig build git+https://github.com/NVlabs/nvdiffrast
    """
    from gpurig.cli.conversation import Conversation
    from gpurig.jobs.build import build
    from gpurig.jobs.machine import load_machine
    from gpurig.jobs.specs import with_specs
    from gpurig.model.errors import NothingFitsError, VerificationError
    from gpurig.model.request import Request

    conversation = Conversation(yes=yes, as_json=as_json, verbose=verbose)
    request = Request(
        **{name: given[name] for name in ("python", "device", "gpus")},
        find_links=tuple(link if "://" in link else str(Path(link).absolute()) for link in given["find_links"]),
        build=build_options.of(given),
    )
    machine = load_machine(given["machine_files"])
    settings = request_options.settings_of(given | {"root": None, "refresh": False})
    result = build(with_specs(request, given["specs"]), machine, conversation, out, against, **settings)
    if as_json:
        output.print_json(result)
    elif result.route == "none":
        conversation.show(result, machine)
    else:
        output.print_findings(
            finding for finding in result.findings if not finding.cause.startswith(("recipe-", "assum"))
        )
        for wheel in result.wheels:
            output.say(f"{wheel.path}: {wheel.verdict}")
    return 0 if result.ok else (NothingFitsError if result.route == "none" else VerificationError).exit_code
