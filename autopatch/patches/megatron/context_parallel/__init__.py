"""Context parallelism for megatron-core, in two forms that share ``attention``.

A script that sets ``context_parallel_size`` cuts its own batches, and only attention changes (``zigzag``). Under
``--cp``, a script that does not sees no context parallelism (``groups``): each block cuts its input and gathers its
output (``blocks``).
"""
