"""Fuzz `export.deserialize` with documents that are mutated but have a correct checksum.

Run `python -m fuzz.export_loader --count 5000` in `tests/`. A mutant must be rejected with a
formatted ValueError, or load. With `--run`, each small one that loads is also compiled and called.
"""

import argparse
import json
import random

import numpy as np
from export_programs import export_every_operation, export_policy

from pullback import export
from pullback.core import dtypes
from pullback.core.array import Concrete
from pullback.core.errors import is_formatted_error
from pullback.core.graph import Graph
from pullback.core.types import ArrayType
from pullback.export import container
from pullback.export.operations import ELEMENTWISE, OPERATIONS
from pullback.export.schema import DTYPE_NAMES
from pullback.transforms.jit import jit

_ARBITRARY_VALUES = [
    None, True, -1, 0, 1, 2**31, 2**48, 10**30, 0.5, 1e300, "", "leaf", [], [0], [[]], {},
    {"polynomial": [[1, 2]]}, {"polynomial": []}, {"reciprocal": []}, {"text": ["a", [[1, 1]]]},
]  # fmt: skip


def list_seed_documents():
    """Return (document, tensors) for a symbolic function, and for each node of another."""
    seeds = [container.read_container(bytes(export_policy().serialize(1)))]
    graph, _ = export_every_operation().program.instantiate(())
    visited = set()
    for node in graph.nodes:
        if (
            key := (node.primitive.name, node.primitive.elementwise or len(seeds) % 4)
        ) not in visited:
            visited.add(key)
            operands = list(dict.fromkeys(x for x in node.inputs if not hasattr(x, "array")))
            function = jit(Graph(operands, [node], node.outputs).__call__)
            blob = export.export(function)(*[x.aval for x in operands]).serialize()
            seeds.append(container.read_container(bytes(blob)))
    return seeds


def _list_slots(value):
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    return [slot for key in keys for slot in [(value, key), *_list_slots(value[key])]]


def mutate_document(document, rng):
    document = json.loads(json.dumps(document))
    for _ in range(rng.choice([1, 1, 2])):
        slots = _list_slots(document if rng.random() < 0.2 else document.get("programs"))
        parent, key = rng.choice(slots or _list_slots(document))
        value, choice = parent[key], rng.random()
        if choice < 0.1:
            del parent[key]
        elif choice < 0.25:
            parent[key] = json.loads(json.dumps(rng.choice(_ARBITRARY_VALUES)))
        elif type(value) in (int, bool):
            parent[key] = not value if type(value) is bool else value + rng.choice([-3, -1, 1, 2])
        elif key == "op":
            parent[key] = rng.choice([*ELEMENTWISE, *OPERATIONS])
        elif key == "dtype":  # Change every occurrence, so that the types may stay consistent.
            document = json.loads(
                json.dumps(document).replace(json.dumps(value), json.dumps(rng.choice(DTYPE_NAMES)))
            )
        elif type(value) is list and value:
            value.insert(rng.randrange(len(value)), json.loads(json.dumps(rng.choice(value))))
        else:
            other_parent, other_key = rng.choice(slots or [(parent, key)])
            parent[key] = json.loads(json.dumps(other_parent[other_key]))
    return document


def _call_on_ones(exported):
    graph, captured = exported.program.instantiate((2,) * len(exported.program.dimension_names))
    types = [*graph.in_types, *(x.aval for node in graph.list_all_nodes() for x in node.outputs)]
    may_loop = any(node.primitive.name == "While" for node in graph.list_all_nodes())
    if may_loop or any(x.nbytes > 1 << 20 for x in types):
        return
    make_ones = lambda x: Concrete(x, np.ones(x.shape, dtypes.get_storage_dtype(x.dtype)))
    arrays = [make_ones(ArrayType(x.shape, x.dtype)) for x in graph.in_types[len(captured) :]]
    args, kwargs = exported.in_tree.unflatten(arrays)
    exported.call(*args, **kwargs)


def check_mutant(seeds, seed, should_run=False):
    """Return whether the mutant of `seed` loads. Raise if it fails in any other way."""
    rng = random.Random(seed)
    document, tensors = seeds[0] if rng.random() < 0.2 else rng.choice(seeds)
    try:
        exported = export.deserialize(
            container.write_container(mutate_document(document, rng), tensors)
        )
        if should_run:
            _call_on_ones(exported)
    except (ValueError, IndexError) as error:
        if not is_formatted_error(error):
            raise
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--run", action="store_true")
    options, seeds, loaded_count, failure_count = parser.parse_args(), list_seed_documents(), 0, 0
    for seed in range(options.seed, options.seed + options.count):
        try:
            loaded_count += check_mutant(seeds, seed, options.run)
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}: {error!r:.200}", flush=True)
    print(f"{options.count} mutants: {loaded_count} loaded, {failure_count} failed")
    return bool(failure_count)


if __name__ == "__main__":
    raise SystemExit(main())
