"""A hidden Markov model of counts: sample it, fit it by Baum-Welch, and decode it by Viterbi."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.scipy.special import logsumexp
from jax.scipy.stats import binom

TRIALS, LENGTH, SEQUENCES = 20, 500, 16


class Model(NamedTuple):
    initial: jax.Array
    transitions: jax.Array
    success: jax.Array


def sample(model, key):
    def step(state, key):
        transition_key, emission_key = random.split(key)
        count = random.bernoulli(emission_key, model.success[state], (TRIALS,)).sum()
        return random.categorical(transition_key, jnp.log(model.transitions[state])), (state, count)

    initial_key, steps_key = random.split(key)
    start = random.categorical(initial_key, jnp.log(model.initial))
    return lax.scan(step, start, random.split(steps_key, LENGTH))[1]


def log_emissions(model, counts):
    return binom.logpmf(counts[:, None], TRIALS, model.success)


def run_forward_backward(model, counts):
    """The log likelihood, the posterior of each state, and the expected transitions."""
    log_a, log_b = jnp.log(model.transitions), log_emissions(model, counts)

    def forward(predicted, b):
        evidence = logsumexp(predicted + b)
        alpha = predicted + b - evidence
        return logsumexp(alpha[:, None] + log_a, axis=0), (alpha, evidence)

    def backward(beta, b):
        return jax.nn.log_softmax(logsumexp(log_a + b + beta, axis=1)), beta

    _, (alphas, evidences) = lax.scan(forward, jnp.log(model.initial), log_b)
    _, betas = lax.scan(backward, jnp.zeros_like(model.initial), log_b, reverse=True)
    pairs = alphas[:-1, :, None] + log_a + (log_b + betas)[1:, None, :]
    return evidences.sum(), jax.nn.softmax(alphas + betas), jax.nn.softmax(pairs, (1, 2)).sum(0)


@jax.jit
def baum_welch(model, counts):
    likelihoods, posteriors, transition_counts = jax.vmap(run_forward_backward, (None, 0))(
        model, counts
    )
    transition_counts = transition_counts.sum(0)
    success = jnp.einsum("stk,st->k", posteriors, counts) / (TRIALS * posteriors.sum((0, 1)))
    fitted = Model(
        posteriors[:, 0].mean(0),
        transition_counts / transition_counts.sum(1, keepdims=True),
        success,
    )
    return fitted, likelihoods.mean()


def viterbi(model, counts):
    log_a, log_b = jnp.log(model.transitions), log_emissions(model, counts)

    def extend_paths(best, b):
        scores = best[:, None] + log_a
        return scores.max(0) + b, scores.argmax(0)

    best, pointers = lax.scan(extend_paths, jnp.log(model.initial) + log_b[0], log_b[1:])
    first, path = lax.scan(lambda s, back: (back[s], s), best.argmax(), pointers, reverse=True)
    return jnp.append(first, path)


uniform = jnp.ones(3) / 3
true_model = Model(uniform, 0.85 * jnp.eye(3) + 0.05, jnp.array([0.2, 0.5, 0.7]))
states, counts = jax.vmap(sample, (None, 0))(true_model, random.split(random.key(3), SEQUENCES))
model = Model(uniform, jnp.full((3, 3), 1 / 3, jnp.float32), jnp.array([0.3, 0.4, 0.8]))
for iteration in range(30):
    model, likelihood = baum_welch(model, counts)
    if iteration % 10 == 0:
        print(f"iteration {iteration}: log likelihood {likelihood:.2f}")
print("success rates {:.3f} {:.3f} {:.3f}".format(*model.success))
print("staying {:.3f} {:.3f} {:.3f}".format(*jnp.diag(model.transitions)))
paths = jax.vmap(viterbi, (None, 0))(model, counts)
print(f"states decoded correctly: {jnp.mean(paths == states):.3f}")
