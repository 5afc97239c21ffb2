"""The commands that make files for later or elsewhere: build and bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from gpurig.bundle import archive
from gpurig.cli import options, output
from gpurig.cli.arguments import Arguments
from gpurig.commands import build, export
from gpurig.core.errors import NothingFitsError, VerificationError
from gpurig.core.wording import size


@click.command("build")
@click.argument("specs", nargs=-1, metavar="SPEC...")
@click.option(
    "--out", type=click.Path(path_type=Path, file_okay=False), default="wheels", metavar="DIR", help="Default: wheels."
)
@click.option("--against", metavar="SPEC", help="The torch for extensions. Default: the environment's, or the best.")
@options.env
@options.python
@options.machine
@options.device
@click.option("--gpu", "gpus", type=int, multiple=True, metavar="N", help="Compile only for this GPU.")
@click.option("-f", "--find-links", multiple=True, metavar="DIR_OR_URL", help="Wheels and source archives.")
@options.compiling
@options.mirror
@options.offline
@options.yes
@options.as_json
@options.verbose
def build_command(out: Path, against: str | None, **shared: Any) -> int:
    """Compile wheels from source, for this machine or for --machine.

    \b
    Examples:
      gpurig build flash-attn
      gpurig build torch torchvision --machine rx580.json
      gpurig build 'tensorflow==2.10.*' --python 3.8 --out wheels
      gpurig build git+https://github.com/NVlabs/nvdiffrast
    """
    arguments = Arguments(**shared)
    conversation = arguments.start_conversation()
    result, machine = build.build(arguments.read_request(), arguments.settings, conversation, out, against)
    if arguments.as_json:
        output.print_json(result)
    elif result.route == "none":
        conversation.show(result, machine)
    else:
        output.print_findings(each for each in result.findings if not each.cause.startswith(("recipe-", "assumption")))
        for wheel in result.wheels:
            output.say(f"{wheel.path}: {wheel.verdict}")
    if result.route == "none":
        return NothingFitsError.exit_code
    return 0 if result.ok else VerificationError.exit_code


@click.command("bundle", short_help="Gather all that a machine without a network needs.")
@options.specs
@click.option("--out", required=True, metavar="FILE", type=click.Path(path_type=Path), help="The tar file to write.")
@options.yes
def bundle_command(out: Path, **shared: Any) -> None:
    """Gather all that a machine without a network needs: Python, the packages, and gpurig itself.

    \b
    Examples:
      gpurig bundle torch torchvision --machine node.json --out torch.tar
    """
    arguments = Arguments(**shared)
    arguments.refuse_input_as_output(out)
    request = arguments.read_packages_or_project()
    stored = export.bundle(request, arguments.settings, arguments.start_conversation(), out)
    if arguments.as_json:
        output.print_json(stored, bundle=str(out))
        return
    output.say(f"Wrote {out} ({size(out.stat().st_size)}). On the other machine:")
    output.say("\n".join(archive.list_install_commands(stored, out.name)), indent=2)
