"""NumPyro: Bayesian linear regression, by NUTS and by stochastic variational inference."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

numpyro.enable_x64()  # A chain magnifies rounding errors.
data = np.random.default_rng(0)
x = data.normal(size=(40, 2))
y = x @ [1.0, -2.0] + 0.5 * data.normal(size=40)


def model():
    slopes = numpyro.sample("slopes", dist.Normal(0, 3).expand([2]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("points", len(y)):
        numpyro.sample("y", dist.Normal(x @ slopes, noise), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=300, progress_bar=False)
mcmc.run(jax.random.key(0))
for name, draws in mcmc.get_samples().items():
    print(f"NUTS {name}:", np.mean(draws, 0))

guide = autoguide.AutoNormal(model)
svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
result = svi.run(jax.random.key(1), 300, progress_bar=False)
print("SVI loss:", result.losses[-1], "slopes:", guide.median(result.params)["slopes"])
