"""Makes torch.compile build its kernels for an H100, on a machine that has no GPU.

Dynamo and AOTAutograd trace the real CPU tensors as usual. Each forward and backward graph is then moved
to fake CUDA tensors and handed to Inductor, which has Triton and ptxas build binaries for sm_90. The
binaries cannot run here, so the caller gets the results of the uncompiled graph.

Nothing undoes `compile_for_h100`, so call it in a process of its own.
"""

import copy
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, scheduler
from torch._inductor import config as inductor_config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


class H100Compiler:
    """A replacement for `torch.compile` that counts what it builds."""

    def __init__(self):
        self.torch_compile = torch.compile
        # For each function's name: the kernels in its "forward" and in its "backward" graphs.
        self.kernels = defaultdict(Counter)

    def compile(self, function, *, options=None, **arguments):
        inner_compile = partial(self._compile_graph, self.kernels[function.__name__])
        backend = partial(compile_fx.compile_fx, inner_compile=inner_compile, config_patches=options)
        arguments["backend"] = lambda graph, inputs: backend(graph, inputs)
        return self.torch_compile(function, **arguments)

    def reset(self):
        """Forgets what has been compiled, so that the next call of a function compiles it again."""
        torch.compiler.reset()
        for counts in self.kernels.values():
            counts.clear()

    def _compile_graph(self, kernel_counts, graph, inputs, **arguments):
        cpu_graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        with torch.no_grad():
            compiled = compile_fx.compile_fx_inner(graph, _move_to_cuda(graph), **arguments)
        source = getattr(compiled, "source_code", "")  # a graph that only passes tensors on has none
        assert "async_compile.cpp" not in source, "a part of the graph has stayed on the CPU"
        direction = "backward" if arguments.get("is_backward") else "forward"
        kernel_counts[direction] += source.count("async_compile.triton(")
        return make_boxed_func(cpu_graph.forward)


def compile_for_h100():
    """Replaces `torch.compile` in this process, and returns the `H100Compiler` that takes its place."""
    assert torch.version.cuda, "This needs a CUDA build of torch. Run tools/test-cuda-build.sh."
    _pretend_to_have_an_h100()
    inductor_config.compile_threads = 1  # worker processes would not have these patches
    # A cached graph would skip the counting. Triton's own cache stays on, as its key is the kernel's source.
    inductor_config.fx_graph_cache = False
    autograd_config.enable_autograd_cache = False
    inductor_config.shape_padding = False  # it times matrix products on the device
    inductor_config.use_static_cuda_launcher = False  # it loads the binaries
    CachingAutotuner.precompile = _build_binaries
    compiler = H100Compiler()
    torch.compile = compiler.compile
    return compiler


def _move_to_cuda(graph):
    """Changes the graph in place, and returns fake inputs for it."""
    cpu_inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    fake_mode = detect_fake_mode(cpu_inputs)
    inputs = []
    for value in cpu_inputs:
        if isinstance(value, torch.Tensor):
            with fake_mode:
                value = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA)
        inputs.append(value)
    for node in graph.graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", CUDA)
    graph.recompile()
    FakeTensorProp(graph, mode=fake_mode).propagate_dont_convert_inputs(*inputs)
    return inputs


def _build_binaries(autotuner, *args, **kwargs):
    """Builds a kernel in its first launch configuration, and leaves out loading it onto the device."""
    if autotuner.compile_results:
        return
    autotuner.configs = autotuner.configs[:1]
    autotuner._precompile_worker()
    (result,) = autotuner.compile_results
    assert ".target sm_90" in result.kernel.asm["ptx"]
    assert result.kernel.asm["cubin"].startswith(b"\x7fELF")
    assert result.kernel.metadata.shared <= H100.shared_memory_per_block_optin


def _returning(value):
    return lambda *args, **kwargs: value


def _pretend_to_have_an_h100():
    """Answers the questions that Inductor and Triton ask about the device."""
    torch.cuda._lazy_init = _returning(None)
    torch.cuda._exchange_device = _returning(0)
    torch.cuda._maybe_exchange_device = _returning(0)
    torch.cuda.current_device = _returning(0)
    torch.cuda.synchronize = _returning(None)
    torch.cuda.is_bf16_supported = _returning(True)
    torch.cuda.get_device_properties = _returning(H100)
    torch.cuda.get_device_capability = _returning((H100.major, H100.minor))

    CudaInterface.Worker.get_device_properties = staticmethod(_returning(H100))
    CudaInterface.get_device_properties = staticmethod(_returning(H100))
    CudaInterface.get_compute_capability = staticmethod(_returning(90))
    CudaInterface.is_bf16_supported = staticmethod(_returning(True))
    for name in ("current_device", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(_returning(0)))

    _triton.has_triton = _returning(True)
    scheduler.has_triton = _returning(True)
    triton_helpers.set_driver_to_gpu = _returning(None)
    driver = SimpleNamespace(
        get_current_target=_returning(GPUTarget("cuda", 90, H100.warp_size)),
        get_current_device=_returning(0),
        get_active_torch_device=_returning(CUDA),
    )
    triton.runtime.driver.set_active(driver)
