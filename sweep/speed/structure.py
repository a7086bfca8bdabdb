"""Find a model's repeated layers and its head, and change what a forward or a tensor does."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves

from sweep.base.undo import Undo
from sweep.records.record import Facts

Forward = Callable[..., Any]
_LAYERS_FOR_A_GRAPH = 2  # with no more, compiling them apart saves little and loses much fusion
# A head is small below this many outputs, unless it has this share of the parameters.
_MANY_CLASSES, _LARGE_HEAD = 8192, 0.1


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists that hold one kind of composite module."""
    children = list(model.children())
    is_numbered = isinstance(model, nn.ModuleDict) and all(map(str.isdecimal, model))
    if (
        (is_numbered or isinstance(model, nn.ModuleList | nn.Sequential))
        and len({type(child) for child in children}) == 1
        and not isinstance(children[0], nn.ModuleList)
        and len(list(children[0].modules())) > 2
    ):
        return children
    return [layer for child in children for layer in find_layers(child)]


def listed(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Iterating over a `ModuleDict` would give its keys."""
    return list(layers.values() if isinstance(layers, nn.ModuleDict) else layers)


def facts_of(model: nn.Module, layers: Sequence[nn.Module], head: nn.Module | None) -> Facts:
    """What the model is made of."""
    parameters = count_parameters(model)
    graphs = _count_graphs(model, layers)
    return Facts(
        parameters=parameters,
        trainable_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        has_layers=bool(layers),
        layers_differ=graphs > 1 and len(layers) <= _LAYERS_FOR_A_GRAPH * graphs,
        is_encoder_decoder=any(
            {"encoder", "decoder"} <= dict(each.named_children()).keys() for each in model.modules()
        ),
        has_head=type(head) is nn.Linear,
        small_head=isinstance(head, nn.Linear)
        and head.out_features < _MANY_CLASSES
        and head.weight.numel() < _LARGE_HEAD * parameters,
        module_kinds=_module_kinds(model),
    )


def _count_graphs(model: nn.Module, layers: Sequence[nn.Module]) -> int:
    """Like layers of two lists seldom get inputs of one shape: in a UNet, each has a resolution."""
    lists = {module: name.rpartition(".")[0] for name, module in model.named_modules()}
    shapes = {each: tuple(p.shape for p in each.parameters()) for each in layers}
    return len({(lists.get(each), type(each), shapes[each]) for each in layers})


def _module_kinds(model: nn.Module) -> tuple[str, ...]:
    """The names of torch.nn's classes that the model's modules are, or inherit from."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return tuple(sorted(cls.__name__ for cls in classes if getattr(nn, cls.__name__, None) is cls))


def is_quantized(model: nn.Module) -> bool:
    return any(getattr(each, "quant_state", None) is not None for each in model.parameters())


def count_parameters(model: nn.Module) -> int:
    """A 4-bit weight has two parameters in each of its bytes."""
    shapes = (getattr(each, "quant_state", None) or each for each in model.parameters())
    return sum(math.prod(each.shape) for each in shapes)


def find_head(model: nn.Module) -> nn.Module | None:
    """The first named head, or else the only linear layer with an output for each token."""
    for module in model.modules():
        if (head := named_head(module)) is not None:
            return head
    sizes = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    vocabulary = max(sizes, default=None)
    linears = (each for each in model.modules() if isinstance(each, nn.Linear))
    fitting = [each for each in linears if each.out_features == vocabulary]
    return fitting[0] if len(fitting) == 1 else None


def named_head(model: nn.Module) -> nn.Module | None:
    if callable(getter := getattr(model, "get_output_embeddings", None)):
        try:
            head = getter()
        except NotImplementedError:
            return None
    else:
        head = getattr(model, "lm_head", None) or getattr(model, "head", None)
    return head if isinstance(head, nn.Module) and not isinstance(head, ScriptModule) else None


def has_forward(module: nn.Module) -> bool:
    """A container has none. The class of a TorchScript module raises if it is asked for its own."""
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def parts_beside(model: nn.Module, head: nn.Module | None) -> Iterator[nn.Module]:
    """The largest callable submodules that do not contain `head`."""
    for child in model.children():
        if child is head:
            continue
        if head in set(child.modules()) or not has_forward(child):
            yield from parts_beside(child, head)
        else:
            yield child


def wrap_forward(module: nn.Module, wrap: Callable[[Forward], Forward]) -> None:
    """Replace `module.forward` by `wrap(forward)`, both taking the module first.

    Parameter names stay as they are, hooks stay outside, and a deep copy binds to the copy.
    """
    bound = module.forward
    plain = getattr(bound, "__func__", None) or (lambda _, *args, **kwargs: bound(*args, **kwargs))
    wrapped = functools.wraps(plain, updated=())(wrap(plain))
    function = _LikeScriptMethod(wrapped, bound) if isinstance(module, ScriptModule) else wrapped
    # Not by setattr, which a wrapper such as Fabric's passes on to the module inside it.
    vars(module)["forward"] = MethodType(function, module)


class _LikeScriptMethod:
    """TorchScript reads a module's `code` and `graph` from its forward."""

    def __init__(self, function: Forward, method: Any) -> None:
        self._function, self._method = function, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)


class _OfInstances:
    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self._original, self._replacement = original, replacement

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        return self._original if instance is None else MethodType(self._replacement, instance)


def replace_tensor_methods(undo: Undo, **methods: Callable[..., Any]) -> None:
    """The class itself still gives the originals.

    torch hands `Tensor.to` to a subclass's `__torch_function__`, which compares it with the one
    that it saw on import. With another, torchvision's masks would stop being masks.
    """
    torch._dynamo.eval_frame.skip_code(_OfInstances.__get__.__code__)  # or it would be compiled
    for name, new in methods.items():
        new.__name__ = name  # by which the compiler knows a tensor's method
        undo.set(Tensor, **{name: _OfInstances(getattr(Tensor, name), new)})


def is_under_a_transform() -> bool:
    """Those of `torch.func`, such as `vmap`, allow neither checkpoints nor other memory formats."""
    return torch._C._are_functorch_transforms_active()


def is_in_a_backward_pass() -> bool:
    """A module that is called there is being recomputed."""
    return torch._C._current_graph_task_id() != -1


def nodes_behind(outputs: Any) -> list[Any]:
    """The nodes of the autograd graph that made the tensors in `outputs`."""
    waiting = [each.grad_fn for each in tree_leaves(outputs) if isinstance(each, Tensor)]
    nodes: dict[Any, None] = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(nodes)
