"""The options of every command that may compile."""

import os
import re
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from gpurig.model.build import BuildOptions


def _remote(name: str) -> Any:
    """It may hold a password, so it goes to the builder as a variable of this run, and never into the plan."""
    variable = f"GPURIG_{name.upper().replace('-', '_')}"

    def export(context: click.Context, parameter: click.Parameter, url: str | None) -> None:
        if url and not re.fullmatch(r"(https?|grpcs?|unix)://?\S+", url):
            raise click.BadParameter("give a URL such as grpc://HOST:PORT")
        os.environ.update({variable: url} if url else {})

    help = f"Bazel's {name.replace('-', ' ')}. Default: ${variable}."
    return click.option(f"--{name}", metavar="URL", expose_value=False, callback=export, help=help)


OPTIONS = (
    click.option(
        "--source",
        "locations",
        multiple=True,
        metavar="[NAME=]PLACE",
        help="Compile from this folder, archive or git+URL@REF.",
    ),
    click.option("--compile", "compiled", multiple=True, metavar="NAME", help="Compile this package against torch."),
    click.option("--with", "parts", multiple=True, metavar="PART", help="An optional part of a build: opencv, mkl."),
    click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="A variable for the builds."),
    click.option("--bazel-flag", "bazel_flags", multiple=True, metavar="FLAG", help="One more for `bazel build`."),
    click.option("--system-compiler", is_flag=True, help="Compile with this system's gcc, not conda-forge's."),
    click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Default: as the memory allows."),
    _remote("remote-cache"),
    _remote("remote-executor"),
)


def of(given: dict[str, Any]) -> "BuildOptions":
    from gpurig.model.build import BuildOptions
    from gpurig.model.environment import canonical
    from gpurig.model.errors import InputError
    from gpurig.model.sources import redact

    settings, flags = given.get("settings", ()), given.get("bazel_flags", ())
    for setting in settings:
        if not re.match(r"[A-Za-z_]\w*=", setting):
            raise InputError(f"--set {setting} is not a variable with a value.", "Write it as NAME=VALUE.")
    for text in (*settings, *flags):
        if redact(text) != text:
            fix = "Use ~/.netrc, ~/.bazelrc, --remote-cache or --remote-executor."
            raise InputError(f"{redact(text)} holds a credential, and would be stored with the wheel.", fix)
    return BuildOptions(
        locations=given.get("locations", ()),
        wanted=tuple(map(canonical, given.get("compiled", ()))),
        parts=tuple(part.lower() for part in given.get("parts", ())),
        variables=dict(setting.split("=", 1) for setting in settings),
        bazel_flags=flags,
        system_compiler=given.get("system_compiler", False),
        jobs=given.get("jobs"),
    )
