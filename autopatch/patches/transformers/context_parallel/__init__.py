"""Context parallelism (``--cp``) for transformers: the ranks of a group each take a shard of every sequence.

Only code that is shown to be safe on a shard sees one. All other code sees whole sequences, so scripts need no change.

``model`` wraps each model's ``forward``. There, ``call`` lets the ranks agree whether to split this call, or each to
run all of it. In a split call, tensors pass between modules as ``patches.whole`` makes them: with the shape of the
whole sequence, and all-gathered only if code needs other ranks' tokens.

    embeddings, ends, loss    split what comes before and after the layers
    layer_loop, splitter      take over each layer, and ask for a verdict on it
    proof, heads, verdicts    show by a dry run that a module mixes tokens only in attention or a known mixer
    shards, copies            run such a module on this rank's tokens
    descent, whole_work       run any other module's own code whole, try its children in turn, and report what is left
    attention, by_ring        give attention the whole sequence, by Ulysses or a ring; ``mixers`` does so for hybrids

``scope`` tells all of these where the running code is, also when a checkpoint recomputes it, and ``tokens`` finds the
sequence dimension of a tensor. The other modules each handle one feature, such as KV caches, hooks or ``Trainer``.
"""

RULE = "context-parallel-transformers.split"
