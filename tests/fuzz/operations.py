"""The fuzzer's operations. Each writes lines that use `x`, and may return a final expression."""

import math

from fuzz.programs import DTYPES, require

OPERATIONS = []


def register_operation(weight, kinds="biufc", smooth=True):
    def register(f):
        f.weight, f.kinds, f.smooth = weight, kinds, smooth
        OPERATIONS.append(f)
        return f

    return register


def _replace_size(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _make_broadcast_operand(writer, x):
    """A value that broadcasts against `x`."""
    shape = x.shape
    if writer.flip_coin(0.4):
        shape = tuple(1 if writer.flip_coin(0.4) else n for n in shape)[writer.randint(0, 1) :]
    elif writer.flip_coin(0.3):
        shape = tuple(writer.choose_size() if n == 1 else n for n in shape)
    return writer.make_operand(shape, x.dtype)


# Elementwise

_BINARY = {
    "iufc": ["{} + {}", "{} - {}", "{} * {}", "{} * {}", "-{} * {}", "{0} * {0}", "{} * 2 + {}"],
    "biuf": ["jnp.maximum({}, {})", "jnp.minimum({}, {})", "jnp.where({0} < {1}, {1}, {0} * {0})"],
    "fc": ["{} / 2", "{} + 1"],
    "biu": ["{} & {}", "{} | {}", "{} ^ {}", "~{}"],
    "c": ["{}.conj()", "{}.real * {}.imag"],
}
_NONSMOOTH = {
    "biufc": ["{} == {}", "{} != {}"],
    "biuf": ["{} < {}", "{} >= {}", "jnp.where({} > 0, {}, 1)"],
    "iuf": ["jnp.sign({})", "abs({})", "{}.clip(1, 2)", "{} % 3", "{} // 2", "lax.rem({}, {})"],
    "iu": [
        "{} // {}", "{} % {}", "lax.div({}, {})", "{} << {}", "{} >> {}", "lax.clz({})", "{} * 101",
        "lax.shift_right_logical({}, {})", "lax.population_count({})", "{} + 1", "{} - 3",
    ],
    "f": ["jnp.floor({} / 3)", "jnp.round({} / 2)", "jnp.ceil({} / ({} + 0.5))", "jnp.isnan({})"],
}  # fmt: skip
_SMOOTH = [
    "tanh({})",
    "sin({})",
    "cos({})",
    "exp(-{0} * {0})",
    "log1p({0} * {0})",
    "sqrt(1 + {0} * {0})",
]


def _choose_expression(writer, table, x):
    templates = [
        template for kinds, templates in table.items() if x.kind in kinds for template in templates
    ]
    return writer.choice(templates).format(x, _make_broadcast_operand(writer, x))


@register_operation(14)
def arithmetic(writer, x):
    return _choose_expression(writer, _BINARY, x)


@register_operation(6, smooth=False)
def stepped(writer, x):
    return _choose_expression(writer, _NONSMOOTH, x)


@register_operation(4, "f")
def transcendental(writer, x):
    """In exact programs, quantize the result so that implementations' rounding errors vanish."""
    require(x.dtype in ("float32", "float64"))
    value = "jnp." + writer.choice(_SMOOTH).format(x)
    return value if writer.smooth else f"jnp.floor({value} * 3 + 0.37)"


@register_operation(0.7, "f", smooth=False)
def special_values(writer, x):
    return f"jnp.where({x} == 2, {writer.choice(['np.nan', 'np.inf', '-np.inf'])}, {x})"


@register_operation(3, "biuf", smooth=False)
def conversion(writer, x):
    dtype = writer.choice(DTYPES)
    y = writer.assign(f"{x}.astype('{dtype}')")
    return None if x.kind == "f" or y.kind not in "fc" else f"({x} & 7).astype('{dtype}')"


_INDEX_EXPRESSIONS = [
    "{0} + {1}", "{0} - {1}", "{0} * {2}", "{0} - {2}", "{0} // {2}", "{0} % {2}", "{2} - {0}",
    "jnp.maximum({0}, {2})", "jnp.minimum({0}, {2})", "lax.rem({0}, {2})", "lax.div({0}, {2})",
    "({0} * 50).astype('int8').astype('int32')", "({0}.astype('uint8') - {2}).astype('int32')",
]  # fmt: skip


@register_operation(3)
def counting(writer, x):
    """Write integer arithmetic on iotas, which the compiler represents as index expressions."""
    i, j = (f"lax.broadcasted_iota('int32', {x.shape}, {writer.choose_axis(x)})" for _ in "ij")
    for _ in range(writer.randint(0, 3)):
        i = writer.assign(writer.choice(_INDEX_EXPRESSIONS).format(i, j, writer.randint(1, 6)))
    if writer.flip_coin(0.3):
        return f"{x} + ({i} % 5).astype('{x.dtype}')"
    condition = f"{i} {writer.choice(['<', '==', '>=', '!='])} {writer.choice([j, 2])}"
    return f"jnp.where({condition}, {x}, {_make_broadcast_operand(writer, x)})"


# Shapes


@register_operation(6)
def transposition(writer, x):
    require(x.ndim > 1)
    return f"{x}.transpose({writer.sample(range(x.ndim), x.ndim)})"


@register_operation(6)
def reshaping(writer, x):
    shape, remaining_size = [], x.size
    for _ in range(writer.randint(0, 3) if remaining_size else 0):
        shape.append(
            writer.choice(
                [n for n in range(1, min(remaining_size, 130) + 1) if remaining_size % n == 0]
            )
        )
        remaining_size //= shape[-1]
    if x.ndim > 1 and writer.flip_coin(0.4):
        a = writer.randrange(x.ndim - 1)
        return f"{x}.reshape({(*x.shape[:a], x.shape[a] * x.shape[a + 1], *x.shape[a + 2 :])})"
    return f"{x}.reshape({(*shape, remaining_size)})"


@register_operation(3)
def broadcasting(writer, x):
    axis = writer.randint(0, x.ndim)
    shape = (*x.shape[:axis], writer.choose_size(), *x.shape[axis:])
    require(x.ndim < 4 and math.prod(shape) <= writer.max_elements)
    return f"jnp.broadcast_to(jnp.expand_dims({x}, {axis}), {shape})"


def _choose_slices(writer, x):
    def choose_slice(size):
        if not size or writer.flip_coin(0.35):
            return ":"
        start, stop = sorted([writer.randint(0, size - 1), writer.randint(1, size)])
        step = writer.choice([1, 1, 1, 2, 3, 5])
        templates = f"{start}:{stop}:{step}", f"{stop}:{start}:-{step}", f"::{step}", f"::-{step}"
        return writer.choice([*templates, "1:", ":-1", str(start)])

    require(x.ndim)
    return ", ".join(map(choose_slice, x.shape))


@register_operation(6)
def slicing(writer, x):
    return f"{x}[{_choose_slices(writer, x)}]"


@register_operation(4)
def padding(writer, x):
    edge = lambda n: writer.choice([0, 0, 1, 2, 5, -(n > 2)])
    widths = [(edge(n), edge(n), writer.choice([0, 0, 0, 1, 2])) for n in x.shape]
    return f"lax.pad({x}, jnp.array({writer.choice([0, 0, 1])}, '{x.dtype}'), {widths})"


@register_operation(5)
def joining(writer, x):
    axis = writer.choose_axis(x)
    sizes = [
        writer.choice([x.shape[axis], writer.choose_size()])
        for _ in range(writer.choice([1, 1, 2, 5]))
    ]
    parts = [x, *[writer.make_operand(_replace_size(x.shape, axis, n), x.dtype) for n in sizes]]
    return f"jnp.concatenate([{', '.join(writer.sample(parts, len(parts)))}], {axis})"


@register_operation(2)
def rolling(writer, x):
    return f"{x} + jnp.roll({x}, {writer.randint(-2, 2)}, {writer.choose_axis(x)})"


# Indexing


def _choose_advanced_index(writer, x):
    require(x.size)
    axes, shape = (
        writer.choose_axes(x)[:2],
        writer.choose_shape(writer.randint(0, 2), max_elements=60),
    )
    return ", ".join(
        writer.make_indices(shape, n) if a in axes else ":" for a, n in enumerate(x.shape)
    )


def _make_indexed_update(writer, x, index):
    shape = writer.assign(f"{x}.at[{index}].get(mode='clip')").shape
    writer.visible.pop()
    methods = ["set", "set", "add", "add"] + ["max", "min", "multiply"] * (x.kind in "iu")
    method = writer.choice(methods + ["max"] * (x.kind == "f"))
    mode = writer.choice(["drop", "clip"])
    return f"{x}.at[{index}].{method}({writer.make_operand(shape, x.dtype)}, mode='{mode}')"


@register_operation(4)
def gather(writer, x):
    mode = writer.choice(["mode='clip'", "mode='fill', fill_value=1"])
    return f"{x}.at[{_choose_advanced_index(writer, x)}].get({mode})"


@register_operation(2)
def gather_along(writer, x):
    axis = writer.choose_axis(x)
    require(x.size)
    index = writer.make_indices(
        _replace_size(x.shape, axis, writer.choice([1, 1, 3])), x.shape[axis]
    )
    return f"jnp.take_along_axis({x}, {index}, {axis}, mode='clip')"


@register_operation(4)
def scatter(writer, x):
    return _make_indexed_update(writer, x, _choose_advanced_index(writer, x))


@register_operation(4)
def slice_update(writer, x):
    return _make_indexed_update(writer, x, _choose_slices(writer, x))


@register_operation(4)
def dynamic_window(writer, x):
    require(x.ndim)
    window = tuple(writer.choice([n, min(n, 1), writer.randint(min(n, 1), n)]) for n in x.shape)
    make_dynamic_start = lambda n: f"{writer.make_indices((), n)}.astype('int32')"
    is_static = writer.flip_coin(0.4)
    starts = ", ".join(
        str(writer.randint(0, n)) if is_static else make_dynamic_start(n) for n in x.shape
    )
    if writer.flip_coin(0.4):
        return f"lax.dynamic_slice({x}, [{starts}], {window})"
    return f"lax.dynamic_update_slice({x}, {writer.make_operand(window, x.dtype)}, [{starts}])"


@register_operation(4, smooth=False)
def windows(writer, x):
    """Call `Gather` and `Scatter` directly, so that start indices are not checked or clamped."""
    axes, index_shape = (
        writer.choose_axes(x),
        writer.choose_shape(writer.randint(0, 2), max_elements=40),
    )
    require(x.size)
    window = tuple(
        writer.choice([1, 1, writer.randint(1, n)]) if a in axes else n
        for a, n in enumerate(x.shape)
    )
    shapes = [tuple(n if writer.flip_coin(0.7) else 1 for n in index_shape) for _ in axes[1:]] + [
        index_shape
    ]
    starts = ", ".join(writer.make_indices(shape, x.shape[a]) for shape, a in zip(shapes, axes))
    if writer.flip_coin(0.4):
        return f"indexing.Gather({axes}, {window})({x}, {starts})"
    op = writer.choice(["set", *["add"] * (x.kind != "b"), *["max"] * (x.kind in "biu")])
    operand = f"jnp.zeros_like({x})" if writer.flip_coin(0.3) else x
    return (
        f"indexing.Scatter('{op}', {axes})({operand}, "
        f"{writer.make_operand(index_shape + window, x.dtype)}, "
        f"{starts})"
    )


@register_operation(1)
def diagonal(writer, x):
    require(x.ndim > 1)
    return "jnp.diagonal({}, {}, {}, {})".format(
        x, writer.choice([0, 0, 1]), *writer.sample(range(x.ndim), 2)
    )


@register_operation(2)
def diagonal_of_square(writer, x):
    """Take the diagonal of a computed square, which the compiler pushes into its producers."""
    axis = writer.choose_axis(x)
    require(x.ndim < 4 and x.size * x.shape[axis] <= writer.max_elements and len(writer.lines) < 60)
    square = writer.make_operand((x.shape[axis], *_replace_size(x.shape, axis, 1)), x.dtype)
    y = _write_body(writer, writer.assign(f"{x} * {square}"))
    pairs = [(a, b) for a in range(y.ndim) for b in range(a) if y.shape[a] == y.shape[b]]
    require(pairs)
    return "jnp.diagonal({}, 0, {}, {})".format(y, *writer.choice(pairs))


# Reductions


@register_operation(10)
def reduction(writer, x):
    names = ["sum"] * 4 + ["max", "min"] * (x.kind != "c" and x.size > 0)
    name = writer.choice(
        names + ["any", "all", "prod"] * (not writer.smooth and writer.flip_coin(0.4))
    )
    total = writer.assign(
        f"jnp.{name}({x}, {writer.choose_axes(x)}, keepdims={(keepdims := writer.flip_coin(0.5))})"
    )
    if keepdims and total.dtype == x.dtype and x.kind != "b":
        return f"{x} - {writer.limit_magnitude(total)}"
    return writer.limit_magnitude(total) and None


@register_operation(1, "biuf", smooth=False)
def position_of_extreme(writer, x):
    require(x.size)
    return f"jnp.arg{writer.choice(['max', 'min'])}({x}, {writer.choose_axis(x)})"


@register_operation(3)
def cumulative(writer, x):
    name = writer.choice(
        ["sum", "sum", "prod"] * (x.kind != "b") + ["max", "min"] * (x.kind != "c")
    )
    return f"lax.cum{name}({x}, {writer.choose_axis(x)}, reverse={writer.flip_coin(0.4)})"


@register_operation(1, "iuf")
def sorting(writer, x):
    return (
        f"jnp.{'sort' if writer.smooth or writer.flip_coin(0.6) else 'argsort'}"
        f"({x}, {writer.choose_axis(x)})"
    )


@register_operation(1, "iuf")
def largest(writer, x):
    require(x.ndim and x.shape[-1])
    writer.unpack(f"lax.top_k({x}, {writer.randint(1, min(x.shape[-1], 9))})")


@register_operation(0.5, smooth=False)
def random_bits(writer, x):
    return (
        f"pullback.random.bits(pullback.random.key({writer.make_operand((), 'int32')}), "
        f"{x.shape}) % 5"
    )


@register_operation(1, "f")
def pooling(writer, x):
    require(x.ndim and x.size)
    window, strides = ([writer.randint(1, min(n, 3)) for n in x.shape] for _ in "ws")
    require(math.prod(window) <= 9)
    start, op = writer.choice([("0.0", "add"), ("-np.inf", "max")])
    pad_widths = writer.choice(["SAME", "VALID"])
    start = f"np.array({start}, '{x.dtype}')"
    return f"lax.reduce_window({x}, {start}, lax.{op}, {window}, {strides}, '{pad_widths}')"


# Contractions


@register_operation(10)
def product(writer, x):
    lhs_labels = "abcdefgh"[: x.ndim]
    sizes = dict(zip(lhs_labels, x.shape)) | dict(
        zip("xy", writer.choose_shape(writer.choice([0, 1, 1, 1, 2]), max_elements=130))
    )
    roles = {a: writer.choice(["kept", "kept", "summed", "summed", "batch"]) for a in lhs_labels}
    rhs_labels = [a for a in sizes if roles.get(a) != "kept"]
    out = [a for a in sizes if roles.get(a) != "summed"]
    require(len(out) <= 4 and math.prod(sizes.values()) <= 40 * writer.max_elements)
    rhs_labels, out = (
        "".join(writer.sample(s, len(s)) if writer.flip_coin(0.4) else s) for s in (rhs_labels, out)
    )
    y = writer.make_operand([sizes[a] for a in rhs_labels], x.dtype)
    return f"jnp.einsum('{lhs_labels},{rhs_labels}->{out}', {x}, {y})"


@register_operation(5, "ifc")
def convolution(writer, x):
    if x.ndim not in (3, 4):
        x = writer.make_operand(writer.choose_shape(writer.randint(3, 4)), x.dtype)
    spatial = "HW"[: x.ndim - 2]
    choose_per_axis = lambda *choices: [writer.choice(choices) for _ in spatial]
    layout = writer.choice([f"N{spatial}C", f"NC{spatial}", f"C{spatial}N"])
    channels = x.shape[layout.index("C")]
    groups = writer.choice([1, 1, *[n for n in (2, 3, channels) if n and channels % n == 0]])
    sizes = dict(zip(spatial, choose_per_axis(1, 2, 3, 3, 5)), I=channels // groups)
    sizes["O"] = groups * (writer.choose_size() if groups < 4 else writer.randint(1, 2))
    require(x.size * math.prod(sizes.values()) <= 100 * writer.max_elements * channels)
    kernel = writer.choice([f"{spatial}IO", f"OI{spatial}"])
    pad_widths = list(
        zip(choose_per_axis(0, 1, 1, 2, 4), choose_per_axis(0, 1, 2, 2, -1 if x.size else 0))
    )
    return (
        f"lax.conv_general_dilated({x}, "
        f"{writer.make_operand([sizes[a] for a in kernel], x.dtype)}, "
        f"{choose_per_axis(1, 1, 2, 3)}, {pad_widths}, {choose_per_axis(1, 1, 1, 2)}, "
        f"{choose_per_axis(1, 1, 1, 2)}, "
        f"{layout, kernel, layout}, {groups})"
    )


@register_operation(6, "f")
def sum_of_products(writer, x):
    """Scale, square and sum outer products, which the algebraic rewrites factorize."""
    require(0 < x.ndim < 4)
    shape = (*[n if writer.flip_coin(0.5) else 1 for n in x.shape], writer.choose_size())
    y = writer.assign(f"{x}[..., None] * {writer.make_operand(shape, x.dtype)}")
    for _ in range(writer.randint(0, 3)):
        z = writer.make_operand([n if writer.flip_coin(0.4) else 1 for n in y.shape], x.dtype)
        (a, b), templates = writer.sample(range(y.ndim), 2), [f"{y} * {y}", f"{y} * {z}", f"-{y}"]
        templates += [
            f"{y} / jnp.where({z} > 0, 2, -1).astype('{x.dtype}')",
            f"{y}.swapaxes({a}, {b})",
        ]
        if y.shape[-1] in (1, y.shape[-2]):
            templates += [f"{y} * jnp.eye({y.shape[-2]}, dtype='{x.dtype}')"] * 2
        y = writer.assign(writer.choice(templates))
    return product(writer, y) if writer.flip_coin(0.3) else f"{y}.sum({writer.choose_axes(y)})"


@register_operation(1, "f")
def identity(writer, x):
    require(x.ndim)
    eye = f"jnp.eye({x.shape[-1]}, dtype='{x.dtype}')"
    return writer.choice([f"{x} @ {eye}", f"{x}[..., None] * {eye}", f"{eye} * {x}[..., None, :]"])


# Control flow


def _write_body(writer, x, steps=3):
    """Write up to `steps` operations, usually on `x`, and return the last result."""
    writer.visible.append(x)
    writer.write_operations(writer.randint(1, steps))
    return writer.visible[-1]


def _choose_carry(writer, x):
    others = [
        writer.make_operand(x.shape, x.dtype) if writer.flip_coin(0.7) else writer.pick_variable()
        for _ in range(writer.randint(0, 2))
    ]
    return [x, *others]


def _write_next_carry(writer, carry):
    """Write each next carry as another carry, a partial update, or a newly computed value."""
    next_carry = []
    for x in carry:
        if writer.flip_coin(0.3):
            y = writer.choice(
                [y for y in (*carry, *next_carry) if (y.shape, y.dtype) == (x.shape, x.dtype)]
            )
        elif x.size and x.ndim and writer.flip_coin(0.35):
            y = writer.assign(writer.choice([scatter, slice_update])(writer, x))
        else:
            y = writer.coerce(_write_body(writer, writer.choice([x, x, *carry])), x.shape, x.dtype)
            y = writer.wrap_values(y) if writer.smooth or writer.flip_coin(0.4) else y
        next_carry.append(y)
    return f"({', '.join(next_carry)},)"


def _unpack_and_limit(writer, expression):
    for y in writer.unpack(expression):
        writer.limit_magnitude(y)


@register_operation(4)
def scan(writer, x):
    carry, length = _choose_carry(writer, x), writer.randint(1, 4)
    rows = writer.make_operand((length, *writer.choice([x.shape, x.shape[1:]])), x.dtype)
    results = lambda *xs: f"{_write_next_carry(writer, xs[:-1])}, {writer.choice(writer.visible)}"
    f = writer.write_function([*carry, f"{rows}[0]"], results)
    call = (
        f"lax.scan(lambda c, x: {f}(*c, x), ({', '.join(carry)},), {rows}, "
        f"reverse={writer.flip_coin(0.3)})"
    )
    _unpack_and_limit(writer, f"pullback.tree.leaves({call})")


@register_operation(3)
def loop(writer, x):
    carry, trip_count = _choose_carry(writer, x), writer.add_input((), "int32", 0, 4)
    f = writer.write_function([trip_count, *carry], lambda i, *xs: _write_next_carry(writer, xs))
    _unpack_and_limit(
        writer, f"lax.fori_loop(0, {trip_count}, lambda i, c: {f}(i, *c), ({', '.join(carry)},))"
    )


@register_operation(3)
def branch(writer, x):
    operands, count = _choose_carry(writer, x), writer.randint(2, 3)
    fs = [
        writer.write_function(operands, lambda *xs: _write_next_carry(writer, xs))
        for _ in range(count)
    ]
    _unpack_and_limit(
        writer,
        f"lax.switch({writer.make_operand((), 'int32')}, [{', '.join(fs)}], {', '.join(operands)})",
    )


# Transforms


def _write_differentiable_function(writer, x):
    """Write a function from `x` to floats. Return its name and an example of its result."""
    require(x.dtype != "float16" and x.dtype != "bfloat16")

    def write_body(x):
        y = _write_body(writer, x, steps=4)
        require(y.kind in "fc")
        results.append(y)
        return y

    results = []
    return writer.write_function([x], write_body), results[0]


@register_operation(4)
def mapped(writer, x):
    axis = writer.choose_axis(x)
    require(x.size)
    others = [
        writer.make_operand(
            (x.shape[axis], *writer.choose_shape(writer.randint(0, 1))),
            writer.choice([x.dtype, "int32"]),
        )
    ]
    examples = [f"jnp.moveaxis({x}, {axis}, 0)[0]", *[f"{y}[0]" for y in others]]

    def write_body(example, *_):
        y = _write_body(writer, example)
        require(y.size * x.shape[axis] <= 4 * writer.max_elements)
        return y

    return (
        f"pullback.vmap({writer.write_function(examples, write_body)}, ({axis}, 0))"
        f"({x}, {others[0]})"
    )


@register_operation(6, "fc")
def derivative(writer, x):
    f, y = _write_differentiable_function(writer, x)
    if writer.flip_coin(0.25):
        return f"pullback.jvp({f}, ({x},), ({writer.make_operand(x.shape, x.dtype)},))[1]"
    f = f"pullback.checkpoint({f})" if writer.flip_coin(0.1) else f
    return f"pullback.vjp({f}, {x})[1]({writer.make_operand(y.shape, y.dtype)})[0]"


@register_operation(2, "f")
def jacobian(writer, x):
    require(0 < x.size <= 72)
    f, y = _write_differentiable_function(writer, x)
    require(y.kind == "f" and 0 < y.size <= 200)
    matrix = f"pullback.jac{writer.choice(['fwd', 'rev'])}({f})({x})"
    if writer.flip_coin(0.3):
        return matrix
    return f"jnp.{writer.choice(['diagonal', 'trace'])}({matrix}.reshape({y.size}, {x.size}))"


@register_operation(2, "f")
def gradients_by_example(writer, x):
    require(x.ndim == 2 and x.size)
    weights = writer.make_operand((x.shape[1], writer.choose_size()), x.dtype)
    require(x.size * weights.shape[1] <= 4 * writer.max_elements)
    loss = (
        f"lambda w, x: (jnp.maximum(x @ w, 0.5) * "
        f"{writer.make_operand(weights.shape[1:], x.dtype)}).sum()"
    )
    gradients = writer.assign(f"pullback.vmap(pullback.grad({loss}), (None, 0))({weights}, {x})")
    norms = writer.assign(f"({gradients}.reshape({x.shape[0]}, -1) ** 2).sum(1)")
    return f"({gradients} * jnp.where({norms} > 99.9, 0.5, 1)[:, None, None]).sum(0)"


@register_operation(2, "f")
def recurrence(writer, x):
    """Differentiate a scan with respect to weights that every iteration uses."""
    require(x.ndim in (1, 2) and x.dtype in ("float32", "float64"))
    weights, rows = (
        writer.make_operand(x.shape[-1:] * 2, x.dtype),
        writer.make_operand((writer.randint(1, 3), *x.shape), x.dtype),
    )
    step = writer.choice(["(h @ w).clip(-2.5, 2.5) + x", "h + x @ w", "(h * x) @ w.T - x @ w"])
    f = (
        f"lambda w: lax.scan(lambda h, x: ({step}, None), {x}, {rows}, "
        f"reverse={writer.flip_coin(0.3)})[0]"
    )
    return f"pullback.vjp({f}, {weights})[1]({writer.make_operand(x.shape, x.dtype)})[0]"
