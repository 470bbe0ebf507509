"""The rotary embedding, with the signature of transformers' ``apply_rotary_pos_emb``."""

from .functional import liger_rope

liger_rotary_pos_emb = liger_rope
