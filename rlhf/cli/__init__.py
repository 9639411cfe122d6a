"""Arguments, progress and exit status. torch is imported only by the commands that need it."""

import io
import sys


def main() -> None:
    from rlhf.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts hold more than some terminals can show
    # DeepSpeed's launcher passes the rank as an argument, and again in the environment.
    app([argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")], prog_name="rlhf")
