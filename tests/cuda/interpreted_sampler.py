"""Puts the sampler of vLLM's GPU model runner into its CPU model runner, on Triton's interpreter.

Importing this module patches vLLM. The process must start with TRITON_INTERPRET=1 and PLAIN_CPU_VLLM=1.
"""

import ast

from triton.runtime import interpreter
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker.cpu import buffer_utils as cpu_buffers
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.gpu import buffer_utils as gpu_buffers
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

COMPUTE_UNITS = 8  # few, because the interpreter runs the programs one after another


class InterpretedSampler(Sampler):
    """vLLM's GPU sampler, with the bookkeeping that the GPU model runner would do for it."""

    num_calls = 0

    def __init__(self, *, req_states, **arguments):
        self.cpu_states = req_states
        gpu_states = RequestState(
            req_states.max_num_reqs,
            req_states.max_model_len,
            req_states.max_num_batched_tokens,
            num_speculative_steps=0,
            vocab_size=req_states.vocab_size,
            device=req_states.device,
        )
        super().__init__(req_states=gpu_states, **arguments)
        topk_topp_sampler.HAS_TRITON = True  # the CPU plugin has turned it off

    def __call__(self, logits, input_batch):
        InterpretedSampler.num_calls += 1
        self.req_states.prefill_len.np[:] = self.cpu_states.prefill_len_np
        self.req_states.prefill_len.copy_to_uva()
        self.apply_staged_writes()
        return super().__call__(logits, input_batch)


class TensorLoopVariables(interpreter.ASTTransformer):
    """Makes the variable of a `tl.range` loop a tensor, as it is in a compiled kernel."""

    def visit_For(self, node):
        if ast.unparse(node.iter).startswith("tl.range("):
            # The interpreter converts whatever is assigned.
            node.body[:0] = ast.parse(f"{node.target.id} = {node.target.id}").body
        return self.generic_visit(node)


def use_the_top_p_kernels_of_small_batches():
    """vLLM takes these kernels only for tensors on a GPU. Large batches use the kernel that a CPU gets."""

    def truncate(logits, top_k, top_p, **options):
        if top_p is None:
            return topk_topp_triton.apply_top_k_top_p_triton(logits, top_k, None, **options)
        assert top_k is None, "shardline applies top-k and top-p in separate calls"
        topk_topp_triton._apply_topp_split(logits, None, top_p, float("-inf"), COMPUTE_UNITS)
        return logits

    topk_topp_sampler.apply_top_k_top_p_triton = truncate


interpreter.FunctionRewriter.ast_transformer = TensorLoopVariables()
gpu_buffers.UvaBuffer = cpu_buffers.UvaBuffer  # in place of pinned memory
standalone_model_runner.CPUSampler = InterpretedSampler
topk_topp_triton.num_compute_units = lambda device_index: COMPUTE_UNITS
