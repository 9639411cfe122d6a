"""`launch/main.py`, `step1.py` and `step2.py`. Users' copies of those files import `main` from here."""

import sys
from functools import partial

from rlhf.compat.deepspeed_chat.first_steps import link_export, translate_first_step
from rlhf.compat.deepspeed_chat.settings import translate
from rlhf.core.errors import InputError
from rlhf.core.launcher import Launch, find_launch


def main(step: int = 3) -> None:
    launch = find_launch() or Launch()
    try:
        read = translate if step == 3 else partial(translate_first_step, step)
        config, notes, resume = read(sys.argv[1:], launch.size)
    except InputError as error:
        from rlhf.cli.status import say_why

        say_why(str(error))
        sys.exit(2)
    if launch.rank == 0:
        for note in notes:
            print(note, file=sys.stderr)

    from rlhf.cli.status import DEGENERATE, HEALTHY
    from rlhf.cli.training import run_training

    status = run_training(config, resume)
    if step < 3 and launch.rank == 0 and status in (HEALTHY, DEGENERATE):
        link_export(config)
    sys.exit(status)
