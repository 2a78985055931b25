"""Generate random programs as Python source, evaluating each line with the reference."""

import math
import random
import re
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import pullback
import pullback.numpy as jnp
from fuzz.reference import InexactResult, Reference
from pullback import lax
from pullback.core import dtypes, settings
from pullback.core.array import as_array
from pullback.primitives import indexing

PROGRAM_GLOBALS = {"pullback": pullback, "jnp": jnp, "lax": lax, "np": np, "indexing": indexing}
_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 40, 65, 130]
_LARGE_SIZES = [3, 10, 16, 28, 64, 100, 128, 257, 512, 700]
DTYPES = [
    *["float32"] * 12, *["float64", "int32"] * 3, "bool", "int8", "uint8", "int16", "uint16",
    "uint32", "int64", "uint64", "float16", "bfloat16", "complex64", "complex128",
]  # fmt: skip


def find_names(text):
    return re.findall(r"\b[vf]\d+\b", text)


@dataclass(frozen=True)
class Program:
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    values: dict
    """The value of each variable at generation time. A variable that no line assigns is an
    input.
    """
    smooth: bool
    """Whether the program is differentiable, on real inputs. Otherwise inputs are small
    integers.
    """
    check_bounds: bool

    @property
    def inputs(self):
        assignment_targets = [line.split(" = ")[0] for line in self.lines if "return" not in line]
        defined = set(find_names(" ".join(assignment_targets)))
        used = find_names(" ".join([*self.lines, *self.outputs]))
        return [name for name in dict.fromkeys(used) if name not in defined]

    def format_source(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body])

    def build_function(self):
        scope = dict(PROGRAM_GLOBALS)
        exec(self.format_source(), scope)
        return scope["program"]

    def __str__(self):
        types = ", ".join(f"{name}: {self.values[name].aval}" for name in self.inputs)
        return f"# {types}\n{self.format_source()}"

    def prune(self):
        """Return this program after dead code elimination."""
        live = set(self.outputs)
        depth = lambda line: len(line) - len(line.lstrip())

        def remove_dead_lines(lines):
            live_lines, end = [], len(lines)
            for start in reversed(range(end)):
                if depth(head := lines[start]) == depth(lines[0]):
                    targets = find_names(head.split("(" if "def " in head else " = ")[0])
                    if "return" in head or live.intersection(targets):
                        live.update(find_names(head))
                        live_lines[:0] = [head, *remove_dead_lines(lines[start + 1 : end])]
                    end = start
            return live_lines

        return replace(self, lines=tuple(remove_dead_lines(self.lines)))

    def generate_simplifications(self):
        """Yield programs with fewer outputs, an earlier output, or one line replaced by an
        input.
        """
        if len(self.outputs) > 1:
            for name in self.outputs:
                yield replace(self, outputs=(name,)).prune()
                yield replace(self, outputs=tuple(x for x in self.outputs if x != name)).prune()
        for line in self.lines:
            if re.match(r"v\d+ = ", line) and (name := line.split()[0]) not in self.outputs:
                yield replace(self, outputs=(name,)).prune()
        for line in reversed(self.lines):
            if " = " in line:
                yield replace(self, lines=tuple(x for x in self.lines if x != line)).prune()


class Variable(str):
    """A variable name that carries the shape and dtype of its value."""

    def __new__(cls, name, value):
        self = super().__new__(cls, name)
        self.shape, self.ndim, self.size = value.shape, value.ndim, value.size
        self.dtype, self.kind = value.dtype.name, dtypes.get_kind(value.dtype)
        return self


class NotApplicable(Exception):
    """The operation does not apply to the chosen operand."""


def require(condition):
    if not condition:
        raise NotApplicable


class ProgramWriter(random.Random):
    """The random generator for one program, and the lines generated so far."""

    def __init__(self, seed, operations):
        super().__init__(seed)
        self.smooth, self.numpy_rng = self.flip_coin(0.12), np.random.default_rng(seed)
        # Each program uses few operations and sizes, so that they often combine.
        usable_operations = [op for op in operations if op.smooth or not self.smooth]
        self.operations = self.choices(
            usable_operations, [op.weight for op in usable_operations], k=self.randint(3, 12)
        )
        self.sizes = self.choices(_SIZES[: self.choice([8, 18, 24, 24])], k=3)
        self.max_elements = 12_000  # An approximate limit per array.
        if self.flip_coin(0.05):
            self.sizes, self.max_elements = self.choices(_LARGE_SIZES, k=3), 300_000
        self.sizes += [0] * self.flip_coin(0.06)
        self.dtypes = ["float64"] if self.smooth else self.choices(DTYPES, k=self.choice([1, 1, 3]))
        self.scope, self.lines, self.visible = dict(PROGRAM_GLOBALS), [], []
        self.depth = self.count = 0

    def flip_coin(self, probability):
        return self.random() < probability

    def choose_size(self):
        return self.choice(self.sizes if self.flip_coin(0.85) else [1, 2, 3])

    def choose_shape(self, ndim=None, max_elements=None):
        ndim = self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]) if ndim is None else ndim
        sizes = [self.choose_size() for _ in range(ndim)]
        while math.prod(max(n, 1) for n in sizes) > (max_elements or self.max_elements):
            sizes[sizes.index(max(sizes))] //= 2
        return tuple(sizes)

    def choose_axis(self, x):
        require(x.ndim)
        return self.randrange(x.ndim)

    def choose_axes(self, x):
        require(x.ndim)
        return tuple(sorted(self.sample(range(x.ndim), self.randint(1, x.ndim))))

    # Variables

    def make_name(self, prefix="v"):
        self.count += 1
        return f"{prefix}{self.count}"

    def bind_value(self, value):
        self.scope[name := self.make_name()] = value
        return Variable(name, value)

    def add_input(self, shape, dtype, low=-3, high=3):
        require(math.prod(shape) <= 4 * self.max_elements)
        dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
        draw = lambda: self.numpy_rng.integers(low, high + 1, shape)
        if self.smooth and dtype.kind == "f":
            values = self.numpy_rng.normal(size=shape)
        else:
            values = {"c": draw() + 1j * draw(), "b": draw() > 0}.get(dtype.kind, draw())
        return self.bind_value(as_array(np.asarray(values).astype(dtype)))

    def pick_variable(self):
        """Return a visible variable, usually the most recent one, or a new input."""
        if not self.visible or self.flip_coin(0.08):
            self.visible.append(self.add_input(self.choose_shape(), self.choice(self.dtypes)))
            return self.visible[-1]
        return self.visible[-1] if self.flip_coin(0.6) else self.choice(self.visible)

    def make_operand(self, shape, dtype):
        """Return a variable of `shape` and `dtype`: an existing one, a derived one or a new
        input.
        """
        shape = tuple(shape)
        candidates = [x for x in self.visible if (x.shape, x.dtype) == (shape, dtype)]
        if candidates and self.flip_coin(0.7):
            return self.choice(candidates)
        if self.flip_coin(0.35):
            return self.coerce(self.pick_variable(), shape, dtype)
        if self.flip_coin(0.1):
            return self.assign(f"jnp.full({shape}, {self.choice([0, 0, 1, 2])}, '{dtype}')")
        if self.flip_coin(0.12):
            small = self.add_input([n if self.flip_coin(0.5) else 1 for n in shape], dtype)
            return self.assign(f"jnp.broadcast_to({small}, {shape})")
        if self.flip_coin(0.12):
            longer = self.add_input((*shape, self.choice([*shape, 5, self.choose_size()])), dtype)
            return self.assign(f"{longer}.sum(-1, '{dtype}')")
        return self.add_input(shape, dtype)

    def coerce(self, x, shape, dtype):
        """Slice, tile and convert `x` to `shape` and `dtype`."""
        size = math.prod(shape)
        if size and not x.size:
            return self.add_input(shape, dtype)
        if x.dtype != dtype:
            x = self.assign(f"{x}{'.real' * (x.kind == 'c')}.astype('{dtype}')")
        if x.shape == shape:
            return x
        if x.ndim == len(shape) and all(n == 1 or n >= m for n, m in zip(x.shape, shape)):
            slices = ", ".join(f":{m}" for m in shape)
            return self.assign(f"jnp.broadcast_to({x}[{slices}], {shape})")
        tiled = f"jnp.tile({x}.ravel(), {-(-size // x.size)})" if size > x.size else f"{x}.ravel()"
        return self.assign(f"{tiled}[:{size}].reshape({shape})")

    def make_indices(self, shape, extent):
        """Return indices into an axis of size `extent`. Some may be out of bounds."""
        dtype = self.choice(["int32", "int32", "int32", "int64", "uint8", "int8", "uint32"])
        overshoot = self.choice([0, 0, 2, 70])
        if shape and self.flip_coin(0.25):
            iota = f"jnp.arange({math.prod(shape)}).reshape({shape})"
            return self.assign(iota + self.choice(["", "", " - 1", " * 2", " // 2", " % 3"]))
        if not self.smooth and self.flip_coin(0.25):
            return self.make_operand(shape, "int32")
        return self.add_input(shape, dtype, -overshoot, max(extent - 1, 0) + overshoot)

    # Lines

    def write_line(self, line):
        self.lines.append("    " * self.depth + line)

    def assign(self, expression):
        return self.unpack(expression, single=True)[0]

    def unpack(self, expression, single=False):
        value = eval(expression, self.scope)
        values = [value] if single else list(value)
        require(all(x.size <= 4 * self.max_elements for x in values))
        names = list(map(self.bind_value, values))
        self.write_line(f"{', '.join(names)}{'' if single else ','} = {expression}")
        self.visible += names
        return names

    def limit_magnitude(self, x, max_magnitude=100):
        """Return `x`, rescaled or wrapped if a finite element exceeds `max_magnitude`."""
        magnitudes = abs(np.asarray(self.scope[x]).astype(complex))
        if x.kind not in "fc" or not (magnitudes[np.isfinite(magnitudes)] > max_magnitude).any():
            return x
        if x in self.visible:
            self.visible.remove(x)
        return self.assign(f"{x} / {magnitudes.max()}") if self.smooth else self.wrap_values(x)

    def wrap_values(self, x):
        if self.smooth:
            return self.assign(f"jnp.sin({x})") if x.kind == "f" else x
        wrap = "{0} - 8 * jnp.round({0} / 8)".format
        if x.kind == "c":
            return self.assign(f"lax.complex({wrap(x + '.real')}, {wrap(x + '.imag')})")
        return self.assign(wrap(x)) if x.kind == "f" else x

    def write_operations(self, count):
        """Write `count` operations. An operation that does not apply is rolled back."""
        for _ in range(5 * count):
            checkpoint = len(self.lines), list(self.visible), self.depth
            try:
                operation, x = self.choice(self.operations), self.pick_variable()
                require(x.kind in operation.kinds)
                if expression := operation(self, x):
                    self.limit_magnitude(self.assign(expression))
            except (NotApplicable, InexactResult, IndexError):
                length, self.visible, self.depth = checkpoint
                del self.lines[length:]
            else:
                if not (count := count - 1):
                    return

    def write_function(self, examples, write_body):
        """Write a function with parameters like `examples`. `write_body` returns its result."""
        require(self.depth < 2 and len(self.lines) < 36)
        name, outer_visible, start = self.make_name("f"), list(self.visible), len(self.lines)
        parameters = [self.bind_value(eval(example, self.scope)) for example in examples]
        self.write_line(f"def {name}({', '.join(parameters)}):")
        self.depth, self.visible = self.depth + 1, outer_visible[-2:] + parameters
        self.write_line(f"return {write_body(*parameters)}")
        self.depth, self.visible = self.depth - 1, outer_visible
        exec("\n".join(line[4 * self.depth :] for line in self.lines[start:]), self.scope)
        return name


def generate_random_program(seed, operations):
    writer = ProgramWriter(seed, operations)
    check_bounds = writer.flip_coin(0.3)
    with Reference(exact=not writer.smooth), settings.override(check_bounds=check_bounds):
        writer.write_operations(writer.choice([2, 3, 4, 6, 8, 12]))
    uses = find_names(" ".join(line.split(" = ")[-1] for line in writer.lines))
    outputs = [x for x in writer.visible if x not in uses or writer.flip_coin(0.15)]
    values = {name: x for name, x in writer.scope.items() if re.fullmatch(r"v\d+", name)}
    outputs = tuple(map(str, outputs[-6:]))
    return Program(tuple(writer.lines), outputs, values, writer.smooth, check_bounds).prune()
