"""Context parallelism for megatron-core, by Ulysses and a ring around attention. It has two forms.

A script that sets ``context_parallel_size`` splits its own batches, and only the mixing changes (``zigzag``). Under
``--cp``, a script that does not set it sees no context parallelism. ``groups`` creates the context-parallel groups and
hides them from it, and ``towers`` picks a size for each block. ``blocks`` splits a block's input and gathers its
output, after ``batches`` has checked the input, and ``gradients`` sees that gradients are averaged. ``ends`` splits a
language model's embedding, output layer and loss, ``stages`` what passes between pipeline stages, and ``shares`` the
batch of a tower that is smaller than ``--cp``. ``ordering`` serves ``torch.compile``.

Inside a block, ``shard`` says which tokens the rank holds, and ``layers`` tells attention, ``rotary`` embeddings and
routers. ``support`` and ``norms`` find the parts that may mix tokens in unknown ways, ``gathered`` runs those whole,
and ``survey`` measures their share of the work.

Both forms use ``layout`` for the positions of each rank's tokens, ``attention`` and ``methods`` for Ulysses and the
ring, ``mixers`` for recurrent layers, and ``streams`` for dropout masks that differ between ranks.
"""
