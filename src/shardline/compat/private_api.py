"""Every private name of torch, transformers and vLLM that shardline uses.

They may change in any release, so they are looked up here and nowhere else. Where a run can do without
one, its absence is an answer. Otherwise the error names it and the versions that have it.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardline.errors import UserError

TESTED = "torch 2.11 to 2.16 and transformers 5.17 to 5.27"


def _missing(name: str) -> UserError:
    installed = " and ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    return UserError(f"shardline needs {name}, which {installed} lack. It runs with {TESTED}.")


@cache
def _named(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path.replace(":", ".")) from error


def _member(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _missing(f"{type(owner).__name__}.{name}") from error


def model_class(auto_class: Any, config: Any) -> Any:
    """The class that an Auto class of transformers would build for this config, or None."""
    return _member(auto_class, "_model_mapping").get(type(config), None)


def compute_unsaved_buffers(module: nn.Module, model: Any) -> None:
    """Fills the buffers that no checkpoint holds, as `from_pretrained` does."""
    if any(_member(each, "_non_persistent_buffers_set") for each in module.modules()):
        _member(model, "_init_weights")(module)


def plain_function(member: Any) -> Any:
    """The torch code behind a function that transformers may swap for a kernel. None if it is no function."""
    if isinstance(member, nn.Module):  # such a function may be the only one that a module's forward calls
        cells = (cell.cell_contents for cell in type(member).forward.__closure__ or ())
        member = next(filter(inspect.isfunction, cells), None)
    return inspect.unwrap(member) if inspect.isfunction(member) else None


def apply_gate(experts: nn.Module, rows: Tensor) -> Tensor:
    """What lies between the two products of a gated expert."""
    return _member(experts, "_apply_gate")(rows)


def replace_tensors(module: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    """What `.to()` calls. It reaches gradients and buffers too, and FSDP2 renews its views in it."""
    _member(module, "_apply")(replacement)


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's piece of a DTensor starts."""
    locate = _named("torch.distributed.tensor._utils:compute_local_shape_and_global_offset")
    return tuple(locate(tuple(tensor.shape), tensor.device_mesh, tensor.placements)[1])


def default_store() -> dist.Store:
    return _named("torch.distributed.distributed_c10d:_get_default_store")()


def collectives_started(group: Any) -> int | None:
    """None if the group's backend does not count them."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return None


def drop_gathered_gradients(unit: Any) -> None:
    """Those that FSDP2's `reset_iter_state` leaves behind."""
    for group in _member(_member(unit, "_get_fsdp_state")(), "_fsdp_param_groups"):
        for parameter in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(parameter):  # before torch 2.16
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter.unsharded_param.grad = None


def norms(tensors: list[Tensor]) -> Iterable[Tensor]:
    """In a few kernels, however many tensors there are."""
    return _named("torch:_foreach_norm")(tensors)


def scale_all(tensors: list[Tensor], factor: float) -> None:
    _named("torch:_foreach_mul_")(tensors, factor)


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart even on the meta device, where they have no address."""
    return _member(tensor.untyped_storage(), "_cdata")


def dispatch_mode() -> Any:
    """The base class of a context that sees every operator."""
    return _named("torch.utils._python_dispatch:TorchDispatchMode")


def leaves(nested: Any) -> list[Any]:
    return _named("torch.utils._pytree:tree_leaves")(nested)


def compiler_settings(forgiving: bool) -> ExitStack:
    """Around each call of compiled code: settings belong to a thread, and a GPU's backward has its own."""
    settings: dict[str, dict[str, Any]] = {
        "torch._dynamo.config": {
            "recompile_limit": 64,  # for all models and kinds of pass together
            "specialize_float": True,
            "suppress_errors": forgiving,
        },
        # Else a first pack that is as long as the model is wide would tie the two sizes together.
        "torch.fx.experimental._config": {"use_duck_shape": False},
        # The backward pass computes norms and activations again, which saves a third of a block's memory.
        "torch._functorch.config": {"ban_recompute_materialized_backward": False},
    }
    stack = ExitStack()
    for path, wanted in settings.items():
        config = _named(f"{path}:")
        stack.enter_context(config.patch({key: wanted[key] for key in wanted if hasattr(config, key)}))
    return stack


def flash_kernels() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Forward and backward. The public function has no gradient for its log-sum-exps."""
    return _named("torch:ops.aten._flash_attention_forward"), _named(
        "torch:ops.aten._flash_attention_backward"
    )


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Any:
    """A GPU's attention with a bias, and the log-sum-exps, which the public function does not return."""
    kernel = _named("torch:ops.aten._scaled_dot_product_efficient_attention")
    output, totals, *_ = kernel(query, key, value, bias.expand(*query.shape[:3], -1), True, scale=scale)
    return output, totals[:, :, : query.shape[2]]  # the kernel pads them


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Any:
    """The same on a CPU."""
    kernel = _named("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
    return kernel(query, key, value, attn_mask=bias, scale=scale)


def has_onednn() -> bool:
    names = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in names)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def onednn_layout(weight: Tensor, rows: int) -> Tensor:
    """The weight as oneDNN would arrange it for inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)


def onednn_has_bfloat16() -> bool:
    return has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def vllm_draw(sampler: Any) -> Any:
    """The method in which vLLM's sampler applies top-k and top-p, and draws."""
    return _member(sampler, "_sample_random")
