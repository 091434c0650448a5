"""The command `slicenn`. Each subcommand has a module, and imports a framework only as it runs."""

from __future__ import annotations

import click

from slicenn import __version__
from slicenn._cli.exporting import export
from slicenn._cli.inspecting import inspect
from slicenn._core.errors import SliceError
from slicenn._core.folders.contents import printable
from slicenn._core.folders.sources import first_line


class _Commands(click.Group):
    """A failure ends with one line that names its cause, and no traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            hint = f"See `{(error.ctx or ctx).command_path} --help`."
            short = click.ClickException(f"{printable(error.format_message())} {hint}")
            short.exit_code = error.exit_code  # type: ignore[misc]
            raise short from error
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except (SliceError, ImportError, OSError) as error:
            raise click.ClickException(printable(" ".join(str(error).split()))) from error
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise click.ClickException(printable(cause)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Look into what slicenn saved, and export it for programs that lack slicenn."""


main.add_command(inspect)
main.add_command(export)
