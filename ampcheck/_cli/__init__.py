"""The commands: parse, call, print. Each imports its numerics late, so that --help is quick."""

import errno
import io
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from ampcheck._cli.capture import capture
from ampcheck._cli.compare import compare
from ampcheck._cli.doctor import doctor
from ampcheck._cli.emulate import emulate, start_again_emulated
from ampcheck._cli.explain import explain, explain_files, names_files
from ampcheck._cli.layers import layers
from ampcheck._cli.ranges import ranges
from ampcheck._cli.run import report, run
from ampcheck._cli.specs import list_, new, schema, validate
from ampcheck._cli.sweep import sweep
from ampcheck._emulation import NeedsCuda
from ampcheck._errors import InputError, printable
from ampcheck._results.review import Exit
from ampcheck._version import __version__
from ampcheck._worker import own_workers


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        command = explain_files if command is explain and names_files(rest) else command
        if command and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name, **command.context_settings), rest)
        ctx.meta["words"] = list(args)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal
        # A CI job is cancelled with SIGTERM, which deserves what Ctrl-C gets.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        folder, variables = Path.cwd(), dict(os.environ)  # a script may change both
        try:
            with own_workers():
                return super().invoke(ctx)
        except NeedsCuda as why:
            said = f"There is no CUDA, so this starts again on an emulated device. {why}".strip()
            click.echo(printable(said), file=sys.__stderr__)
            start_again_emulated(ctx.meta["words"], folder, variables)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(Exit.INTERRUPTED)
        except InputError as error:
            click.echo(printable(str(error)), err=True)
            ctx.exit(Exit.BAD_USAGE)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            click.echo(f"cannot write the output: {error.strerror}", err=True)
            sys.stdout = io.StringIO()  # or Python would try again as it exits
            ctx.exit(Exit.BAD_USAGE)
        finally:
            signal.signal(signal.SIGTERM, previous)


def _refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """Refuses an option that is given twice. Click would drop all but the last in silence."""
    given = ctx.command.make_parser(ctx).parse_args(list(args))[2]
    for option in (each for each in given if isinstance(each, click.Option)):
        if given.count(option) > 1 and not (option.multiple or option.is_flag):
            message = (
                f"{option.opts[-1]} takes one value, and is given {given.count(option)} times."
            )
            raise click.UsageError(f"{message} Run the command once for each.", ctx)


@click.group(
    cls=_Commands,
    commands=[
        run,
        compare,
        layers,
        report,
        explain,
        emulate,
        capture,
        ranges,
        sweep,
        list_,
        validate,
        new,
        schema,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ampcheck")
def main() -> None:
    """Audit tensor ops in fp16, bf16 and fp8 against derived error budgets.

    Start with: ampcheck run mean --dtype bf16
    """
