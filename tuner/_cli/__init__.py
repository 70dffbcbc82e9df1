"""The `tune` command. Commands import what they need when they run, so that `--help` stays quick."""

import errno
import io
import os
import signal
import sys
from typing import Any

import click

from tuner import __version__
from tuner._cli.bench import bench
from tuner._cli.db import db
from tuner._cli.doctor import doctor
from tuner._cli.explain import explain
from tuner._cli.export import export
from tuner._cli.gemm import gemm
from tuner._cli.lookup import lookup
from tuner._cli.new import new
from tuner._cli.numerics import numerics
from tuner._cli.programs import record, run
from tuner._cli.report import report
from tuner._cli.startup import collect_less_often
from tuner._cli.verify import verify
from tuner._cli.workload import workload
from tuner._core.errors import TunerError


def _failure(message: str, exit_code: int = 1) -> click.ClickException:
    failure = click.ClickException(message)
    failure.exit_code = exit_code  # type: ignore[misc]
    return failure


def _system_failure(error: OSError) -> click.ClickException:
    """Names a full disk and the like. Output that could not be written is dropped, or Python would retry it at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return _failure(f"Cannot write the output: {error.strerror}. Free some space, or send it elsewhere.")
    return _failure(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.")


class _Commands(click.Group):
    """Every failure ends as a line or two on standard error."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        collect_less_often()
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # from printing the help or the version
            (failure := _system_failure(error)).show()
            sys.exit(failure.exit_code)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not cost the results
            sys.stdout.reconfigure(errors="backslashreplace")
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            raise _failure(f"{error.format_message()}\nSee: {command} --help", error.exit_code) from None
        except TunerError as error:
            raise _failure(str(error), error.exit_code) from None
        except KeyboardInterrupt:
            raise _failure("Interrupted. Any finished trials are stored; run the same command to go on.") from None
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("TUNE_DEBUG"):
                raise
            if isinstance(error, OSError) and error.strerror:
                raise _system_failure(error) from None
            raise _failure(f"Unexpected {error!r}. Set TUNE_DEBUG=1 for a traceback to report.") from None
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(
    cls=_Commands,
    commands=[gemm, new, workload, record, run, bench, db, explain, report, numerics, export, lookup, verify, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="gemm-tuner")
def main() -> None:
    """Generate, verify and time CUDA GEMM kernels, and keep the fastest.

    \b
    Examples:
      tune gemm --shape 16x4096x4096
      tune gemm --shape 4096x4096x4096 --dry-run --arch sm_90a
      tune workload config.json --tokens 1,16,64 --list
      tune db list
    """
