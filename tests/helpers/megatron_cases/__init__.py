"""Models, layouts and training runs for the tests of megatron-core, and the interpreters that run them."""

from forks import Interpreter
from targets import CPU

# Stock Megatron on a CPU, with only the rules without which experts, latent attention or checkpoints raise.
STOCK_OPTIONS = (
    "--disable=kernels*,megatron*",
    "--enable=megatron-fallbacks.router-gemm,megatron-fallbacks.te-layers,megatron-fallbacks.quantized-tensor,"
    "megatron-fallbacks.checkpoint-format,megatron-layers.head-sizes,megatron-layers.expert-bias",
)
# One tower whole and one split, without the kernels; and three sizes, with them.
SPLIT_IN_TWO = ("--cp=2", "--set=cp.vit=1", "--disable=kernels*")
SPLIT_IN_FOUR = ("--cp=4", "--set=cp.vit=1", "--set=cp.audio=2")


def megatron(*options, target=CPU):
    return Interpreter(target, options, "megatron")
