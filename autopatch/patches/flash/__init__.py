"""flash-attn's conventions on autopatch's kernels, for its stand-ins, transformers and torch's ``varlen_attn``."""
