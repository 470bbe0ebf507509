import triton
import triton.language as tl


@triton.jit
def clamp_kernel(pointer, size, limit, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pointer + offsets, mask=offsets < size)
    tl.store(pointer + offsets, tl.minimum(tl.maximum(values, -limit), limit), mask=offsets < size)


def clamp_(tensor, limit):
    clamp_kernel[(triton.cdiv(tensor.numel(), 1024),)](tensor, tensor.numel(), limit, BLOCK=1024)
