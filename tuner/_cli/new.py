"""`tune new`."""

import shlex
from pathlib import Path

import click

from tuner._cli.output import cannot_write
from tuner._core.errors import InputError


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), metavar="DIR")
def new(folder: Path) -> None:
    """Write a small working kernel and its kernel.toml, to start your own from.

    \b
    Example:
      tune new k
      tune gemm --shape 1024x1024x1024 --kernel k/kernel.toml
    """
    from tuner._cli import printing
    from tuner._kernels.own.reading import FILE_NAME, STARTER

    targets = {folder / source.name: source for source in sorted(STARTER.iterdir())}
    if taken := [target for target in targets if target.exists() or target.is_symlink()]:
        raise InputError(f"{taken[0]} exists already. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for target, source in targets.items():
            target.write_bytes(source.read_bytes())
    except OSError as error:
        raise cannot_write(folder, error) from None
    printing.print_text(f"Wrote {' and '.join(map(str, targets))}. Tune it with:")
    printing.print_text(f"  tune gemm --shape 1024x1024x1024 --kernel {shlex.quote(str(folder / FILE_NAME))}")
