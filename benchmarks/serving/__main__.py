"""python -m benchmarks.serving SECTION FOLDER [key.path=value ...]

conformance  the stand-in's replies beside those of a real server at generation.url
learning     SmolLM2-135M-Instruct learns one task, with whichever sampler the settings name
tokens       answer tokens a second, from our own decoder and from vLLM
ahead        seconds a step with and without train.steps_ahead, against the stand-in

The last two mean something only on an idle machine. See docs/vllm.md.
"""

import argparse
from pathlib import Path

from benchmarks.measuring import quieten
from benchmarks.serving import ahead, conformance, learning, tokens

SECTIONS = {"conformance": conformance, "learning": learning, "tokens": tokens, "ahead": ahead}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    arguments = parser.parse_args()
    quieten()
    SECTIONS[arguments.section].measure(arguments.folder.absolute(), arguments.overrides)


if __name__ == "__main__":
    main()
