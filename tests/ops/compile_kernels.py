"""Compiles every kernel for the architecture in `sys.argv[1]`, with no GPU, and prints each kernel's name."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pyg_textgnn.ops import cuda

ARCHITECTURE = int(sys.argv[1])
MAX_SHARED_BYTES = 64 * 1024  # The limit of sm_75, the lowest among the targets.
POINTER_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", torch.bool: "*i1"}


def compile_instead_of_launching(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTER_TYPES[value.dtype]
            attributes[(parameter.num,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "i32"
    source = ASTSource(kernel, signature, constants, attributes)
    assert (
        triton.compile(source, GPUTarget("cuda", ARCHITECTURE, 32), options).metadata.shared
        <= MAX_SHARED_BYTES
    )
    print(kernel.__name__)


triton.runtime.JITFunction.run = compile_instead_of_launching
# The dtype that each architecture trains in by default.
dtype = torch.bfloat16 if ARCHITECTURE >= 80 else torch.float32
for name, widths in {
    "scatter_rows": (64,),
    "gated_scan": (64,),
    "gru_cell": (64,),
    "softmax_pool": (64, 128),
}.items():
    cuda._evaluate(getattr(cuda, name), *cuda._make_samples(name, dtype, widths, torch.Generator())[0], "cpu")
