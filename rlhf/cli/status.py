"""Exit statuses, and the one message that bad input gets."""

import logging
import os
import platform
import sys
import time
from collections.abc import Callable

from rlhf.core.errors import InputError, RankLost, first_line
from rlhf.core.launcher import Launch, find_launch, is_main_rank
from rlhf.reports.terminal import printable

HEALTHY, BAD_INPUT, DEGENERATE, INTERRUPTED = 0, 2, 3, 130
_SECONDS_FOR_THE_FIRST_RANK = 5
_LESS_MEMORY = (
    "Lower train.micro_batch_tokens or train.batch_size, set lora_rank or gradient_checkpointing, "
    "or use a higher zero_stage on more GPUs."
)


def exit_status(command: Callable[[], int]) -> int:
    try:
        status = command()
    except InputError as error:
        say_why(f"error: {printable(str(error))}")
        return BAD_INPUT
    except RankLost as error:
        if not error.is_told:
            say_why(f"error: {error}")
        sys.last_value = error  # marks a crash, so that the exit waits for no other rank
        return error.status
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since torch may not be imported
            raise
        print(f"error: {first_line(error)}\n{_LESS_MEMORY}", file=sys.stderr)
        status, sys.last_value = BAD_INPUT, error
    except KeyboardInterrupt as error:
        if is_main_rank():
            print("error: Interrupted.", file=sys.stderr)
        status, sys.last_value = INTERRUPTED, error
    if status and not is_main_rank():
        # A launcher kills every rank once one has failed, and the main one may still be printing.
        time.sleep(3)
    return status


def say_why(message: str) -> None:
    """A node's first rank speaks at once. If it has failed too, the launcher ends the rest in their wait."""
    launch = find_launch() or Launch()
    if launch.local_rank:
        time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
    speaker = f"[rank {launch.rank} on {platform.node()}] " if launch.rank else ""
    print(speaker + message, file=sys.stderr, flush=True)


def quieten_libraries() -> None:
    """Their load reports and progress bars would bury ours. A download still shows on a terminal."""
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # A filter, since DeepSpeed sets its logger's level when transformers imports it.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    if sys.stderr.isatty() and not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        huggingface_hub.utils.enable_progress_bars()
