"""`launch/main.py`. Users' copies of that file import `main` from here."""

import sys
import time

from rlhf.compat.deepspeed_chat.settings import translate
from rlhf.core.errors import InputError
from rlhf.core.launcher import Launch, find_launch


def main() -> None:
    launch = find_launch() or Launch()
    try:
        config, notes, resume = translate(sys.argv[1:], launch.size)
    except InputError as error:
        if launch.rank == 0:
            print(error, file=sys.stderr)
        else:
            time.sleep(2)  # the launcher kills every rank once one exits, so let the first one speak
        sys.exit(2)
    if launch.rank == 0:
        for note in notes:
            print(note, file=sys.stderr)

    from rlhf.cli.training import run_training

    sys.exit(run_training(config, resume))
