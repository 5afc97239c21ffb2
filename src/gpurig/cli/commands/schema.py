"""gpurig schema"""

from importlib import import_module

import click

from gpurig.cli import output

FORMATS = {"machine": "machine.Machine", "plan": "plan.Plan", "findings": "findings.Report"}


@click.command("schema", short_help="Print the JSON Schema of a file format.")
@click.argument("name", type=click.Choice(list(FORMATS), False))
def command(name: str) -> None:
    """Print the JSON Schema of a machine file, a plan or a list of findings.

    \b
    Examples:
      gpurig schema machine > machine.schema.json
    """
    import msgspec

    module, _, kind = FORMATS[name].partition(".")
    schema = msgspec.json.schema(getattr(import_module(f"gpurig.model.{module}"), kind))
    output.print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})
