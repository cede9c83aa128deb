"""Two custom operators of one signature's kind, which a compiler could confuse. On a GPU they are Triton kernels."""

import torch


@torch.library.custom_op("isobit_tests::multiply", mutates_args=())
def multiply(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * y


@torch.library.custom_op("isobit_tests::multiply_scale_add", mutates_args=())
def multiply_scale_add(x: torch.Tensor, y: torch.Tensor, a: int = 2, b: float = 1.0) -> torch.Tensor:
    return (x * y * a + b).to(x.dtype)


# A fake may return its own input.
multiply.register_fake(lambda x, y: x)
multiply_scale_add.register_fake(lambda x, y, a=2, b=1.0: x)

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    BLOCK = 1024

    @triton.jit
    def _multiply(x, y, z, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(z + at, tl.load(x + at, at < count) * tl.load(y + at, at < count), at < count)

    @triton.jit
    def _multiply_scale_add(x, y, z, a, b, count, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(z + at, tl.load(x + at, at < count) * tl.load(y + at, at < count) * a + b, at < count)

    def _launch(kernel, x, y, *scalars):
        z = x.new_empty(x.shape)
        kernel[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), y.contiguous(), z, *scalars, x.numel(), BLOCK)
        return z

    multiply.register_kernel("cuda", lambda x, y: _launch(_multiply, x, y))
    multiply_scale_add.register_kernel("cuda", lambda x, y, a=2, b=1.0: _launch(_multiply_scale_add, x, y, a, b))
