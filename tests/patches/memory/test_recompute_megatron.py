"""The setting recompute on megatron-core. The oracle is the same model with recompute=none, on the same ranks."""

import pytest
from torch.testing import assert_close

from kept_bytes import outcomes_of, restart, vectors_per_layer
from megatron_cases.layout_table import CP, EP, FULL_RECOMPUTE, GROUPED, MODELS, PP, SP, SWIGLU, TE, selective
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.transformer.moe import moe_utils

    from megatron_cases import models
    from megatron_cases.train import Run

pytestmark = [pytest.mark.needs("torch>=2.8"), pytest.mark.patched(ranks=1, library="megatron")]
DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2}
BALANCED = {
    "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1,
    "moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "moe_input_jitter_eps": 0.1,
}  # fmt: skip
ALONE = {
    "dense": {**MODELS["dense"], **DROPOUT},
    "classic": {**MODELS["classic"], **DROPOUT, "bias_activation_fusion": True},
    "moe": {**MODELS["moe"], **BALANCED},
    "grouped": {**MODELS["moe"], **BALANCED, **TE, **GROUPED, "bias_activation_fusion": True},
    "mla": MODELS["mla"],
    "norm": {**MODELS["dense"], "recompute_norm": True},
    "te norm": {**MODELS["dense"], **TE, "recompute_norm": True},
    "selective": {**MODELS["dense"], **DROPOUT, **selective("core_attn", "layernorm", "mlp")},
    "full": {**MODELS["dense"], **DROPOUT, **FULL_RECOMPUTE},
}
ON_TWO_RANKS = {
    "sequence": {**MODELS["dense"], **SP, **DROPOUT},
    "pipeline": {**MODELS["dense"], **PP, "deallocate_pipeline_outputs": True},
    "experts": {**MODELS["moe"], **EP, **BALANCED, "moe_shared_expert_overlap": True},
    "context": {**MODELS["dense"], **CP},
    "overlapped": {**MODELS["dense"], "distributed_optimizer": True, "overlap": True},
}


def train(description):
    """Losses and gradient norms, then the routers' biases and their logged losses, which must not count twice."""
    log = moe_utils.get_moe_layer_wise_logging_tracker()
    log.clear()
    run = Run({**description, "num_layers": 2})
    models.shake(run.parts[0])
    figures = run.prepare().steps(0, 2)
    biases = [buffer for name, buffer in run.parts[0].named_buffers() if name.endswith("expert_bias")]
    return figures, biases, {name: entry["values"].clone() for name, entry in log.items()}


def kept(**description):
    def build(layers):
        sizes = {"hidden_size": 512, "ffn_hidden_size": 1792, "num_attention_heads": 16, "num_query_groups": 4}
        return models.make_model(**SWIGLU, **sizes, **description, num_layers=layers)

    models.start()
    tokens = models.tokens(1, 16)
    return vectors_per_layer(build, lambda model: model(tokens, models.positions(tokens), None).sum(), 16 * 512 * 4)


class _Cases:
    @pytest.fixture(scope="class")
    def expected(self):
        restart("none")
        return {name: train(description) for name, description in self.cases.items()}

    @pytest.fixture(
        scope="class", params=["cheap", *(pytest.param(level, marks=pytest.mark.slow) for level in ("mlp", "layer"))]
    )
    def level(self, request, expected):
        restart(request.param)
        return request.param

    def compare(self, level, expected, name):
        with outcomes_of("TransformerLayer") as counts:
            assert_close(train(self.cases[name]), expected[name], rtol=2e-5, atol=1e-6)
        if name == "full":
            assert list(counts) == ["a checkpoint around it recomputes it already"]
        elif name != "selective" or level == "cheap":
            assert list(counts) == [""]


class TestOneRank(_Cases):
    cases = ALONE

    @pytest.mark.parametrize("name", cases)
    def test_training_is_unchanged(self, level, expected, name):
        self.compare(level, expected, name)

    @pytest.mark.parametrize("options", [{}, {**TE, "bias_activation_fusion": True}], ids=["local", "fused"])
    def test_the_vectors_that_a_llama_layer_keeps_for_a_token(self, level, options):
        least, most = {"cheap": (11, 12), "mlp": (4, 5), "layer": (1, 1.1)}[level]
        assert least <= kept(**options) <= most


@pytest.mark.slow
@pytest.mark.patched(ranks=2)
class TestTwoRanks(_Cases):
    cases = ON_TWO_RANKS

    @pytest.mark.parametrize("name", cases)
    def test_training_is_unchanged(self, level, expected, name):
        self.compare(level, expected, name)
