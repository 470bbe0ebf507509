"""Makes the CPU give the results that a script expects of a GPU.

With a GPU, a script has two memories and two random generators, the host's and the device's. Here both are the CPU.
``sides`` marks each tensor as host or device, ``transfers`` copies wherever a move between the two would, and
``generators`` uses the marks to keep two random streams. ``cpu_runtime`` and ``memory`` implement ``torch.cuda``'s
functions on top of these. The other modules each close one gap: ``gloo`` behaves like NCCL, ``autocast_operators``
casts like CUDA's autocast, ``gpu_layers`` runs GPU-only layers, and ``idle_npu`` keeps an installed torch_npu from
starting an NPU.
"""
