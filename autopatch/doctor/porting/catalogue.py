"""Names what needs CUDA, and what to do where nothing serves it. Which of these are served is never stated here."""

from __future__ import annotations

import re

OWN_RULE = "Turn off the option that needs it, or give the function that uses it a rule with replace."
_SDPA = "Use torch's scaled_dot_product_attention, or flash_attn."
_PLAIN = "Use the model's plain PyTorch path."
_NO_QUANTIZATION = "Load the weights unquantized."
_TENSORS = "Write that code with torch's tensors."

# Packages that a rule stands in for count as well, even if they are not named here.
PACKAGES = {
    **dict.fromkeys(("flash_attn_2_cuda", "flash_attn_cuda", "flashinfer", "flash_mla", "sageattention"), _SDPA),
    **dict.fromkeys(("natten", "magi_attention"), _SDPA),
    **dict.fromkeys(("ring_flash_attn", "yunchang"), "Turn ring attention off, and split the sequences with --cp."),
    **dict.fromkeys(("mamba_ssm", "selective_scan_cuda", "fla", "quack", "cut_cross_entropy", "unsloth"), _PLAIN),
    **dict.fromkeys(("causal_conv1d", "causal_conv1d_cuda"), "Use torch's conv1d with groups and left padding."),
    **dict.fromkeys(("dropout_layer_norm", "fused_layer_norm_cuda"), "Use torch's LayerNorm or RMSNorm."),
    **dict.fromkeys(("fused_dense_lib", "fused_weight_gradient_mlp_cuda", "rotary_emb", "xentropy_cuda_lib"), _PLAIN),
    **dict.fromkeys(("grouped_gemm", "megablocks", "deep_gemm", "scattermoe"), "Use the model's plain experts."),
    **dict.fromkeys(("deep_ep", "pplx_kernels", "nvshmem"), "Use the all-to-all token dispatcher."),
    **dict.fromkeys(("transformer_engine", "msamp"), "Use torch's own layers, in bfloat16 in place of FP8."),
    **dict.fromkeys(("vllm", "sglang"), "Generate with transformers, or on an NPU install the engine's Ascend port."),
    **dict.fromkeys(("tensorrt", "tensorrt_llm", "torch_tensorrt"), "Run the model in PyTorch."),
    **dict.fromkeys(("auto_gptq", "awq", "exllamav2", "marlin"), _NO_QUANTIZATION),
    **dict.fromkeys(("cupy", "cupyx", "numba.cuda", "pycuda", "cuda", "cudf", "cuml", "cudnn"), _TENSORS),
    **dict.fromkeys(("cutlass", "tilelang", "helion", "tinycudann", "nvdiffrast", "sgl_kernel"), OWN_RULE),
    "nvidia.dali": "Use torch's DataLoader.",
}
# A package that makes another work on an NPU, where it is installed.
ASCEND_PORTS = {"vllm": "vllm_ascend", "sglang": "sgl_kernel_npu", "triton": "triton.backends.ascend"}

# The decorators that make a kernel of a function, each with its language.
KERNEL_DECORATORS = {
    "triton.jit": "Triton", "triton.autotune": "Triton", "triton.heuristics": "Triton", "triton.runtime.jit": "Triton",
    "numba.cuda.jit": "Numba", "cupyx.jit.rawkernel": "CuPy", "cutlass.cute.kernel": "CuTe",
    "tilelang.jit": "TileLang", "helion.kernel": "Helion",
}  # fmt: skip

_GRAPHS = ("CUDA graphs", "Turn graph capture off, and run the step eagerly.")
_FP8 = ("FP8", "Train in bfloat16.")
# Parts of libraries that run anywhere, which need CUDA themselves. Each has a title and a cure.
FEATURES = {
    **{f"torch.cuda.{name}": _GRAPHS for name in ("CUDAGraph", "graph", "make_graphed_callables", "graph_pool_handle")},
    **{f"torch.{name}": _FP8 for name in ("float8_e4m3fn", "float8_e5m2", "_scaled_mm", "_scaled_grouped_mm")},
    "torch.nn.functional.scaled_mm": _FP8,
    "torchao.float8": _FP8,
    "torch.cuda._compile_kernel": ("CUDA source compiled at run time", OWN_RULE),
    "kernels.get_kernel": ("kernels from the Hub", OWN_RULE),
    "torch.nn.attention.flex_attention.flex_attention": ("flex_attention", _SDPA),
    "torch.nn.attention.varlen.varlen_attn": ("varlen_attn", _SDPA),
}
FP8 = _FP8[0]

EXTENSION_BUILDERS = ("torch.utils.cpp_extension.load", "torch.utils.cpp_extension.load_inline")
# Values of transformers' attn_implementation. The first kind is unmistakable wherever it is written.
FLASH_ATTENTION = re.compile(r"flash_attention_\d")
OTHER_ATTENTION = re.compile(r"flex_attention|[\w.-]+/.+")

# Keyword arguments through which a library uses a package for the script: the values that do, and what it then uses.
OPTIONS = {
    "use_liger_kernel": ("True", "liger_kernel.transformers"),
    "use_flash_attention_2": ("True", "flash_attn"),
    "use_vllm": ("True", "vllm"),
    "load_in_4bit": ("True", "bitsandbytes.nn.Linear4bit"),
    "load_in_8bit": ("True", "bitsandbytes.nn.Linear8bitLt"),
    "optim": (r"paged_.*|(?!.*torch).*_8bit", "bitsandbytes.optim"),
    "mixed_precision": ("fp8", "transformer_engine"),
    "precision": ("transformer-engine.*", "transformer_engine"),
    "fp8": ("e4m3|hybrid", "transformer_engine"),
}


def prefixes(name: str) -> list[str]:
    """Returns a dotted name and each of its parents, longest first."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
