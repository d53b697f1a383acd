"""The `protect` command. Nothing heavy is imported until a command runs."""

import gc
import io
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from protect.arguments import own_data, research, shipping, trees
from protect.version import VERSION


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("protect", description="Tune CLIP so that its answers hold at every level of a taxonomy.")
    parser.add_argument("--version", action="version", version=f"protect-clip {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, handler: str | None, summary: str, group: Any = commands) -> ArgumentParser:
        command = group.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    for group in (own_data, shipping, trees, research):
        group.add_commands(add)
    return parser


def _import_handler(name: str) -> Callable[[Namespace], int | None]:
    """Importing PyTorch makes objects that last to the end. Searching them for garbage slows the start."""
    module, function = name.split(":")
    gc.disable()
    try:
        return getattr(import_module(f"protect.{module}"), function)
    finally:
        gc.enable()  # not `freeze`, after which Triton reports leaks at exit


def main(argv: Sequence[str] | None = None) -> int:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = build_parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of large photos and odd metadata, which are read
            return _import_handler(arguments.handler)(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("PROTECT_DEBUG"):
            raise
        named = isinstance(error, OSError) and error.filename
        print("error:", f"{error.filename}: {error.strerror}" if named else error, file=sys.stderr)  # type: ignore[union-attr]
        return 1
