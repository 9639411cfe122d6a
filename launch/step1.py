"""Stands in for the `main.py` of DeepSpeed-Chat's step 1. See docs/deepspeed-chat.md."""

import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent.parent
    if (checkout / "rlhf/cli/deepspeed_chat.py").is_file():  # a copy of this file uses the installed package
        sys.path.insert(0, str(checkout))

    from rlhf.cli.deepspeed_chat import main

    main(step=1)
