"""autopatch verify on each method of context parallelism."""

import re

import pytest

from support import HELPERS

pytestmark = pytest.mark.needs("transformers>=4.57")
# Each is a line of a script, and changes what the ring's kernel gives.
RING_FAULTS = {
    "the keys' gradient alone": "backward = lambda *a, **k: [x * y for x, y in zip(stock[1](*a, **k), (1, 0.9, 1))]",
    "nan": "backward = lambda *args, **kwargs: [x * float('nan') for x in stock[1](*args, **kwargs)]",
}
HYBRID = """
    import llama, torch, transformers

    torch.manual_seed(0)
    config = transformers.Qwen3NextConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, mlp_only_layers=[0, 1], head_dim=8,
        num_attention_heads=1, num_key_value_heads=1, layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8,
        initializer_range=0.1,
    )
    llama.train(transformers.Qwen3NextForCausalLM(config))
"""


def verify(project, *words, env=None):
    env = {"PYTHONPATH": HELPERS, **(env or {})}
    return project.autopatch("verify", "--device", "cpu", "--steps", 2, *words, env=env, timeout=600)


def split_in(result):
    return re.search(r"(?m)^--cp \d split: (.*)\.$", result.out)[1].split("; ")


@pytest.mark.slow
def test_a_ring_around_ulysses(project):
    result = verify(project, "--cp", 4, HELPERS / "llama.py", env={"AUTOPATCH_SET": "cp_ring=2"}).ok()
    assert "LlamaAttention, by a ring of 2 Ulysses groups of 2 ranks" in split_in(result)
    assert "the split of" not in result.out


@pytest.mark.slow
def test_a_hybrid_with_one_head_has_its_mixer_split_and_gets_a_ring(project):
    result = verify(project.write({"main.py": HYBRID}), "--cp", 2, "main.py").ok()
    assert {"Qwen3NextAttention, by a ring of 2 ranks", "Qwen3NextDecoderLayer"} <= set(split_in(result))
    assert "the split of" not in result.out


@pytest.mark.slow
def test_a_batch_that_is_not_split_is_left_out_of_the_verdict(project):
    script = "import llama; llama.batch = lambda n, whole=llama.batch: {k: v[:, -3:] for k, v in whole(n).items()}\n"
    result = verify(project.write({"main.py": script + "llama.train(llama.build())"}), "--cp", 2, "main.py").ok()
    assert split_in(result) == ["nothing"] and "  - the split of LlamaForCausalLM: " in result.out


@pytest.mark.slow
@pytest.mark.parametrize("fault", RING_FAULTS)
def test_a_fault_in_the_ring_is_traced_to_it(project, fault):
    script = f"""
        import llama
        from autopatch.kernels.attention import partial

        stock = partial.forward, partial.backward
        partial.{RING_FAULTS[fault]}
        llama.train(llama.build())
    """
    result = verify(
        project.write({"main.py": script}), "--cp", 2, "--set", "cp_ring=2", "--keep", "kernels*", "main.py"
    )
    assert result.status == 1 and "LlamaAttention, by a ring of 2 ranks" in split_in(result), result.out
    assert result.out.endswith("At fault: ring attention. The numbers agree with:\n  --set cp_ring=1\n")
