"""What the planner reads from the private parts of modules: FSDP1's flat parameters, and batch norm's bases."""

from torch import nn

COMPILED_CALL = "_compiled_call_impl"  # the attribute that `module.compile()` sets


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by compiling its `forward`."""
    return (
        "_orig_mod" in module._modules
        or vars(module).get(COMPILED_CALL) is not None
        or is_compiled_function(module.forward)
    )


def is_compiled_function(function: object) -> bool:
    # `torch.compiler.disable` marks a function in the same way, and with a second mark.
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def plain_parameters(model: nn.Module) -> dict[nn.Module, dict[str, tuple[tuple[int, ...], bool]]]:
    """Each module's own parameters as (whole shape, trainable), however FSDP has flattened or sharded them.

    A 4-bit weight has the shape that it had before it was packed.
    """
    found: dict[nn.Module, dict[str, tuple[tuple[int, ...], bool]]] = {}
    for module in model.modules():
        own = {name: p for name, p in module._parameters.items() if p is not None and name != "_flat_param"}
        found[module] = {name: (tuple(p.shape), p.requires_grad) for name, p in own.items()}
    for module in model.modules():
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is None:
            continue
        originals = flat._params or [flat] * len(flat._shapes)
        for info, shape, original in zip(flat._param_infos, flat._shapes, originals, strict=True):
            found[info.module][info.param_name] = (tuple(shape), original.requires_grad)
        for info in flat._shared_param_infos:
            found[info.module][info.param_name] = found[info.prim_module][info.prim_param_name]
    for module, shapes in found.items():
        packed = any(kind.__name__ == "Linear4bit" for kind in type(module).__mro__)
        if packed and isinstance(module, nn.Linear) and "weight" in shapes:
            shapes["weight"] = (module.out_features, module.in_features), False
    return found


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def tracks_running_stats(module: nn.Module) -> bool:
    """Batch norm's kernels write their statistics without the schema saying so."""
    return (
        isinstance(module, nn.modules.batchnorm._NormBase) and module.training and module.track_running_stats
    )
