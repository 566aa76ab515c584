"""Reading a TensorFlow graph for how gradients and losses are scaled. Nothing here adds an operation, or runs one."""

import re
import sys
from typing import Any, Iterable, List, NamedTuple, Optional, Set, Tuple

_UNCHANGED = re.compile(r"(Ref)?(Identity|Switch|Merge)|Cast|Reshape|Snapshot|CheckNumerics(V2)?|Squeeze")
_DIVISION = re.compile(r"(Real)?Div|DivNoNan")
_ALLREDUCE = re.compile(r"Horovod(Grouped)?Allreduce")
APPLIES = re.compile(r"(?:Resource)?(?:Sparse)?Apply(\w+)")
_AVERAGE, _SUM = 0, 1  # Horovod's reduce_op
_DEEPEST = 40


def ancestors(operations: Iterable[Any], with_control: bool = True) -> Set[Any]:
    """These operations, and all that must run before them."""
    found, pending = set(), list(operations)
    while pending:
        operation = pending.pop()
        if operation not in found:
            found.add(operation)
            pending += [each.op for each in operation.inputs] + (operation.control_inputs if with_control else [])
    return found


def _constant(tensor: Any) -> Optional[float]:
    """tf.get_static_value would also forbid the script to feed the tensor."""
    operation = tensor.op
    while _UNCHANGED.fullmatch(operation.type):
        operation = operation.inputs[0].op
    if operation.type != "Const" or operation.outputs[0].shape.num_elements() != 1:
        return None
    return float(sys.modules["tensorflow"].make_ndarray(operation.get_attr("value")).reshape(()))


def _scaling(operation: Any) -> Optional[Tuple[Any, float]]:
    """If this only multiplies one of its inputs by a constant: that input, and the constant."""
    if _UNCHANGED.fullmatch(operation.type):
        return operation.inputs[0], 1.0
    if operation.type == "Mul" or _DIVISION.fullmatch(operation.type):
        first, second = operation.inputs
        by = _constant(second)
        if by:
            return first, by if operation.type == "Mul" else 1 / by
        by = _constant(first)
        if by and operation.type == "Mul":
            return second, by
    return None


def has_collective(operations: Iterable[Any]) -> bool:
    branches = (getattr(each, "_true_graph", None) for each in operations)
    inside = [each for branch in branches if branch for each in branch.get_operations()]
    return any(each.type.startswith("Horovod") for each in operations) or (bool(inside) and has_collective(inside))


def _users(tensor: Any, within: Set[Any]) -> List[Tuple[Any, Any]]:
    """The operations that read a tensor, each with the tensor as it gets it: also in and after a conditional."""
    found = []
    for each in (each for each in tensor.consumers() if each in within):
        branch = getattr(each, "_true_graph", None)
        if branch:
            within.update(branch.get_operations())
            inner = (inner for outer, inner in zip(list(each.inputs)[1:], branch.inputs) if outer is tensor)
            found += [user for one in inner for user in _users(one, within)]
        else:
            found.append((each, tensor))
    outputs = getattr(tensor.graph, "outputs", ())
    for at in (at for at, each in enumerate(outputs) if each is tensor):
        calls = (each for each in list(within) if getattr(each, "_true_graph", None) is tensor.graph)
        found += [user for call in calls for user in _users(call.outputs[at], within)]
    return found


def _attribute(operation: Any, name: str, default: float) -> float:
    return float(operation.get_attr(name)) if name in operation.node_def.attr else default


def reduction_factor(tensor: Any, within: Set[Any], size: int, depth: int = 0) -> Optional[float]:
    """What a rank's gradient becomes, as a multiple of the ranks' mean. None if no allreduce of it can be followed."""
    for operation, given in _users(tensor, within) if depth < _DEEPEST else ():
        if _ALLREDUCE.fullmatch(operation.type):
            kind = _attribute(operation, "reduce_op", _SUM)
            scale = _attribute(operation, "prescale_factor", 1) * _attribute(operation, "postscale_factor", 1)
            result = operation.outputs[[each is given for each in operation.inputs].index(True)]
            return scale if kind == _AVERAGE else _as_applied(result, within, scale * size) if kind == _SUM else None
        for output in operation.outputs if _UNCHANGED.fullmatch(operation.type) else ():
            factor = reduction_factor(output, within, size, depth + 1)
            if factor:
                return factor
    return None


def _as_applied(tensor: Any, within: Set[Any], factor: float) -> Optional[float]:
    """Follow a sum of gradients until it has become their mean, or has reached the optimizer."""
    for _ in range(_DEEPEST):
        users = [each for each, _ in _users(tensor, within) if each.type not in ("Shape", "ShapeN", "IsFinite")]
        is_used = len(users) > 1 and not any(_DIVISION.fullmatch(each.type) for each in users)  # by its formulas
        if abs(factor - 1) < 1e-3 or is_used or any(APPLIES.fullmatch(each.type) for each in users):
            return factor
        scaling = _scaling(users[0]) if len(users) == 1 else None
        outputs = [each for each in users[0].outputs if _users(each, within)] if scaling else []
        if not scaling or not outputs:
            return None
        tensor, factor = outputs[0], factor * scaling[1]
    return None


class Loss(NamedTuple):
    """A loss that is `scale` times the mean over a batch; or with `terms`, that many times the sum of those."""

    scale: float
    terms: Any = None


def _count(tensor: Any) -> Optional[float]:
    """If a tensor is the size of another, times a constant: that constant."""
    operation, scaling = tensor.op, _scaling(tensor.op)
    if scaling:
        inner = _count(scaling[0])
        return inner and inner * scaling[1]
    is_a_length = operation.type in ("StridedSlice", "Prod") and operation.inputs[0].op.type == "Shape"
    return 1.0 if operation.type == "Size" or is_a_length else None


def loss_form(tensor: Any, scale: float = 1.0, depth: int = 0) -> Optional[Loss]:
    """None if it has another form. Of a sum of losses, those count that are over a batch, and not a regulariser."""
    operation, scaling = tensor.op, _scaling(tensor.op)
    if depth > _DEEPEST:
        return None
    if scaling:
        return loss_form(scaling[0], scale * scaling[1], depth + 1)
    if operation.type in ("Add", "AddV2", "AddN", "Pack"):
        forms = list(filter(None, (loss_form(each, scale, depth + 1) for each in operation.inputs)))
        return forms[0] if len({(each.scale, each.terms is None) for each in forms}) == 1 else None
    if _DIVISION.fullmatch(operation.type):
        total, count = loss_form(operation.inputs[0], scale, depth + 1), _count(operation.inputs[1])
        return Loss(total.scale / count) if total and total.terms is not None and count else None
    if operation.type not in ("Mean", "Sum"):
        return None
    terms = operation.inputs[0]
    if terms.shape.num_elements() == 1 or terms.op.type == "Pack":
        return loss_form(terms, scale, depth + 1)
    sources = (
        each for each in ancestors([terms.op], with_control=False) if each.type in ("Placeholder", "IteratorGetNext")
    )
    if not any(each.type == "IteratorGetNext" or each.outputs[0].dtype.name != "resource" for each in sources):
        return None
    return Loss(scale, terms if operation.type == "Sum" else None)
