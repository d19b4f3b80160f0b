import codecs
import re
import subprocess
import sys
import textwrap
from dataclasses import fields

import pytest

import forklab as fl
from forklab.bench import reading
from forklab.bench.flags import Options
from forklab.bench.runner import timing_of

FIRST = "-m 96 -n 8 -k 40 --lda 48 --alpha -1.500000 --transA T --bias_vector --scaleA 1 -r bf16_r -v 1"
SECOND = "--api_method c -m 24 -n 1 -k 7 --stride_a 0 --algo_method index --solution_index 93 --iters 0"
LOG = f"hipblaslt-bench {FIRST}\nhipblaslt-bench {SECOND} \nhipblaslt-bench {FIRST}\n"
ENTRY = (
    "- { function: matmul, M: 96, N: 8, K: 40, lda: 48, alpha: -1.500000, transA: T, transB: N, scaleA: 1, "
    "a_type: bf16_r, b_type: bf16_r, c_type: bf16_r, d_type: bf16_r, compute_type: c_f32_r, algo_method: 0, "
    "bias_vector: true, norm_check: 1, kernel_name: Cijk_Alik, call_count: 7 }\n"
)
TESTS = """---
include: types.yaml
Definitions:
  - &sizes
    - { M: 16, N: 32 }
    - { M: 64, N: 8 }
Tests:
- name: two_by_two_by_two
  function:
    matmul: *types
  matrix_size: *sizes
  K: [24, 48]
  transA: N
  gpu_arch: '94?'
...
"""


def read(text):
    return reading.read(text, {})


def summary(problems):
    return [(each.options, each.count) for each in problems]


def test_a_log_gives_each_problem_once_with_its_count():
    first, second = read(LOG).problems
    assert (first.count, first.options.m, first.options.lda, first.options.alpha) == (2, (96,), (48,), -1.5)
    assert (second.count, second.place, second.options.stride_a) == (1, "line 2", (24 * 7,))
    assert [note.split()[0] for note in second.notes] == ["api_method", "solution_index", "iters"]


def wrapped(text, ending):
    lines = (
        textwrap.wrap(each, 24, break_on_hyphens=False, break_long_words=False) for each in text.split("\n")
    )
    return "\n".join(f"{ending}\n    ".join(each) for each in lines)


@pytest.mark.parametrize("text", [LOG, ENTRY * 2 + ENTRY.replace("96", "97")], ids=["commands", "yaml"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\x1b[0m\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n \n" + text.replace("\n", "\n\n\t\n")).encode(),
        lambda text: wrapped(text, "").replace("\n", "\r\n\r\n").encode(),
        lambda text: wrapped(text, " \\ " * ("--" in text)).encode(),
        lambda text: b"caf\xe9 is loading\n" + text.replace("\n", "\n# a remark\n").encode(),
    ],
)
def test_files_as_people_save_them_read_the_same(text, save, tmp_path):
    (tmp_path / "saved").write_bytes(save(text))
    listing = reading.read_file(tmp_path / "saved", {})
    assert not listing.refusals and len(listing.problems) == 2
    assert summary(listing.problems) == summary(read(text).problems)


def test_prefixes_noise_and_counts():
    listing = read(
        f"""python -m vllm.entrypoints --model x
        [rank0] 12:00:01 /opt/rocm/bin/hipblaslt-bench {FIRST} 2>&1 | tee out.txt
            --Solution index: 5
        hipblaslt-bench INFO: using another type
             30 hipblaslt-bench {FIRST}\thttps://example.org/-m
        # hipblaslt-bench -m 1
        $ HIPBLASLT_BENCH_FREQ=1 ./hipblaslt-bench {FIRST}hipblaslt-bench --sizem=5"""
    )
    assert [(each.options.m, each.count) for each in listing.problems] == [((96,), 32), ((5,), 1)]
    assert listing.notes == ["passed over 4 lines with no command"] and not listing.refusals
    assert "FORKLAB_BENCH_FREQ" in listing.problems[0].notes[-1]


def test_lines_of_flags_alone_are_problems_too():
    assert [each.options.n for each in read("-m 1 -n 2\n-m 3\n-n 4\n-n 5 -m 6").problems] == [
        (2,),
        (4,),
        (5,),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--a_type f4_r", "a_type.*6- and 4-bit floats"),
        ("--b_type bf6_r", "b_type.*6- and 4-bit floats"),
        ("--scaleA 3", "block scales"),
        ("--ldaa 4", "'ldaa' is not a supported flag; try lda"),
        ("-m", "takes 1 to 32 values"),
        ("-m -4", "whole number from 0"),
        ("-m 12 80", "need --grouped_gemm"),
        ("-m 1 -m 2 -m 3 -n 1 -n 2 --grouped_gemm", "2 values for 3 groups"),
        ("--alpha nan", "finite"),
        ("--alphai 1", "alphai needs complex"),
        ("--c_type f32_r", "must be the same"),
        ("--a_type f32_c", "do not mix"),
        ("--compute_input_typeA f32_c", "do not mix.*compute_input_typeA is f32_c"),
        ("-r f32_c --bias_vector", "bias_vector is not supported with complex"),
        ("--compute_type i32_r", "integer A and B"),
        ("--gradient --activation_type gelu", "needs --use_e"),
        ("--adaptive -i 5", "--iters cannot go with --adaptive"),
        ("--adaptive --cold_iters 2", "--cold_iters cannot go with --adaptive"),
        ("--adaptive_min_iters 5", "requires --adaptive"),
        ("--adaptive --adaptive_sample_time -1", "from 0"),
        ("--sm_count_target -1", "from 0"),
        ("--yaml other.yaml", "names a file"),
    ],
)
def test_a_bad_line_is_refused_by_name_and_the_rest_are_kept(flags, words):
    listing = read(f"hipblaslt-bench -m 1\nhipblaslt-bench {flags}\nhipblaslt-bench -m 2")
    ((place, reason),) = listing.refusals
    assert place == "line 2" and re.search(words, reason) and len(listing.problems) == 2


def test_a_mask_64_entry_is_the_same_problem_as_its_command():
    listing = read(ENTRY + "- { M: 4, N: [\nsome output\n" + ENTRY + "- { M: 1, colour: red }")
    assert summary(listing.problems) == [(read(LOG).problems[0].options, 14)]
    assert [each.place for each in listing.refusals] == ["line 2", "line 5"]


def test_logs_count_activation_arguments_from_zero():
    (problem,) = fl.bench.problems("- {activation_type: clamp, activation_arg0: -1, activation_arg1: 6}")
    assert (problem.options.activation_arg1, problem.options.activation_arg2) == (-1, 6)


def test_a_tests_file_multiplies_out_and_needs_its_include(tmp_path):
    (tmp_path / "list.yaml").write_text(TESTS)
    with pytest.raises(fl.BenchError, match="missing include types.yaml"):
        fl.bench.problems(tmp_path / "list.yaml")
    included = "Types: &types [{precision: f32_r}, {precision: bf16_r}]\nDefaults: {beta: 2, K: 1}\n"
    (tmp_path / "types.yaml").write_text(included)
    found = [each.options for each in fl.bench.problems(tmp_path / "list.yaml")]
    assert sorted((each.a_type, *each.m, *each.n, *each.k, each.beta) for each in found) == [
        (kind, m, n, k, 2) for kind in ("bf16_r", "f32_r") for m, n in ((16, 32), (64, 8)) for k in (24, 48)
    ]


DOUBLING = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(7))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nothing here", "found no"),
        ("Tests: " + "[" * 600, "nested too deeply"),
        (
            "Tests:\n"
            + "".join(f"{'  ' if n else '- '}{key}: {[*range(200)]}\n" for n, key in enumerate("MNK")),
            "limit",
        ),
        (f"a0: &a0 [1, 2]\n{DOUBLING}Tests:\n- M: *a7", "limit|deep"),
        ("Tests:\n- M: !!python/object/apply:os.getpid []", "no problem"),
        ("include: self.yaml\nTests: []", "includes itself"),
    ],
    ids=["empty", "deep", "product", "aliases", "tag", "cycle"],
)
def test_limits(text, words, tmp_path):
    (tmp_path / "self.yaml").write_text(text)
    with pytest.raises(fl.BenchError, match=words):
        fl.bench.problems(tmp_path / "self.yaml")


def test_flags_override_a_file_and_its_way_of_timing():
    (problem,) = fl.bench.problems(SECOND + " --a_type f8_r", "--adaptive --adaptive_min_iters 3 -r f32_r")
    assert timing_of(problem.options) == fl.Timing(min_iters=3, rotating=0, host_clock=True)
    assert problem.options.a_type == "f32_r"


def test_every_adaptive_option_reaches_the_timer_and_help_has_its_default():
    adaptive = [each for each in fields(Options) if each.name.startswith("adaptive_")]
    assert len(adaptive) == 10
    for each in adaptive:
        name = each.name.removeprefix("adaptive_")
        assert f"(default: {getattr(fl.Timing(), name):g})" in each.metadata["help"]
        (problem,) = fl.bench.problems(f"--adaptive --{each.name} 777")
        assert getattr(timing_of(problem.options), name) == 777


def test_help_loads_nothing_heavy():
    code = "import sys, forklab.cli as c; c.main(['bench', '--help']); assert 'numpy' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"-{each.name}" in printed for each in fields(Options))
