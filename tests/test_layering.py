"""The boundaries between layers that the import linter cannot check."""

import ast
from pathlib import Path

import pullback.nn
import pullback.scipy.special
from pullback.core.primitive import Primitive
from pullback.eager.rules import EagerRules

THREAD_LOCALS = "inherited", "tracing"


def list_subclasses(cls):
    return [c for child in cls.__subclasses__() for c in (child, *list_subclasses(child))]


def test_primitives_that_define_eager_rules_inherit_the_mixin():
    rule_names = [name for name in vars(EagerRules) if name[0] != "_"]
    primitives = [c for c in list_subclasses(Primitive) if any(hasattr(c, n) for n in rule_names)]
    assert primitives
    assert [c for c in primitives if not issubclass(c, EagerRules)] == []


def find_patches(source):
    """Return the statements of `source` that set an attribute of a pullback module or class."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and "pullback" in n.module]
    imported = {alias.asname or alias.name for n in imports for alias in n.names}
    patches = []
    for node in nodes:
        match node:
            case (
                ast.Attribute(ast.Name(name), ctx=ast.Store())
                | ast.Call(ast.Name("setattr"), [ast.Name(name), *_])
                | ast.Subscript(ast.Call(ast.Name("vars"), [ast.Name(name)]), ctx=ast.Store())
            ) if name in imported - {"hooks", *THREAD_LOCALS}:
                patches.append(ast.unparse(node))
    return patches


def test_modules_patch_nothing_but_hooks():
    sample = "from pullback.core import a, hooks\na.x = hooks.y = vars(a)['z'] = setattr(a, 'w', 0)"
    assert len(find_patches(sample)) == 3
    paths = Path(pullback.__file__).parent.rglob("*.py")
    assert {path: found for path in paths if (found := find_patches(path.read_text()))} == {}
