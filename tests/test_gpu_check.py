"""The check for GPU machines must not break unnoticed, since its user has ten minutes there."""

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.paths import fast_paths


def test_the_rehearsal_finds_the_fast_paths_as_exact_as_plain_transformers(tmp_path):
    results = list(fast_paths(Bench(tmp_path, tiny=True, overrides=[])))

    assert [line for passed, line in results if not passed] == []
    assert {line.split()[0] for _, line in results} >= {"opt-1.3b", "opt-350m", "qwen-1.5b"}
