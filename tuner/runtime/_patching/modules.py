"""Marks a model as patched, by giving its outer modules a subclass that opens a scope around each call.

The subclass has the name of the original and adds no attribute or hook to an instance. So `jit.script`, `fx`, state
dicts and Accelerate's wrappers see what they saw before, while Dynamo sees a new type and compiles again.
"""

import copyreg
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch.nn.utils import parametrize

from tuner.runtime._patching import inductor
from tuner.runtime._patching.blocks import is_class_of_block
from tuner.runtime._patching.exporting import KeepingTunedOps, is_exporting
from tuner.runtime._patching.fusing import prepare_blocks
from tuner.runtime._patching.interception import interceptor, scope
from tuner.runtime._patching.layers import survey_layers
from tuner.runtime._patching.lossless import pack_layers
from tuner.runtime._patching.packed_layers import PackedLayer, restore
from tuner.runtime._patching.patches import Patch, TablePatch
from tuner.runtime._quantised.joined import part
from tuner.runtime._routing import is_class_of_experts

_is_compiling = torch.compiler.is_compiling
# These rewrite their own class, or are not run by Python.
_FIXED = torch.jit.ScriptModule, torch.fx.GraphModule, torch._dynamo.OptimizedModule, nn.modules.lazy.LazyModuleMixin


def patch(model: Any, how: Patch, left_alone: dict[str, str], *, lossless: bool = False) -> int:
    """Returns the number of layers that were reached, and adds the others to `left_alone`."""
    unpatch(model)
    inductor.register_passes()
    if isinstance(how, TablePatch) and how.fuses:
        left_alone |= prepare_blocks(model, how.table, lossless=lossless)
    if lossless and isinstance(how, TablePatch):
        left_alone |= pack_layers(model, how.table)
    for module in (entries := dict.fromkeys(_entry_points(model))):
        module.__class__ = _subclass(type(module), how)
    reached, others = survey_layers(model, entries)
    left_alone |= others
    return reached


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch and unpatch take a torch.nn.Module, not a {type(model).__name__}.")


def unpatch(model: Any) -> None:
    require_module(model)
    for module in model.modules():
        if base := vars(type(module)).get("_unpatched"):
            module.__class__ = base
        restore(module)
        part(module)
    interceptor.forget()
    interceptor.withdraw()  # another patched model registers them again when it is called


def scoped(call: Callable[..., Any], how: Patch, *, is_exported: bool = True) -> Callable[..., Any]:
    """Wraps a module's `_call_impl`. With `is_exported`, a graph from `torch.export` holds the table's op."""
    number = how.dispatcher.number if isinstance(how, TablePatch) and is_exported else None
    claim = inductor.spell_claim(how.dispatcher.number, how.host_us) if isinstance(how, TablePatch) else ""

    def _call_impl(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_compiling():
            if is_exporting() and number is not None:
                with KeepingTunedOps(number):
                    return call(self, *arguments, **keywords)
            inductor.claim_graph(claim)
            return call(self, *arguments, **keywords)
        if scope.is_open or how.is_idle:
            return call(self, *arguments, **keywords)
        return interceptor.run(_choose_server(how, self, arguments, keywords), call, self, *arguments, **keywords)

    return _call_impl


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _choose_server(how: Patch, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    size = next((x.numel() for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)), 0)
    server = how.server_for(module, size if type(size) is int else 0)
    interceptor.prepare(server is not None)
    return server


def _subclass(base: Any, how: Patch) -> type:
    if base in how.classes:
        return how.classes[base]

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        make, arguments, *rest = base.__reduce_ex__(self, max(2, protocol))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new, (base, how), *rest
        return make, tuple(base if argument is type(self) else argument for argument in arguments), *rest

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_call_impl": scoped(base._call_impl, how), "__reduce_ex__": __reduce_ex__, "_unpatched": base}
    members[inductor.PATCH_ATTRIBUTE] = staticmethod(lambda: how)
    if is_class_of_experts(base):
        members["forward"] = how.around_experts(base.forward)
    if is_class_of_block(base):
        members |= how.block_members(base)
    return how.classes.setdefault(base, type(base)(base.__name__, (base,), members))


def _new(base: Any, how: Patch) -> Any:
    inductor.register_passes()
    return base.__new__(_subclass(base, how))


def _entry_points(module: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the model, its children, which a direct call of `forward` reaches, and each module that has children.

    Other layers keep their class, since they are only ever called from one of those.
    """
    is_fixed = isinstance(module, (*_FIXED, PackedLayer)) or parametrize.is_parametrized(module)
    can_open_scope = not is_fixed and type(module).forward is not nn.Module.forward  # a container is never called
    if can_open_scope and (depth < 2 or module._modules or is_class_of_experts(type(module))):
        yield module
    if not isinstance(module, torch.jit.ScriptModule):
        for child in module.children():
            yield from _entry_points(child, depth + can_open_scope)


# Dynamo inlines these where it meets a patched module. As frames of their own they hold nothing to compile.
skip_code(scoped(nn.Module._call_impl, None).__code__)  # type: ignore[arg-type]
skip_code(interceptor.run.__code__)
