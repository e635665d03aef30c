"""The `finetune` executable: runs a command, and converts user errors to exit status 2."""

import io
import sys
from contextlib import nullcontext

from finetune.errors import UserError
from finetune.runs.termination import exit_on_termination


def main() -> None:
    """Run the command in `sys.argv` and exit with its status."""
    from finetune.backends.process_environment import is_distributed
    from finetune.cli.commands import USER_ERROR_STATUS, app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in any locale
    try:
        # A worker may be blocked in a collective operation, where a Python signal handler would never run.
        with nullcontext() if is_distributed() else exit_on_termination():
            app(prog_name="finetune")
    except (UserError, OSError) as error:
        from finetune.console import escape_control_characters

        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(USER_ERROR_STATUS)
