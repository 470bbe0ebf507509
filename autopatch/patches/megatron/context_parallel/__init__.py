"""Context parallelism for megatron-core, by all-to-all around attention (Ulysses). It has two forms.

A script that sets ``context_parallel_size`` splits its own batches, and only attention changes (``zigzag``). Under
``--cp``, a script that does not set it sees no context parallelism. ``groups`` creates the context-parallel groups and
hides them from it, and ``towers`` picks a size for each ``TransformerBlock``. ``blocks`` splits a block's input and
gathers its output, after ``support`` has checked the layers and ``batches`` the input. Inside the block, ``shard``
tells attention, rotary embeddings and routers which tokens the rank holds, and ``gradients`` sees that gradients are
averaged. ``ends`` splits a language model's embedding, output layer and loss, ``stages`` what passes between pipeline
stages, and ``shares`` the batch of a tower that is smaller than ``--cp``.

Both forms use ``layout`` for the positions of each rank's tokens, ``attention`` for the all-to-all, and
``streams`` for dropout masks that differ between ranks.
"""
