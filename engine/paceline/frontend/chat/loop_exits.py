"""Adds `break` to a chat template's loops, where their remaining passes could have no effect.

Templates are written for engines that may lack `break`, so they search with a flag in a namespace and let
the loop run on. Gemma 4's and gpt-oss's do that over all later messages for each message: quadratic time.
"""

from jinja2 import nodes

# Expressions that only read. A call could be a macro's, which may write to a namespace.
_READS = (nodes.Name, nodes.Literal, nodes.Getattr, nodes.Getitem, nodes.Compare, nodes.Operand)
_CONDITION_PARTS = (*_READS, nodes.And, nodes.Or, nodes.Not, nodes.Test)


def add_loop_exits(template: nodes.Template) -> None:
    """Change `template` in place. Whatever it rendered before, it renders the same."""
    for loop in list(template.find_all(nodes.For)):
        match loop:
            case nodes.For(body=[nodes.If() as branch], else_=[], test=None, recursive=False):
                if _can_be_left_early(loop.iter):
                    own_names = {"loop", *(name.name for name in _names_in(loop.target))}
                    _exit_when_flag_skips_all(branch, own_names)
                    _exit_when_flag_is_set(branch, own_names)


def _can_be_left_early(iterable: nodes.Node) -> bool:
    """A range or a slice can. A generator would keep its unread items for a later loop."""
    match iterable:
        case nodes.Call(node=nodes.Name(name="range")) | nodes.Getitem(arg=nodes.Slice()):
            return True
    return False


def _exit_when_flag_skips_all(branch: nodes.If, own_names: set[str]) -> None:
    """A pass that only reads a flag changes nothing, so every later pass would do the same.

    `{% if ns.done %}{% else %}...` and `{% if not ns.done %}...{% endif %}` get `break` as the empty branch.
    """
    match branch.test.node if isinstance(branch.test, nodes.Not) else branch.test:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in own_names:
            if not branch.body:
                branch.body = [_break(branch)]
            elif not branch.elif_ and not branch.else_:
                branch.else_ = [_break(branch)]


def _exit_when_flag_is_set(branch: nodes.If, own_names: set[str]) -> None:
    """In `{% if CONDITION %}{% set ns.found = true %}{% endif %}`, a second match would add nothing."""
    match branch:
        case nodes.If(
            body=[nodes.Assign(target=nodes.NSRef(name=name), node=nodes.Const())], elif_=[], else_=[]
        ) if name not in own_names:
            parts = [branch.test, *branch.test.find_all(nodes.Node)]
            if all(isinstance(part, _CONDITION_PARTS) for part in parts):
                branch.body.append(_break(branch))


def _names_in(target: nodes.Node) -> list[nodes.Name]:
    return [target] if isinstance(target, nodes.Name) else list(target.find_all(nodes.Name))


def _break(branch: nodes.If) -> nodes.Break:
    return nodes.Break(lineno=branch.lineno)
