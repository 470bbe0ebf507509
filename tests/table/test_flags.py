"""The table of MindSpeed's flags settles every flag that it knows, and rewrites the command line for Megatron."""

import importlib
import random
import runpy
from types import SimpleNamespace

import pytest

from autopatch.table.flags import entries
from autopatch.table.flags.command_line import CommandLine
from autopatch.table.flags.reading import read
from autopatch.table.options import Options
from autopatch.table.table import Table
from support import ROOT

SIZES = "--num-layers 6 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --seq-length 16"
PIPELINE = "--pipeline-model-parallel-size 2"
SEQ = "--moe-token-dispatcher-type alltoall_seq --tensor-model-parallel-size 2"
HF = "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path a/b"


def reading_of(flags, **defined):
    return read(f"{SIZES} {flags}".split(), **defined)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (f"{PIPELINE} --num-layer-list 5,1", "--pipeline-model-parallel-layout Et*5|tL"),
        (
            f"{PIPELINE} --pipeline-num-transformer-layers [[0,2],[3,1]]",
            "--pipeline-model-parallel-layout E|t*3|t*2|tL",
        ),
        ("--num-experts 4 --first-k-dense-replace=3 --moe-layer-freq 2", "--moe-layer-freq [0]*4+[1]*1+[0]*1"),
        ("--num-experts 4 --first-k-dense-replace 0 --moe-layer-freq 2", "--moe-layer-freq [1]*6"),
        ("--n-shared-experts 2 --moe-intermediate-size 8", "--moe-shared-expert-intermediate-size 16"),
        ("--n-shared-experts 1 --n-shared-experts 2", "--moe-shared-expert-intermediate-size 96"),
        (f"{SEQ} --moe-tp-extend-ep", "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"),
        (f"{SEQ} --num-experts 4", "--moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1"),
        (HF, "--tokenizer-type HuggingFaceTokenizer --tokenizer-model a/b --tokenizer-hf-use-fast"),
        ("--use-mc2 --train-iters 5", "--eval-interval 1000"),
        ("--use-mc2 --train-iters 5 --eval-interval 3", "--eval-interval 3"),
        ("--swap-optimizer --bf16 --use-distributed-optimizer", "--optimizer-cpu-offload"),
    ],
)
def test_translation(flags, wanted):
    reading, wanted = reading_of(flags), CommandLine(wanted.split())
    assert not reading.of_kind("refused")
    assert all(CommandLine(reading.argv).values(flag) == wanted.values(flag) for flag in wanted.flags()), reading.argv


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{PIPELINE} --num-layer-list 5,2", "share 6 layers among 2"),
        ("--sliding-window four", "one whole number"),
        ("--post-norm yes", "no value"),
        ("--rope-scaling-type llama3", "needs --low-freq-factor"),
        ("--context-parallel-algo ring", "no algorithm of this name"),
        ("--spec mindspeed_llm.tasks.models.spec.new_spec layer_spec", "MindSpeed's own code"),
        (f"{SEQ} --moe-expert-capacity-factor 1 --seq-aux --moe-router-load-balancing-type none", "One capacity"),
        (f"{PIPELINE} --fix-sub-seq-length 4 --reset-attention-mask --reset-position-ids", "one pipeline stage"),
        ("--max-new-tokens 5", "only a training run"),
        ("--optimization-level 1", "Below 2"),
        ("--fix-router", "Only MindSpeed-LLM's version"),
    ],
)
def test_refusal(flags, cause):
    assert [cause in finding.why for finding in reading_of(flags).of_kind("refused")] == [True]


@pytest.mark.parametrize(("flag", "name"), [("--load", "model.safetensors"), ("--data-path", "part.parquet")])
def test_files_that_megatron_would_not_read_are_refused(flag, name, tmp_path):
    assert not reading_of(f"--use-mc2 {flag} {tmp_path}").of_kind("refused")
    (tmp_path / name).touch()
    assert [finding.flag for finding in reading_of(f"--use-mc2 {flag} {tmp_path}").of_kind("refused")] == [flag]


@pytest.mark.parametrize(("capacity", "warns"), [("", False), ("--moe-expert-capacity-factor 1", True)])
def test_another_split_of_the_sequence_drops_other_tokens(capacity, warns):
    (finding,) = read(f"--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo {capacity}".split()).findings
    assert finding.warn == ("other tokens are dropped" in finding.why) == warns


@pytest.mark.parametrize(
    ("flags", "becomes"),
    [
        ("ulysses_cp_algo --ulysses-degree-in-cp 2", "--cp-comm-type a2a"),
        ("megatron_cp_algo --cp-comm-type a2a", "--cp-comm-type p2p"),
        ("hybrid_cp_algo --ulysses-degree-in-cp 2", "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 4"),
        ("hybrid_cp_algo --ulysses-degree-in-cp 3", None),
        ("hybrid_cp_algo --ulysses-degree-in-cp 0", None),
        ("hybrid_cp_algo", None),
    ],
)
def test_the_algorithm_for_context_parallelism_becomes_megatrons(flags, becomes):
    reading = read(f"--context-parallel-size 8 --context-parallel-algo {flags}".split())
    assert bool(reading.of_kind("refused")) == (becomes is None)
    assert becomes is None or " ".join(reading.argv[2:]) == becomes


@pytest.mark.parametrize("flag", ["--qk-layernorm", "--moe-layer-freq 2"])
def test_a_flag_that_only_megatrons_program_reads_is_warned_of(flag):
    for sign, warned in (("--use-mc2", []), ("--no-shared-storage", [flag])):
        assert [each.given for each in reading_of(f"--num-experts 2 {flag} {sign}").findings if each.warn] == warned


def test_flags_for_memory_become_settings():
    reading = read(["--recompute-activation-function", "--swap-attention", "--recompute-norm", "--noop-layers", "0,5"])
    assert not reading.argv and reading.attributes == {
        "autopatch_recompute": "cheap", "autopatch_offload": True, "recompute_norm": True, "noop_layers": "0,5",
    }  # fmt: skip


def test_a_command_line_of_megatrons_own_is_unchanged():
    words = (
        f"{SIZES} --train-iters 5 --multi-latent-attention --optimizer muon --fp8-format e4m3 --spec mine layer".split()
    )
    assert read(words) == type(read([]))([], words)


def test_a_release_that_has_the_choice_keeps_it():
    defined = {"--moe-token-dispatcher-type": SimpleNamespace(choices=["alltoall_seq"])}
    assert "alltoall_seq" in reading_of(f"{SEQ} --use-fused-swiglu", defined=defined).argv


def test_a_release_that_lacks_the_translation_refuses_it():
    (finding,) = read(["--sliding-window", "4"], {"--num-layers": None}).of_kind("refused")
    assert "--window-size, which this release of Megatron lacks" in finding.why


def random_flag(generator):
    entry = generator.choice(entries.entries())
    flag = generator.choice(entry.names())
    takes = entries.usages()[flag].takes if flag in entries.usages() else "N"
    values = entry.values or (takes.split("|") if "|" in takes else ["0", "1", "2", "-1", "0.5", "1,2", "x"])
    words = [flag, *generator.choice(values).split()[: 2 * bool(takes)]]
    for other, wanted in entry.when.items():
        if wanted and generator.random() < 0.8:
            words += [other] if wanted is True else [other, *wanted[0].split()]
    return words


def test_no_flag_is_dropped_in_silence():
    generator = random.Random(0)
    numbers = ["--rotary-base", "--max-position-embeddings", "--num-experts", "--tensor-model-parallel-size"]
    for _ in range(400):
        words = [word for flag in numbers for word in (flag, generator.choice("0128"))] + SIZES.split()
        words += [word for _ in range(6) for word in random_flag(generator)]
        reading = read(words)
        given = entries.usages().keys() & set(words)
        assert given <= {finding.flag for finding in reading.findings}, words
        assert entries.usages().keys().isdisjoint(reading.argv), words


def test_every_entry_is_sound():
    settled = {flag for entry in entries.entries() if not entry.when and not entry.values for flag in entry.names()}
    assert entries.usages().keys() <= settled
    for entry in entries.entries():
        assert entry.why.endswith(".") and not (entry.kind == "ignored" and (entry.to or entry.set or entry.build))
        if entry.code:
            module, function = entry.code.split(":")
            assert callable(getattr(importlib.import_module(f"autopatch.table.flags.{module}"), function))


def test_the_table_is_no_rule_pack():
    names = {path.stem for path in (ROOT / "rules").glob("*.toml")}
    assert {pack.name for pack in Table(Options()).packs} == names


def test_the_docs_table_is_up_to_date():
    tool = runpy.run_path(str(ROOT / "tools/flag_reference.py"))
    assert tool["page"]() == tool["PAGE"].read_text(), "run python tools/flag_reference.py"
