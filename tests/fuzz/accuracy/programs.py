"""Random programs of the forms that the compiler rewrites, at sizes that enable the rewrites."""

import random
from dataclasses import dataclass

from fuzz.programs import PROGRAM_GLOBALS
from pullback.scipy.linalg import solve_triangular


@dataclass(frozen=True)
class Input:
    name: str
    labels: str
    """A letter for each axis, as in einsum. The batch axis is "b"."""
    shape: tuple[int, ...]
    scale: float = 1


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    source: str
    has_structural_zeros: bool = False
    """The compiler may skip products with these zeros, and so the NaN of `0 * inf`."""

    def build_function(self):
        scope = {**PROGRAM_GLOBALS, "solve_triangular": solve_triangular}
        exec(self.source, scope)
        return scope["program"]

    def __str__(self):
        shapes = ", ".join(f"{x.name}: {x.shape}" for x in self.inputs)
        return f"# {shapes}\n{self.source}"


class ProgramBuilder(random.Random):
    """The random choices for one program, with its inputs and statements."""

    def __init__(self, seed):
        super().__init__(seed)
        self.sizes, self.inputs, self.lines = {}, [], []
        self.has_structural_zeros = False

    def choose_sizes(self, **candidates):
        self.sizes |= {label: self.choice(sizes) for label, sizes in candidates.items()}

    def add_input(self, labels, scale=1):
        name = f"x{len(self.inputs)}"
        self.inputs.append(Input(name, labels, tuple(self.sizes[x] for x in labels), scale))
        return name

    def expand_template(self, *templates):
        """One of `templates`, with an input for each `{labels}` and a size for each `{size[n]}`."""
        builder = self

        class Fields(dict):
            def __missing__(self, labels):
                return builder.add_input(labels)

        template = self.choice(templates)
        self.has_structural_zeros |= "jnp.eye" in template
        return template.format_map(Fields(size=self.sizes))

    def add_line(self, *templates):
        self.lines.append(self.expand_template(*templates))

    def build_program(self):
        parameters = ", ".join(x.name for x in self.inputs)
        source = "\n    ".join([f"def program({parameters}):", *self.lines])
        return Program(tuple(self.inputs), source, self.has_structural_zeros)


_WIDTHS = [17, 24, 32, 32, 48, 64]
_RANKS = [2, 2, 2, 3, 4, 4, 8]


def _define_low_rank_matrix(builder):
    """Define `g`, of shape [m, n], as a product of much smaller arrays."""
    builder.choose_sizes(m=_WIDTHS, n=_WIDTHS, k=_RANKS, r=_RANKS, p=[1, 2, 5, 32])
    builder.add_line(
        *["g = {mk} @ {kn}"] * 3,
        "g = {mk} @ {nk}.T",
        "g = jnp.outer({m}, {n})",
        "g = {m}[:, None] * {n}",
        "g = {m}[:, None] / {n}",
        "g = {mk} @ {kr} @ {rn}",
        "g = ({mk} * {k}) @ {kn}",
        "g = jnp.einsum('mk,k,kn->mn', {mk}, {k}, {kn})",
        "g = ({mk}[:, :, None] * {kn}).sum(1)",
        "g = ({mk} / {k}) @ {kn}",
    )
    for _ in range(builder.choice([0, 0, 0, 1, 1, 2])):
        builder.add_line(
            "g = g * {n}",
            "g = {m}[:, None] * g",
            "g = g / {m}[:, None]",
            "g = g / {k}[0]",
            "g = g * {k}[0]",
            "g = -g",
            "g = g * 1e-20",
            "g = g @ jnp.eye({size[n]}, dtype='float32')",
            "g = g @ ({nr} @ {rn})",
        )


_NORMS = [
    "jnp.sqrt(jnp.sum(g ** 2))",
    "jnp.linalg.norm(g)",
    "jnp.linalg.norm(g.ravel())",
    "jnp.sqrt(jnp.vdot(g, g))",
    "jnp.sqrt(jnp.einsum('mn,mn', g, g))",
    "jnp.sqrt(jnp.mean(g * g))",
]


def _return_result(builder, *templates):
    """Return `y`, or its gradient, or either for each example of a batch."""
    builder.add_line(*[f"y = {template}" for template in templates])
    transform = builder.choice(["", "", "", "vmap", "vmap", "grad"])
    if not transform:
        builder.lines.append("return y")
        return
    names = ", ".join(x.name for x in builder.inputs)
    body = [*builder.lines, "return y.sum()" if transform == "grad" else "return y"]
    builder.lines = [f"def f({names}):", *[f"    {line}" for line in body]]
    index = builder.randrange(len(builder.inputs))
    if transform == "grad":
        builder.lines.append(f"return pullback.grad(f, {index})({names})")
        return
    batch_size = builder.choice([2, 3, 8])
    axes = [builder.choice([0, 0, None]) for _ in builder.inputs]
    axes[index] = 0
    builder.inputs = [
        x if axis is None else Input(x.name, "b" + x.labels, (batch_size, *x.shape), x.scale)
        for x, axis in zip(builder.inputs, axes)
    ]
    builder.lines.append(f"return pullback.vmap(f, {tuple(axes)})({names})")


def write_norm(builder):
    _define_low_rank_matrix(builder)
    _return_result(
        builder,
        *_NORMS,
        "jnp.sum(g ** 2)",
        "jnp.linalg.norm(g, axis=1)",
        "(g * g).sum(0)",
        "(g * g * {n}).sum()",
        "jnp.linalg.norm(jnp.concatenate([g.ravel(), {m}]))",
        "g / jnp.linalg.norm(g)",
    )


def write_product_chain(builder):
    _define_low_rank_matrix(builder)
    _return_result(
        builder,
        "g.sum()",
        "g.sum(0)",
        "g.mean(1)",
        "g @ {n}",
        "{m} @ g @ {n}",
        "g @ {np}",
        "{pm} @ g",
        "g.T @ g",
        "g @ g.T @ {m}",
        "(g * {mn}).sum()",
        "jnp.vdot(g, {mr} @ {rn})",
    )


def write_scaled_contraction(builder):
    builder.choose_sizes(m=_WIDTHS, n=_WIDTHS, k=[4, 16, 64, 200], p=[1, 2, 4])
    _return_result(
        builder,
        "({mk} * {k}) @ {kp}",
        "({mk} / {m}[:, None]) @ {kp}",
        "({mk} @ {kn} * {n}) @ {np}",
        "({mk} @ {kn} / {p}[0]) @ {n}",
        "({mk} @ {kn} * {m}[:, None]).sum(1)",
        "({mk} @ {kn}).sum()",
        "{mk} @ {kn} @ {np}",
        "jnp.sum(({mk} @ {kn}) ** 2)",
        "{mk} @ {kn}",
    )


def write_diagonal(builder):
    builder.choose_sizes(n=_WIDTHS, k=[2, 4, 16, 40], r=_RANKS)
    builder.add_line(
        "g = {nk} @ {kn}",
        "g = {nk} @ {kr} @ {rn}",
        "g = ({nk} @ {kn}) * {n}",
        "g = jnp.outer({n}, {n})",
        "g = {nk} @ {kn} @ jnp.eye({size[n]}, dtype='float32')",
    )
    _return_result(
        builder,
        "jnp.trace(g)",
        "jnp.diagonal(g)",
        "jnp.trace(g @ g.T)",
        "jnp.diagonal(g.T @ g)",
        "jnp.einsum('ij,ji', g, g)",
        "(g * jnp.eye({size[n]}, dtype='float32')).sum(0)",
        "g[:3, 1:]",
    )


def write_per_example_gradient(builder):
    builder.choose_sizes(b=[3, 8], t=[2, 2, 2, 4], m=[32, 48], n=[24, 32, 48])
    weights = builder.add_input("mn", scale=builder.sizes["m"] ** -0.5)
    examples = builder.add_input("btm")
    activation = builder.choice(["jnp.tanh(h)", "jnp.tanh(h)", "h", "jnp.where(h > 0, h, 0)"])
    builder.lines += ["def compute_loss(w, example):", "    h = example @ w"]
    builder.add_line(f"    scores = {activation} @ {{n}}")
    builder.add_line(
        "    return scores[1] - scores[0]",
        "    return (scores[1::2] - scores[::2]).sum()",
        "    return scores @ {t}",
        "    return jnp.sum(scores ** 2)",
    )
    builder.lines += [
        "def clip_gradient(w, example):",
        "    g = pullback.grad(compute_loss)(w, example)",
        f"    norm = {builder.choice(_NORMS)}",
    ]
    limit = builder.choice([1e-3, 1e-3, 1.0])
    builder.add_line(
        f"    return g / jnp.maximum(1, norm / {limit}), norm",
        f"    return g * ({limit} / jnp.maximum(norm, {limit})), norm",
    )
    builder.lines.append(
        f"clipped, norms = pullback.vmap(clip_gradient, (None, 0))({weights}, {examples})"
    )
    builder.add_line(
        "return norms",
        "return clipped",
        "return clipped.sum(0)",
        "return clipped.mean(0), norms",
        "return jnp.tensordot({b}, clipped, 1)",
    )


def write_embedding_gradient(builder):
    builder.choose_sizes(b=[2, 5], t=[2, 4], v=[131, 200], n=[24, 32])
    table, examples = builder.add_input("vn", scale=0.2), builder.add_input("btn")
    period = builder.choice([1, 2])  # With 2, cancelling pairs have the same destination.
    builder.add_line("positions = jnp.arange({size[b]} * {size[t]}).reshape({size[b]}, -1)")
    builder.lines += [
        f"tokens = positions // {period} * 11 % 7",
        "def compute_loss(table, tokens, example):",
        "    h = table[tokens] * example",
    ]
    builder.add_line("    return jnp.sum(h @ {n})", *["    return jnp.sum(h @ table.T * {tv})"] * 2)
    builder.lines.append(
        f"g = pullback.vmap(pullback.grad(compute_loss), (None, 0, 0))({table}, tokens, {examples})"
    )
    builder.add_line(
        "return jnp.sum(g ** 2, (1, 2))",
        "return jnp.einsum('bvn,bvn->b', g, g)",
        "return jnp.tensordot({b}, g, 1)",
        "return (g / {b}[:, None, None]).mean(0)",
    )
    builder.has_structural_zeros = True


def write_scan_gradient(builder):
    builder.choose_sizes(t=[2, 4, 6], b=[1, 2, 4], n=[16, 24, 32])
    weights = builder.add_input("nn", scale=builder.sizes["n"] ** -0.5)
    builder.lines += ["def compute_loss(w):", "    def step(h, x):"]
    builder.add_line(
        "        h = jnp.tanh(h @ w + x)",
        "        h = h * 0.5 + x @ w",
        "        h = jnp.tanh(x @ w) + h",
        "        h = (h + x) @ w * {n}",
    )
    builder.lines.append("        return h, h")
    builder.add_line("    final, states = lax.scan(step, {bn}, {tbn})")
    builder.add_line("    return jnp.sum(final ** 2)", "    return jnp.sum(states * {tbn})")
    builder.add_line(
        *[f"return pullback.grad(compute_loss)({weights})"] * 2,
        f"return jnp.linalg.norm(pullback.grad(compute_loss)({weights}))",
    )


def write_convolution(builder):
    builder.choose_sizes(b=[2], h=[16], w=[16, 18], i=[64], o=[64], r=[3], s=[3])
    padding = builder.choice(["SAME", "SAME", "VALID"])
    precision = builder.choice([None, "highest"])
    builder.lines += [
        "def convolve(x, kernel):",
        f"    return lax.conv_general_dilated(x, kernel, (1, 1), {padding!r},",
        f"        dimension_numbers=('NHWC', 'HWIO', 'NHWC'), precision={precision!r})",
    ]
    border = 2 * (padding == "VALID")
    builder.sizes |= {"u": builder.sizes["h"] - border, "v": builder.sizes["w"] - border}
    builder.add_line(
        *["return convolve({bhwi}, {rsio})"] * 2,
        "return pullback.vjp(convolve, {bhwi}, {rsio})[1]({buvo})[0]",
        "return pullback.vjp(convolve, {bhwi}, {rsio})[1]({buvo})[1]",
    )


def write_small_solve(builder):
    builder.choose_sizes(n=[2, 2, 3, 3, 4, 5, 9, 12], b=[1, 5, 32], p=[1, 3])
    builder.sizes["m"] = builder.sizes["n"]
    builder.add_line(
        "return jnp.linalg.solve({bmn}, {bmp})",
        "return jnp.linalg.inv({bmn})",
        "return jnp.linalg.inv({bmn}) @ {bmp}",
        "return jnp.linalg.det({bmn})",
        "return solve_triangular({bmn}, {bmp}, lower=True)",
        "return solve_triangular({bmn}, {bmp})",
        "a = {mn}; return lax.map(lambda y: jnp.linalg.solve(a, y), {bm})",
        "a = {mn}; return pullback.grad(lambda y: jnp.linalg.solve(a, y) @ {n})({m})",
    )


def write_scatter(builder):
    builder.choose_sizes(t=[100, 4096, 10_000], n=[2, 7, 40], p=[1, 3])
    period = builder.choice([1, 2])  # With 2, cancelling pairs have the same destination.
    builder.add_line(f"indices = jnp.arange({{size[t]}}) // {period} * 11 % {{size[n]}}")
    builder.add_line(
        "return {n}.at[indices].add({t})",
        "return {np}.at[indices].add({tp} * {t}[:, None])",
        "return jnp.zeros({size[n]}, 'float32').at[indices].add({t} ** 2)",
        "return pullback.grad(lambda table: jnp.sum(table[indices] * {tp}))({np})",
        "return {np}[indices].T @ {t}",
    )


def write_reduction(builder):
    builder.choose_sizes(t=[4, 300, 20_000], p=[1, 3])
    builder.add_line(
        "return jnp.var({tp}, 0)",
        "return jnp.mean({pt}, 1)",
        "return jnp.cumsum({pt}, 1)",
        "return jnp.sum({tp} * {p}, 0)",
        "return jnp.sum({tp} / {p})",
        "return jnp.linalg.norm({t} * {p}[0])",
    )


FAMILY_WEIGHTS = {
    write_norm: 6,
    write_product_chain: 5,
    write_scaled_contraction: 3,
    write_diagonal: 2,
    write_per_example_gradient: 3,
    write_embedding_gradient: 1.5,
    write_scan_gradient: 1,
    write_convolution: 0.5,
    write_small_solve: 1.5,
    write_scatter: 1,
    write_reduction: 1,
}


def generate_program(seed, families=tuple(FAMILY_WEIGHTS)):
    builder = ProgramBuilder(seed)
    (write_program,) = builder.choices(families, [FAMILY_WEIGHTS[family] for family in families])
    write_program(builder)
    return builder.build_program()
