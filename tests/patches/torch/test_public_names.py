"""Every public name of torch.cuda and torch.accelerator works, or raises autopatch's own error."""

import contextlib
import importlib
import inspect
import pkgutil
import warnings

import pytest
import torch

import autopatch

pytestmark = [pytest.mark.patched(library="torch"), pytest.mark.needs("torch==2.13.*")]
cuda, accelerator = torch.cuda, torch.accelerator

# What must raise. Every other name must work.
REFUSED = """
    CUDAPluggableAllocator CudaError GreenContext change_current_allocator current_blas_handle current_solver_handle
    get_stream_from_external gds.* tunable.* sparse.* nccl.all_gather nccl.all_reduce nccl.broadcast nccl.init_rank
    nccl.reduce nccl.reduce_scatter nccl.unique_id accelerator.get_device_capability
"""
REFUSED_ON = {
    "cpu": """
        CUDAGraph graph graph_pool_handle make_graphed_callables ExternalStream caching_allocator_alloc
        caching_allocator_delete comm.* accelerator.Graph
    """,
    "npu": "caching_allocator_enable caching_allocator_disabled",
}
# torch_npu serves these with parts of the driver that the fake lacks.
BEYOND_THE_FAKE = {"graph", "make_graphed_callables", "comm.broadcast", "comm.broadcast_coalesced"}
CONSTANTS = {"default_generators", "has_half", "has_magma"}


def public_names():
    """Returns each object once, under its shortest name: "synchronize", "nccl.version", "accelerator.is_available"."""
    found = {}
    for root in (cuda, accelerator):
        inner = [one.name for one in pkgutil.walk_packages(root.__path__, f"{root.__name__}.") if "._" not in one.name]
        for module in (root, *map(importlib.import_module, inner)):
            own = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
            for name in sorted({*getattr(module, "__all__", ()), *(name for name in own if name[0] != "_")}):
                value = getattr(module, name)
                if not inspect.ismodule(value) and all(value is not seen for seen in found.values()):
                    found[f"{module.__name__}.{name}".removeprefix("torch.").removeprefix("cuda.")] = value
    return found


def ones():
    return torch.ones(2, device="cuda")


def handle_of_stream():
    return cuda.current_stream().cuda_stream


ARGUMENTS = {
    "CUDAPluggableAllocator": lambda: ("allocator.so", "allocate", "free"),
    "CudaError": lambda: (1,),
    "ExternalStream": lambda: (handle_of_stream(),),
    "StreamContext stream set_stream accelerator.set_stream": lambda: (cuda.current_stream(),),
    "caching_allocator_alloc": lambda: (8,),
    "caching_allocator_delete": lambda: (cuda.caching_allocator_alloc(8),),
    "can_device_access_peer": lambda: (0, 1),
    "change_current_allocator": lambda: (None,),
    "check_error get_stream_from_external set_sync_debug_mode manual_seed manual_seed_all": lambda: (0,),
    "device set_device accelerator.set_device_index accelerator.set_device_idx": lambda: ("cuda:0",),
    "accelerator.device_index": lambda: (0,),
    "device_of gds.gds_register_buffer gds.gds_deregister_buffer": lambda: (ones(),),
    "graph": lambda: (cuda.CUDAGraph(),),
    "make_graphed_callables": lambda: (torch.sin, (ones(),)),
    "set_per_process_memory_fraction": lambda: (1.0,),
    "set_rng_state": lambda: (cuda.get_rng_state(),),
    "set_rng_state_all": lambda: ([cuda.get_rng_state()],),
    "use_mem_pool": lambda: (cuda.MemPool(),),
    "amp.custom_fwd amp.custom_bwd": lambda: (lambda context: None,),
    "comm.broadcast comm.scatter": lambda: (ones(), [0]),
    "comm.broadcast_coalesced": lambda: ([ones()], [0]),
    "comm.gather comm.reduce_add nccl.is_available nccl.all_reduce nccl.broadcast nccl.reduce": lambda: ([ones()],),
    "comm.reduce_add_coalesced": lambda: ([[ones()]],),
    "gds.GdsFile": lambda: ("file", 0),
    "nccl.all_gather nccl.reduce_scatter": lambda: ([ones()], [ones()]),
    "nccl.init_rank": lambda: (1, b"", 0),
    "nvtx.mark nvtx.range nvtx.range_push nvtx.range_start": lambda: ("step",),
    "nvtx.range_end": lambda: (cuda.nvtx.range_start("step"),),
    "tunable.set_filename tunable.tune_gemm_in_file": lambda: ("file",),
    "tunable.mgpu_tune_gemm_in_file": lambda: ("file", 1),
    """tunable.set_max_tuning_duration tunable.set_max_tuning_iterations tunable.set_numerical_check_tolerances
    tunable.set_rotating_buffer_size""": lambda: (1,),
}


def use(name, value):
    """Calls a name, and enters what it returns. A name that needs arguments which are not listed raises TypeError."""
    if name in CONSTANTS:
        return
    arguments = next((make() for names, make in ARGUMENTS.items() if name in names.split()), ())
    result = (value.create if name == "GreenContext" else value)(*arguments)
    if isinstance(result, contextlib.AbstractContextManager) and name != "accelerator.Graph":
        with result:
            pass
    if name.endswith("Tensor"):
        assert value(1).is_cuda


def test_every_public_name_works_or_raises_our_error(target):
    names, refused = public_names(), (REFUSED + REFUSED_ON[target.name]).split()
    wrong = {}
    for name, value in names.items():
        if target.is_fake and name in BEYOND_THE_FAKE:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                use(name, value)
            outcome = "works"
        except autopatch.AutopatchError as error:
            outcome = "refused" if 'rule "device-' in str(error) else repr(error)
        except Exception as error:
            outcome = repr(error)
        if outcome != ("refused" if name in refused or f"{name.partition('.')[0]}.*" in refused else "works"):
            wrong[name] = outcome
    assert not wrong, "\n".join(f"{name}: {outcome}" for name, outcome in wrong.items())
    assert len(names) > 190 and all(name in names for name in refused if "*" not in name)
