"""A notebook-style data analysis, cell by cell, without jit."""

import jax
import jax.numpy as jnp
from jax import random

# %% Make up a table with correlated columns and some missing values.
keys = random.split(random.key(6), 5)
table = random.normal(keys[0], (500, 3)) @ random.normal(keys[1], (3, 8))
table += 0.3 * random.normal(keys[2], table.shape)
outcome = random.bernoulli(keys[3], jax.nn.sigmoid(table[:, 0] - 2 * table[:, 3]))
table = jnp.where(random.uniform(keys[4], table.shape) < 0.02, jnp.nan, table)
print("missing:", int(jnp.isnan(table).sum()))

# %% Clean it.
table = jnp.where(jnp.isnan(table), jnp.nanmedian(table, axis=0), table)
low, high = jnp.percentile(table, jnp.array([1.0, 99.0]), axis=0)
table = jnp.clip(table, low, high)
x = (table - table.mean(0)) / table.std(0)
print(f"strongest correlation {jnp.abs(jnp.triu(jnp.corrcoef(x.T), 1)).max():.4f}")
print("histogram:", *jnp.histogram(x[:, 0], bins=5)[0].tolist())

# %% Principal components.
_, singular, directions = jnp.linalg.svd(x, full_matrices=False)
explained = jnp.cumsum(singular**2) / jnp.sum(singular**2)
print("variance explained {:.4f} {:.4f} {:.4f}".format(*explained[:3]))

# %% Cluster by k-means.
scores = x @ directions[:3].T
centres = scores[:4]
for _ in range(4):
    nearest = jnp.linalg.norm(scores[:, None] - centres, axis=-1).argmin(1)
    centres = jnp.stack([scores[nearest == k].mean(0) for k in range(4)])
print("cluster sizes:", *jnp.unique(nearest, return_counts=True)[1].tolist())

# %% Logistic regression by Newton's method.
design = jnp.column_stack([jnp.ones(len(x)), x])


def loss(w):
    logits = design @ w
    return jnp.mean(jnp.logaddexp(0, logits) - outcome * logits) + 1e-3 * w @ w


w = jnp.zeros(design.shape[1])
for _ in range(8):
    w -= jnp.linalg.solve(jax.hessian(loss)(w), jax.grad(loss)(w))
ranks = jnp.argsort(jnp.argsort(design @ w)) + 1
positives = outcome.sum()
area = (ranks[outcome].sum() - positives * (positives + 1) / 2) / (positives * (~outcome).sum())
print(f"loss {loss(w):.4f}, area under the curve {area:.4f}")

# %% A trend, and a moving average.
order = jnp.argsort(x[:, 0])
trend = jnp.polyfit(x[order, 0], x[order, 1], 2)
smooth = jnp.convolve(x[order, 1], jnp.ones(25) / 25, mode="valid")
print("trend {:.4f} {:.4f} {:.4f}".format(*trend), f"moving range {jnp.ptp(smooth):.4f}")
