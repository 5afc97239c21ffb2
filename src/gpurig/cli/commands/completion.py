"""gpurig completion"""

import click


@click.command("completion", short_help="Print a shell's completion script.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes gpurig's commands and options in a shell.

    \b
    Examples:
      eval "$(gpurig completion bash)"
      gpurig completion fish > ~/.config/fish/completions/gpurig.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer, "click knows these three shells"
    click.echo(completer(context.find_root().command, {}, "gpurig", "_GPURIG_COMPLETE").source())
