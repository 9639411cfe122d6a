"""Exit statuses, and the one message that bad input gets."""

import logging
import os
import sys
import time
from collections.abc import Callable

from rlhf.core.errors import InputError, first_line
from rlhf.core.launcher import is_main_rank
from rlhf.reports.terminal import printable

HEALTHY, BAD_INPUT, DEGENERATE, INTERRUPTED = 0, 2, 3, 130
_LESS_MEMORY = (
    "Lower train.micro_batch_tokens or train.batch_size, set lora_rank or gradient_checkpointing, "
    "or use a higher zero_stage on more GPUs."
)


def exit_status(command: Callable[[], int]) -> int:
    try:
        status = command()
    except InputError as error:
        status = _fail(str(error), BAD_INPUT)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since torch may not be imported
            raise
        print(f"error: {first_line(error)}\n{_LESS_MEMORY}", file=sys.stderr)
        status, sys.last_value = BAD_INPUT, error  # marks a crash, so that the exit waits for no other rank
    except KeyboardInterrupt as error:
        status, sys.last_value = _fail("Interrupted.", INTERRUPTED), error
    if status and not is_main_rank():
        # A launcher kills every rank once one has failed, and the main one may still be printing.
        time.sleep(3)
    return status


def _fail(message: str, status: int) -> int:
    if is_main_rank():
        print(f"error: {printable(message)}", file=sys.stderr)
    return status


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
