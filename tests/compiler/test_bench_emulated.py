import pytest
from column_major import Case
from emulator import run_plan

import forklab as fl
from forklab import backends
from forklab.measure.probes import flush_source


@pytest.mark.needs("clang++-22", "addr2line")
@pytest.mark.parametrize("number", [1, 3, 9, 14])
def test_gpu_kernels_compute_what_column_major_numpy_does(number):
    Case(number).check(lambda graph, arrays: run_plan(fl.compile(graph, "sm_90"), *arrays))


def test_the_compiler_keeps_more_code_in_the_flush_than_the_caches_hold():
    target = fl.target("sm_90")
    assert len(backends.build(flush_source(target), target).image) > 150 * 1024
