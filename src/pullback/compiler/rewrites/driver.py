"""Rewrites a graph by retracing it.

Each traced primitive is deduplicated (CSE), rewritten by the first matching rule, decomposed, or
else recorded. The primitives that a rule emits are processed likewise, so one pass reaches a fixed
point, provided that each rule makes progress.
"""

import functools
import importlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pullback.compiler.options import CompileOptions
from pullback.compiler.rewrites.storage_dtypes import legalize_arithmetic
from pullback.core.array import Array
from pullback.core.dtypes import is_storage_only
from pullback.core.graph import Graph, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.source_info import Source
from pullback.core.staging import FlatFunction, StagedTracer, StagingTrace
from pullback.core.tracing import tracing
from pullback.core.types import ArrayType

Rule = Callable[..., Any]
"""`(primitive, *operands) ->` equivalent results, or None if the rule does not match."""


class Definition(NamedTuple):
    """The operation that defines a value. Rules pattern-match on it."""

    primitive: Primitive
    args: Sequence[Array]


class Rules:
    """Rewrite rules, keyed by a primitive's class or by the primitive itself."""

    def __init__(self, *included: "Rules") -> None:
        self.table: dict[object, list[Rule]] = defaultdict(list)
        self.lazy_modules: dict[str, str] = {}
        """The module that holds the rules of each lazily registered class, by class name."""
        for rules in included:
            self.lazy_modules |= rules.lazy_modules
            for subject, subject_rules in rules.table.items():
                self.table[subject] += subject_rules

    def register[R: Rule](self, *subjects: type[Primitive] | Primitive) -> Callable[[R], R]:
        def add_rule(rule: R) -> R:
            for subject in subjects:
                self.table[subject].append(rule)
            return rule

        return add_rule

    def register_lazily(self, module: str, *class_names: str) -> None:
        """Import `module` when a primitive of one of `class_names` is first rewritten.

        Its `rules` take priority. Classes are given by name because most programs use none of them,
        and start faster without importing them either.
        """
        self.lazy_modules |= dict.fromkeys(class_names, module)

    def find_rules(self, primitive: Primitive) -> list[Rule]:
        classes = type(primitive).__mro__[:-2]
        subjects = [primitive, *classes] if primitive.elementwise else classes
        rules = [rule for subject in subjects for rule in self.table.get(subject, ())]
        for primitive_class in classes:
            if module := self.lazy_modules.get(primitive_class.__name__):
                rules[:0] = importlib.import_module(module).rules.find_rules(primitive)
        return rules

    def apply(self, graph: Graph, options: CompileOptions) -> Graph:
        """Return `graph` rewritten, with no repeated or dead nodes."""
        trace = _RewritingTrace(self, options)
        return trace.build_graph(functools.partial(retrace_graph, graph), graph.in_types)


class _Unhashed(NamedTuple):
    """A part of a dictionary key that is compared, but that adds nothing to the hash."""

    value: object

    def __hash__(self) -> int:
        return 0


class _RewritingTrace(StagingTrace):
    def __init__(self, rules: Rules, options: CompileOptions) -> None:
        super().__init__("the compiler")
        self.rewritten_subgraphs: dict[Graph, list[tuple[list[Source | None], Graph]]] = {}
        """The table of `rewrite_subgraph`, which nested traces share."""
        self.rules, self.options, self.depth = rules, options, 0
        self.definitions: dict[Hashable, Definition] = {}
        self.original_definitions: dict[Hashable, tuple[Primitive, Sequence[Array]]] = {}
        self.guarded: set[Hashable] = set()
        self.use_counts: dict[Var, int] = {}
        self.cse_cache: dict[Hashable, Sequence[Array]] = {}
        self.analysis_cache: dict[Hashable, Any] = {}
        self.matching_rules: dict[object, list[Rule]] = {}

    def build_graph(self, function: FlatFunction, types: Sequence[ArrayType]) -> Graph:
        with self:
            graph, captured = self.finish(function(*map(self.new_input, types)))
        # These refer to tracers, which refer to this trace. Without the cycle, it is freed at once.
        self.definitions, self.original_definitions, self.cse_cache = {}, {}, {}
        self.analysis_cache = {}
        assert not captured, f"a rule captured {[x.aval for x in captured]}"
        return graph

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        if primitive.effectful:
            return self._rewrite_primitive(primitive, args)
        # Hashing a subgraph walks all of it, so it is compared only if the operands are equal.
        operands: list[Hashable] = [
            _Unhashed(primitive) if primitive.subgraph_fields else primitive
        ]
        for x in args:
            operands.append(x.variable if type(x) is StagedTracer else self.to_atom(x))
        if (results := self.cse_cache.get(key := tuple(operands))) is None:
            self.depth += 1
            self.cse_cache[key] = results = self._rewrite_primitive(primitive, args)
            self.depth -= 1
            if len(results) == 1 and type(result := results[0]) is StagedTracer:
                self.original_definitions[result.variable] = primitive, args
        return results

    def _rewrite_primitive(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        if primitive.is_arithmetic:
            for x in args:
                if is_storage_only(x.aval.dtype):
                    return legalize_arithmetic(primitive, args)
        subject = primitive if primitive.elementwise else type(primitive)
        if (rules := self.matching_rules.get(subject)) is None:
            rules = self.matching_rules[subject] = self.rules.find_rules(primitive)
        for rule in rules:
            if (results := rule(primitive, *args)) is not None:
                return primitive.wrap_results(results)
        if (results := primitive.decompose(*args)) is not None:
            return primitive.wrap_results(results)
        return self.emit_unchanged(primitive, args)

    def emit_unchanged(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        results = self.record(primitive, args)
        definition = tuple.__new__(Definition, (primitive, args))  # Its constructor is slower.
        for var in self.nodes[-1].outputs:
            self.definitions[var] = definition
        return results


def _get_trace() -> _RewritingTrace:
    assert isinstance(tracing.trace, _RewritingTrace)
    return tracing.trace


def get_definition(x: Array) -> Definition | None:
    """Return the operation that defines `x`, or None for an input or a literal."""
    trace: Any = tracing.trace  # This is the hottest path of the rewrites, so it is not checked.
    return trace.definitions.get(x.variable) if type(x) is StagedTracer else None


def get_original_definition(x: Array) -> Definition | None:
    """Return the latest operation that produced `x`, as it was before the rules rewrote it."""
    pair = _get_trace().original_definitions.get(x.variable) if type(x) is StagedTracer else None
    return pair and Definition(*pair)


def mark_guarded(x: Array, definition: Definition) -> None:
    """Let later rules match on `definition`, in place of the guard that computes `x`."""
    trace = _get_trace()
    trace.definitions[trace.to_atom(x)] = definition
    trace.guarded.add(trace.to_atom(x))


def is_guarded(x: Array) -> bool:
    """Whether `x` is computed in a cheaper order than its definition states."""
    return _get_trace().to_atom(x) in _get_trace().guarded


def retrace_graph(graph: Graph, *args: Array) -> list[Array]:
    """Apply `graph` to `args` in the rewriting trace, and record each value's use count."""
    trace = _get_trace()
    operands = [x for node in graph.nodes for x in node.inputs if type(x) is Var]
    old_counts, new_counts = Counter([*graph.outputs, *operands]), trace.use_counts

    def apply_node(node: Node, values: list[Array]) -> Sequence[Array]:
        results = trace.process(node.primitive, values)
        for var, result in zip(node.outputs, results):
            if type(result) is StagedTracer:
                new_var = result.variable
                new_counts[new_var] = new_counts.get(new_var, 0) + old_counts.get(var, 0)
        return results

    return graph.interpret(args, apply_node)


def is_used_once(x: Array) -> bool:
    """Whether `x` has one use in the graph being rewritten. This is an estimate."""
    return type(x) is StagedTracer and _get_trace().use_counts.get(x.variable) == 1


def get_analysis_cache() -> dict[Hashable, Any]:
    """Return a table in which rules memoize facts about the values of the current graph."""
    return _get_trace().analysis_cache


def get_rewrite_depth() -> int:
    """Return the nesting depth of rule applications. A recursive rule must bound it."""
    return _get_trace().depth


def emit_unchanged(primitive: Primitive, *args: Array) -> Sequence[Array]:
    """Record `primitive` applied to `args`, without applying any rule."""
    return _get_trace().emit_unchanged(primitive, args)


def get_options() -> CompileOptions:
    return _get_trace().options


def trace_subgraph(function: FlatFunction, types: Sequence[ArrayType]) -> Graph:
    """Trace `function` into a new graph, under the rules and options that are being applied."""
    outer = _get_trace()
    inner = _RewritingTrace(outer.rules, outer.options)
    inner.rewritten_subgraphs = outer.rewritten_subgraphs
    return inner.build_graph(function, types)


def rewrite_subgraph(graph: Graph) -> Graph:
    """Return `graph`, rewritten under the rules and options that are being applied.

    It is memoized by structure and source lines. Repeated layers then share the result, and a rule
    may discard it without doubling the work per nesting level.
    """
    sources = [node.source for node in graph.list_all_nodes()]
    variants = _get_trace().rewritten_subgraphs.setdefault(graph, [])
    for variant_sources, rewritten in variants:
        if variant_sources == sources:
            return rewritten
    rewritten = trace_subgraph(functools.partial(retrace_graph, graph), graph.in_types)
    variants.append((sources, rewritten))
    return rewritten
