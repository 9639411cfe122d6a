"""Arguments, progress and exit status. torch is imported only by the commands that need it."""

import io
import os
import sys
import threading

_SECONDS_TO_EXIT = 10


def main() -> None:
    from rlhf.cli.commands import app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # prompts hold more than some terminals can show
    # DeepSpeed's launcher passes the rank as an argument, and again in the environment.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    try:
        app(arguments, prog_name="rlhf")
    except SystemExit as ending:
        if ending.code and threading.active_count() > 1:
            # Python waits for every thread, and those of a reward that was given up on may never end.
            timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [ending.code])
            timer.daemon = True
            timer.start()
        raise
