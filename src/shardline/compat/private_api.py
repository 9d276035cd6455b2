"""Every private name of torch, transformers, vLLM and asyncio that shardline uses.

Private names may change in any release, so they are looked up here and nowhere else. If a run can do without
a missing name, the function here returns None or False. Otherwise it raises an error that gives the name and
the library versions that are known to have it.
"""

import asyncio
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardline.errors import UserError

TESTED = "torch 2.11 to 2.16 and transformers 5.17 to 5.27"


def _missing_name_error(name: str) -> UserError:
    installed = " and ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return UserError(f"shardline needs {name}, which {installed} lack. It runs with {TESTED}.")


@cache
def _resolve(path: str) -> Any:
    """Imports the object that `path` names as "module:attribute"."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing_name_error(path.replace(":", ".")) from error


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _missing_name_error(f"{type(owner).__name__}.{name}") from error


def model_class(auto_class: Any, config: Any) -> Any:
    """Returns the class that an Auto class of transformers would build for this config, or None."""
    return _attribute(auto_class, "_model_mapping").get(type(config), None)


def compute_unsaved_buffers(module: nn.Module, model: Any) -> None:
    """Fills the buffers that no checkpoint holds, as `from_pretrained` does."""
    if any(_attribute(submodule, "_non_persistent_buffers_set") for submodule in module.modules()):
        _attribute(model, "_init_weights")(module)


def plain_function(member: Any) -> Any:
    """Returns the plain torch code behind a function that transformers may replace with a kernel.

    Returns None if `member` is neither a function nor a module that wraps one.
    """
    if isinstance(member, nn.Module):  # The wrapper's forward method holds the function in its closure.
        closure = type(member).forward.__closure__ or ()
        captured_values = (cell.cell_contents for cell in closure)
        member = next(filter(inspect.isfunction, captured_values), None)
    return inspect.unwrap(member) if inspect.isfunction(member) else None


def apply_gate(experts: nn.Module, rows: Tensor) -> Tensor:
    """Applies the gate and activation between the up and down projections of gated experts."""
    return _attribute(experts, "_apply_gate")(rows)


def replace_tensors(module: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    """Replaces every parameter, gradient and buffer, as `.to()` does. FSDP2 then refreshes its views."""
    _attribute(module, "_apply")(replacement)


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Returns where this rank's piece of a DTensor starts, in each dimension."""
    locate = _resolve("torch.distributed.tensor._utils:compute_local_shape_and_global_offset")
    _, offsets = locate(tuple(tensor.shape), tensor.device_mesh, tensor.placements)
    return tuple(offsets)


def default_store() -> dist.Store:
    """Returns the key-value store of the default process group."""
    return _resolve("torch.distributed.distributed_c10d:_get_default_store")()


def next_group_name() -> int:
    """Returns the counter from which torch names new process groups."""
    return _attribute(_resolve("torch.distributed.distributed_c10d:_world"), "group_count")


def set_next_group_name(number: int) -> None:
    _resolve("torch.distributed.distributed_c10d:_world").group_count = number


def label_log_lines(rank: int) -> None:
    """Sets the rank that torch's C++ warnings start with, such as NCCL's."""
    with suppress(UserError):
        _resolve("torch:_C._distributed_c10d._set_global_rank")(rank)


def forget_device_meshes() -> None:
    """Clears DTensor's caches, which take two device meshes for the same if their ranks' numbers are."""
    with suppress(UserError):
        _resolve("torch.distributed.tensor.debug:_clear_sharding_prop_cache")()


def collectives_started(group: Any) -> int | None:
    """Returns how many collectives this rank has started in a group, or None if they are not counted."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None


def drop_gathered_gradients(unit: Any) -> None:
    """Frees the unsharded gradients of a `fully_shard` module, which `reset_iter_state` leaves behind."""
    state = _attribute(unit, "_get_fsdp_state")()
    for group in _attribute(state, "_fsdp_param_groups"):
        for parameter in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(parameter):  # before torch 2.16
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter.unsharded_param.grad = None


def norms(tensors: list[Tensor]) -> Iterable[Tensor]:
    """Returns the L2 norm of each tensor. It launches only a few kernels, however many tensors there are."""
    return _resolve("torch:_foreach_norm")(tensors)


def foreach_mul_(tensors: list[Tensor], factor: float) -> None:
    """Multiplies all tensors by `factor` in place."""
    _resolve("torch:_foreach_mul_")(tensors, factor)


def storage_id(tensor: Tensor) -> int:
    """Identifies the tensor's storage, even on the meta device, where storages have no address."""
    return _attribute(tensor.untyped_storage(), "_cdata")


def dispatch_mode() -> Any:
    """Returns `TorchDispatchMode`, the base class of contexts that intercept every operator."""
    return _resolve("torch.utils._python_dispatch:TorchDispatchMode")


def leaves(nested: Any) -> list[Any]:
    """Flattens nested lists, tuples and dicts into a list of their values."""
    return _resolve("torch.utils._pytree:tree_leaves")(nested)


def compiler_settings(forgiving: bool, decoding: bool = False) -> ExitStack:
    """Returns a context that applies shardline's settings for torch.compile.

    Enter it around each call of compiled code, because the settings belong to a thread, and a GPU runs the
    backward pass in a thread of its own. With `forgiving`, code that fails to compile runs uncompiled.
    With `decoding`, a size of 1 needs no compilation of its own, and fewer compilations are allowed.
    """
    settings_by_module: dict[str, dict[str, Any]] = {
        "torch._dynamo.config": {
            # The limit applies to each function, over all models and kinds of pass in the process. In
            # decoding it is lower, or a model whose code reads the layer's number would compile every layer.
            "recompile_limit": 8 if decoding else 64,
            "specialize_float": True,
            "suppress_errors": forgiving,
        },
        # Otherwise, a first pack whose length equals the hidden size would tie the two sizes together.
        "torch.fx.experimental._config": {"use_duck_shape": False, "backed_size_oblivious": decoding},
        # The backward pass computes norms and activations again, which saves a third of a block's memory.
        "torch._functorch.config": {"ban_recompute_materialized_backward": False},
    }
    stack = ExitStack()
    for path, settings in settings_by_module.items():
        config = _resolve(f"{path}:")
        supported = {key: value for key, value in settings.items() if hasattr(config, key)}
        stack.enter_context(config.patch(supported))
    return stack


def flash_kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns flash attention's forward and backward kernels.

    The public function will not do, because it has no gradient for its log-sum-exps.
    """
    forward = _resolve("torch:ops.aten._flash_attention_forward")
    backward = _resolve("torch:ops.aten._flash_attention_backward")
    return forward, backward


def compile_to_cpp(
    graph: Any, example_inputs: list[Any], options: dict[str, Any], wrap: Callable[[Any], Any]
) -> Any:
    """Compiles a graph for a CPU with Inductor, as one C++ function that calls all of the graph's kernels.

    That function takes a list of inputs, and does not check their sizes or strides. `wrap` is given the
    function once, and returns what the compiled graph calls in its place.
    """
    _register_onednn_lowering()
    inductor = _resolve("torch._inductor.compile_fx:")

    def compile_and_wrap(*args: Any, **kwargs: Any) -> Any:
        compiled = inductor.compile_fx_inner(*args, **kwargs)
        compiled.current_callable = wrap(compiled.current_callable)
        return compiled

    # A hit in AOTAutograd's cache would skip `compile_and_wrap`. Inductor's own cache still has the code.
    with _resolve("torch._functorch.config:").patch(enable_autograd_cache=False):
        patches = options | {"cpp_wrapper": True, "size_asserts": False}
        return inductor.compile_fx(graph, example_inputs, compile_and_wrap, patches)


def compiler_errors() -> tuple[type[Exception], ...]:
    """Returns the exceptions with which torch.compile gives up on a function."""
    names = ("TorchDynamoException", "FailOnRecompileLimitHit")
    return tuple(_resolve(f"torch._dynamo.exc:{name}") for name in names)


def mark_static(tensor: Tensor, dims: tuple[int, ...]) -> None:
    """Tells torch.compile that these sizes of the tensor never change."""
    for dim in dims:
        torch._dynamo.mark_static(tensor, dim)


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Any:
    """Computes attention with a bias on a GPU. Unlike the public function, it also returns the log-sum-exps.

    `query` and the output are [batch, heads, queries, head_dim], and the log-sum-exps lack head_dim.
    """
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    bias = bias.expand(*query.shape[:3], -1)  # [batch, heads, queries, keys]
    compute_log_sum_exps = True
    output, log_sum_exps, *_ = kernel(query, key, value, bias, compute_log_sum_exps, scale=scale)
    return output, log_sum_exps[:, :, : query.shape[2]]  # The kernel pads the queries.


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Any:
    """Does on a CPU what `efficient_attention` does on a GPU."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, attn_mask=bias, scale=scale)


def has_onednn() -> bool:
    """Returns whether this build of torch has the oneDNN operators that the functions below call."""
    names = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in names)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` with oneDNN. It has no gradient."""
    if torch.compiler.is_compiling():
        return torch.ops.shardline.onednn_linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # no activation


@cache
def _register_onednn_lowering() -> None:
    """Makes Inductor turn `shardline::onednn_linear` into a plain call of oneDNN."""
    linear_node = _resolve("torch._inductor.mkldnn_ir:LinearUnary")

    class LinearOnAnyLayout(linear_node):  # type: ignore[misc, valid-type]
        @classmethod
        def require_contiguous(cls, operand: Any) -> Any:
            # A weight in oneDNN's layout shows the strides (1, 0). Copying it by those would garble it.
            if list(operand.get_stride()) == [1, 0]:
                return operand
            return super().require_contiguous(operand)

    def lower(x: Any, weight: Any, bias: Any) -> Any:
        node = LinearOnAnyLayout.create(x, weight, bias, "none", [], "")
        return _resolve("torch._inductor.ir:TensorBox").create(node)

    _resolve("torch._inductor.lowering:register_lowering")(torch.ops.shardline.onednn_linear.default)(lower)


def _onednn_linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


# Inductor accepts oneDNN's own operator only with a constant weight, so compiled code calls this one.
_OPERATORS = torch.library.Library("shardline", "FRAGMENT")
_OPERATORS.define("onednn_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_OPERATORS.impl("onednn_linear", onednn_linear, "CPU")
_OPERATORS.impl("onednn_linear", _onednn_linear_shape, "Meta")


def onednn_layout(weight: Tensor, rows: int) -> Tensor:
    """Returns a copy of the weight in the layout that oneDNN prefers for inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)


def onednn_has_bfloat16() -> bool:
    return has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def int8_mm(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two int8 matrices, with an int32 result. `right` must be column-major."""
    return torch._int_mm(left, right)


def fp8_mm(left: Tensor, right: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    """Multiplies two fp8 matrices, and scales the result by [rows, 1] and [1, columns].

    `right` must be column-major. The result is bfloat16, the only dtype that all GPUs offer with such scales.
    """
    return torch._scaled_mm(left, right, row_scales, column_scales, out_dtype=torch.bfloat16)


class OneDnnWeight(NamedTuple):
    values: Tensor  # in oneDNN's layout
    scales: Tensor
    zero_points: Tensor

    @property
    def nbytes(self) -> int:
        return torch.ops.mkldnn._nbytes(self.values) + self.scales.nbytes + self.zero_points.nbytes


def onednn_pack(values: Tensor, scales: Tensor, rows: int) -> OneDnnWeight:
    """Copies an int8 matrix, which has a scale for each row, into oneDNN's layout for `rows` input rows."""
    packed = torch.ops.onednn.qlinear_prepack(values, [rows, values.shape[1]])
    return OneDnnWeight(packed, scales, zero_points=torch.zeros(len(values), dtype=torch.int32))


def onednn_product(inputs: Tensor, zero_point: int, weight: OneDnnWeight) -> Tensor:
    """Computes `(inputs - zero_point) @ weight.T` in float32, for uint8 inputs."""
    # The other arguments ask for no input scale, no bias, no quantized output and no activation.
    return torch.ops.onednn.qlinear_pointwise.default(
        inputs, 1.0, zero_point, *weight, None, 1.0, 0, torch.float32, "none", [], ""
    )


def fbgemm_pack(values: Tensor, scales: Tensor) -> Any:
    """Copies an int8 matrix, which has a scale for each row, into FBGEMM's layout."""
    zero_points = torch.zeros(len(values), dtype=torch.long)
    # torch has deprecated its quantized dtypes. Once they are gone, the engine uses oneDNN instead.
    with warnings.catch_warnings(action="ignore"):
        weight = torch._make_per_channel_quantized_tensor(values, scales.double(), zero_points, 0)
        return torch.ops.quantized.linear_prepack(weight, None)


def fbgemm_product(inputs: Tensor, zero_point: int, weight: Any) -> Tensor:
    """Computes `inputs.round() @ weight.T` in float32. `inputs + zero_point` must lie from 0 to 255."""
    kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    return kernel(inputs, 1.0, zero_point, weight)


def vllm_inspect_models_in_process() -> None:
    """Makes vLLM inspect a model's class in this process.

    For a class that its disk cache lacks, vLLM starts a Python process that imports all of vLLM again, only
    to keep CUDA out of its own. A rank has initialised CUDA already, and is about to import the class anyway.
    """
    registry = _resolve("vllm.model_executor.models.registry")
    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = lambda function: function()


def vllm_sample_random(sampler: Any) -> Any:
    """Returns the method of vLLM's sampler that applies top-k and top-p and then samples the tokens."""
    return _attribute(sampler, "_sample_random")


def count_image_tokens(processor: Any, width: int, height: int) -> int | None:
    """Returns a processor's own count of an image's tokens, or None if it has none or refuses the size."""
    try:
        return int(processor._get_num_multimodal_tokens(image_sizes=[[height, width]])["num_image_tokens"][0])
    except Exception:
        return None


@contextmanager
def outside_running_event_loop() -> Iterator[None]:
    """Hides the event loop in which a notebook runs its cells, so that the block can run its own."""
    running_loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running_loop)
