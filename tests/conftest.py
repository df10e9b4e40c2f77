import gc
import os
import re

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Commands under test, in this process or another, keep nothing unless a test gives them a folder.
os.environ["JAXFORMERS_CACHE"] = "off"
os.environ.pop("JAXFORMERS_CACHE_MB", None)
os.environ["JAXFORMERS_THREADS"] = "2"  # Sizes of batches follow it.
# The idle threads of PyTorch and NumPy spin, and would starve the other workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from tests import answers, compiles, resources, shapes, skips  # noqa: F401 (jaxtyping looks for `shapes`)

# Silent broadcasts and promotions are faults here.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)
# Under pytest the stack is deep, and writing it beside every operation slows lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)

# Tracing makes many objects, and JAX and PyTorch keep many alive, so frequent collections are costly.
gc.set_threshold(100_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A tiny program takes far longer to compile than to run. These keep XLA's passes, and cut the work on machine code.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_opt_preset=FAST_COMPILE",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(skips)
    parser.addoption("--quick-compiler", action="store_true", help="do not optimize XLA's machine code")
    parser.addoption("--without-pytorch", action="store_true", help="use PyTorch's stored answers in its place")
    parser.addoption(
        "--record",
        choices=["all", "more"],
        help="store PyTorch's answers: 'all' also drops those that no test of this run asked for",
    )


def pytest_configure(config):
    if config.getoption("quick_compiler") and QUICK_COMPILER[0] not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = " ".join([*QUICK_COMPILER, os.environ.get("XLA_FLAGS", "")]).strip()
    compiles.keep_programs()
    config.addinivalue_line("filterwarnings", compiles.UNREADABLE)
    resources.without_pytorch = config.getoption("without_pytorch")
    answers.recording = bool(config.getoption("record"))
    if answers.recording and (config.getoption("numprocesses", None) or not resources.has_pytorch()):
        raise pytest.UsageError("--record needs PyTorch, and one process")


def _spares(mark, item):
    """`slow(but=PATTERN)` and `sweep(but=PATTERN)` leave out the cases whose ids match."""
    return "but" in mark.kwargs and re.search(mark.kwargs["but"], item.callspec.id)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.own_markers[:] = [mark for mark in item.own_markers if not _spares(mark, item)]
    # Pretending to have a card drops every compiled program, so the files that do it come last.
    items.sort(key=lambda item: item.path.parent.name == "kernels" or hasattr(item.module, "pretend_card"))
    # The kernels that a CPU runs are compared with their references as users compile both.
    for item in items:
        is_simulated = "pallas" in item.name or "cudnn" in item.name or item.path.name == "test_choice.py"
        if item.path.parent.name == "kernels" and not is_simulated and not item.get_closest_marker("slow"):
            item.add_marker("optimized")


def pytest_sessionfinish(session, exitstatus):
    if answers.recording:
        answers.save(drop_unused=session.config.getoption("record") == "all" and exitstatus == 0)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Later collections, such as the one in each conversion, pass over what is alive by now."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _free_real_models(request):
    yield
    if request.node.get_closest_marker("hub"):
        gc.collect()


@pytest.fixture
def steps(monkeypatch):
    """For each step of any engine, its chunks. Each call of a program then takes one step."""
    from jaxformers.decoding import multi_step
    from jaxformers.decoding.scheduler import Scheduler

    seen, plan = [], Scheduler.plan

    def watched(self, jobs):
        made = plan(self, jobs)
        seen.append(made.chunks)
        return made

    loop_for = multi_step.loop_for
    monkeypatch.setattr(Scheduler, "plan", watched)
    monkeypatch.setattr(multi_step, "loop_for", lambda chunks, most_steps, model: loop_for(chunks, 1, model))
    return seen


@pytest.fixture
def pytorch():
    return resources.reference("torch")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(model_type, head, **config)` gives a tiny PyTorch model and its folder. Change neither.

    Without PyTorch the folder is the same, and the model serves only as an argument of `@recorded` functions.
    """
    from tests import stand_ins  # It imports the layers, which jaxtyping must hook first.

    made = {}

    def make(model_type, head="lm", **config):
        key = (model_type, head, repr(config))
        if key not in made:
            made[key] = stand_ins.make(tmp_path_factory.mktemp(model_type), model_type, head, **config)
        return made[key]

    return make
