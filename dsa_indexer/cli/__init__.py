"""Tools around the indexer's kernels.

Exit codes: 0 success, 1 a wrong answer or a crash, 2 bad input, 3 a failure of the tool itself.
"""

import argparse
import importlib
import logging
import signal
import sys

from dsa_indexer import __version__
from dsa_indexer.harness.errors import BAD_INPUT_CODE, TOOL_ERROR_CODE, BadInput, printable

# Each names a module here with `add_arguments(parser)` and `run(args) -> int`, whose docstring is its help.
COMMANDS = ("replay", "check", "warm", "cache")


def main(argv: list[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit code."""
    args = _parser().parse_args(argv)
    log = logging.getLogger("dsa_indexer")
    handler = logging.StreamHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    on_terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that children die too
    try:
        return args.run(args)
    except Exception as error:
        if isinstance(error, ChildProcessError) or not isinstance(error, BadInput | OSError):
            log.exception("dsa-indexer %s failed by itself, which says nothing of the input:", args.command)
            return TOOL_ERROR_CODE
        print(printable(f"dsa-indexer {args.command}: {' '.join(str(error).split())}"), file=sys.stderr)
        return BAD_INPUT_CODE
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        log.removeHandler(handler)
        log.setLevel(level)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dsa-indexer", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
