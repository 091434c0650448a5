"""The command `slicenn`. Each subcommand has a module, and imports a framework only as it runs."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import warnings
from collections.abc import Iterator

import click
from click.exceptions import Exit, NoArgsIsHelpError

from slicenn import __version__
from slicenn._cli.export_command import export
from slicenn._cli.extend_command import extend
from slicenn._cli.gguf_command import gguf
from slicenn._cli.inspect_command import inspect
from slicenn._cli.trim_command import trim
from slicenn._core import progress
from slicenn._core.errors import SliceError
from slicenn._core.folders.card import printable
from slicenn._core.folders.hub import first_line


@contextlib.contextmanager
def _one_line_errors(ctx: click.Context) -> Iterator[None]:
    """Turn any failure into one line that names its cause, with no traceback."""
    try:
        yield
    except NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f"See `{(error.ctx or ctx).command_path} --help`."
        raise _UsageError(f"{printable(error.format_message())} {hint}") from error
    except (click.ClickException, click.Abort, Exit, BrokenPipeError):
        raise
    except (SliceError, ImportError, OSError) as error:
        raise click.ClickException(printable(" ".join(str(error).split()))) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise click.ClickException(printable(cause)) from error


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {printable(' '.join(str(message).split()))}", err=True)


class _UsageError(click.ClickException):
    exit_code = click.UsageError.exit_code


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        # A scheduler's SIGTERM then acts as Ctrl-C does, and a half-written folder is removed.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
        if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe is not in UTF-8
            sys.stdout.reconfigure(errors="backslashreplace")
        with _one_line_errors(ctx), warnings.catch_warnings(), progress.logged():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Extend or trim a model's vocabulary, and inspect or export what slicenn saved."""


main.add_command(inspect)
main.add_command(export)
main.add_command(extend)
main.add_command(trim)
main.add_command(gguf)
