"""Which operators one of our steps spends its time in, on a CPU.

python -m benchmarks.step_profile PROMPTS_FILE [--workload opt-125m]
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from benchmarks.measuring import quieten
from benchmarks.timing import now
from benchmarks.workloads import WORKLOADS, Job
from rlhf.config import with_overrides
from rlhf.engine.start import plain_engine
from rlhf.loop.observer import Observer
from rlhf.tasks.train import assemble

_MATRIX_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"}


def profile_second_step(job: Job) -> None:
    config = with_overrides(job.settings(2, "fp32"), ["guards.probe_answers=2", "eval.answers=0"])
    trainer = assemble(config, plain_engine(config)[0], Observer(), Path(config.output_dir), resume=False)
    with closing(trainer.recorder):
        trainer.run(interrupted=lambda: trainer.progress.step == 1)
        with profile(activities=[ProfilerActivity.CPU]) as profiled:
            start = now()
            trainer.run(interrupted=lambda: False)
            seconds = now() - start
    shares = {event.key: event.self_cpu_time_total / 1e6 / seconds for event in profiled.key_averages()}
    products = sum(shares.get(name, 0) for name in _MATRIX_PRODUCTS)
    print(f"{products:.0%} of a step of {seconds:.1f} s is in the weights' matrix products")
    for name in sorted(shares, key=shares.__getitem__, reverse=True)[:16]:
        print(f"  {shares[name]:5.1%} {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--workload", choices=WORKLOADS, default="opt-125m")
    arguments = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        profile_second_step(Job.prepare(WORKLOADS[arguments.workload], arguments.prompts, Path(scratch)))


if __name__ == "__main__":
    main()
