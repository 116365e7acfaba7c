"""Compiles the kernels that models of real sizes launch, without a GPU, and describes them.

python tests/ahead_of_time.py 90 qwen3-4b:bfloat16:uint16
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from headlong.backends import assembly, packing
from headlong.backends.executor import Output, Step
from headlong.backends.triton import matrix
from headlong.backends.triton.executor import TritonExecutor
from headlong.checkpoint.block_formats import block_format
from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.models import find_architecture
from headlong.models import operations as op

CONFIGS = {
    "qwen3-4b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "num_hidden_layers": 2,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "flan-t5-xl": {
        "model_type": "t5",
        "vocab_size": 32128,
        "feed_forward_proj": "gated-gelu",
        "d_model": 2048,
        "d_ff": 5120,
        "num_layers": 1,
        "num_heads": 32,
        "d_kv": 64,
    },
    "gemma-3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "num_hidden_layers": 1,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 1,
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 1,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_hidden_layers": 1,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
    },
}


class Shapes:
    """Weights that take no memory."""

    def __init__(self, dtype):
        self.blocks = block_format(dtype)
        self.zero = np.zeros(1, self.blocks.dtype if self.blocks else dtype)

    def renamed(self, _):
        return self

    def has(self, name):
        return name.endswith(".stacked")

    def tensor(self, name, *shape):
        if not self.blocks:
            return Tensor(name, "", np.broadcast_to(self.zero, shape))
        if shape[-1] % self.blocks.weights or min(shape) < 512:
            return Shapes("float32").tensor(name, *shape)
        shape = *shape[:-1], shape[-1] // self.blocks.weights
        return Tensor(name, self.blocks.name, np.broadcast_to(self.zero, shape))

    def tied(self, name, _, *shape):
        return self.tensor(name, *shape)

    def floats(self, name, *shape):
        return np.ones(shape, np.float32)


def backend_of(name, precision, dtype, cache_precision="full"):
    config = Config(CONFIGS[name], name)
    architecture = find_architecture(config)(config, Shapes(dtype))
    with (
        mock.patch.object(np, "ascontiguousarray", np.asarray),
        mock.patch.object(packing, "narrowest", list),
        mock.patch.object(matrix, "_chunks", return_value=()),
    ):
        return assembly.assemble(
            TritonExecutor(torch.device("meta")), architecture, precision, cache_precision
        )


def compiled(backend, rows):
    head, decoder = backend.decoder.head.kernel, backend.variants.decoder
    hidden = decoder.program.hidden
    # Only DFlash 2 has this operation.
    taps, corrections = np.ones((2, hidden.width), np.float32), hidden.columns(0, hidden.width // 8)
    steps = [
        *decoder.program.with_attention_output().steps,
        Step(op.ConvolveBlock(hidden, op.Buffer(hidden.width), taps, corrections, 8)),
        Step(Output("", hidden)),
    ]
    launches = decoder.executor.compile(steps, decoder.cache.storage).plan(rows)
    launches += head.plan(rows, project=True, sample=True) + head.plan_chosen(rows, 4 * rows)
    kernels = (one._replace(kernel=Compiling(one.kernel)).run() for one in launches)
    return {kernel.hash: kernel for kernel in kernels}


class Compiling:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return lambda **arguments: self.kernel.warmup(grid=grid, **arguments)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", dump)[1]),
        "stack": int(re.search(r"STACK:(\d+)", dump)[1]),
        "instructions": re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][A-Z0-9]+)", dump),
        "barriers": len(re.findall(r"\.barrier\b", kernel.asm["ttir"])),
        "fuses": kernel.metadata.enable_fp_fusion,
    }


def main(capability, *models):
    driver = mock.Mock(get_current_device=int, get_current_stream=int)
    driver.get_current_target.return_value = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(driver)
    for model in models:
        backend = backend_of(*model.split(":"))
        few, many = compiled(backend, 16), compiled(backend, 1024)
        kernels = [describe(kernel) for kernel in few.values()]
        print(json.dumps({"model": model, "same": few.keys() == many.keys(), "kernels": kernels}))


if __name__ == "__main__":
    main(*sys.argv[1:])
