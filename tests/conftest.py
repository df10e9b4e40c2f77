import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Commands under test, in this process or another, keep nothing unless a test gives them a folder.
os.environ["JAXFORMERS_CACHE"] = "off"
os.environ.pop("JAXFORMERS_CACHE_MB", None)
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's threads spin, and would starve the other workers.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from tests import tiny

# Silent broadcasts and promotions are faults here.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(model_type, head, **config)` gives a tiny PyTorch model and its folder. Change neither."""
    made = {}

    def make(model_type, head="lm", **config):
        key = (model_type, head, repr(config))
        if key not in made:
            made[key] = tiny.write(tmp_path_factory.mktemp(model_type), model_type, head, **config)
        return made[key]

    return make
