"""Context parallelism (``--cp``) for transformers: the ranks of a group each take a shard of every sequence.

Only a language model's layers see shards. All code around them sees whole sequences, so scripts need no change.

``model`` wraps each model's ``forward``. There, ``call`` lets the ranks agree whether to split this call, or each to
run all of it. In a split call, ``layer_loop`` cuts each layer's arguments along the sequence, and returns the result as
a tensor that is all-gathered only if other code reads it (``whole``). A layer is split only after a dry run has proven
that it mixes tokens nowhere but in attention (``proof`` and ``heads``, cached by ``verdicts``). ``shards`` runs it. Of
any other layer, ``descent`` runs the layer's own code on whole sequences and tries each child in turn, and
``whole_work`` reports what is left. ``attention`` puts an all-to-all before and after the model's attention function,
as in DeepSpeed-Ulysses, and ``loss`` computes the cross-entropy on shards. ``scope`` tells all of these where the
running code is, also when a checkpoint recomputes it, and ``tokens`` finds the sequence dimension of a tensor. The
other modules each handle one feature: KV caches, hooks, ``arange`` positions, recorded outputs, sparse attention and
``Trainer``.
"""

from autopatch.patches import whole as whole

RULE = "context-parallel-transformers.split"
