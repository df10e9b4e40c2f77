"""`jaxformers tune` on a stood-in card, with a clock that says what each test needs."""

import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu.simulation import HOPPER, interpreter, pretend_card
from jaxformers.cache import fingerprints
from jaxformers.cli import main
from jaxformers.kernels.gpu import cards, cudnn, reductions, winners
from jaxformers.programs import store
from jaxformers.tuning import trial, tune
from jaxformers.tuning.cases import CASES
from tests.kernels.test_choice import attending, calls, taken

pytestmark = [pytest.mark.slow, pytest.mark.skipif(cards.card() is not None, reason="needs a machine with no card")]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path))
    for name in ("XLA_PYTHON_CLIENT_PREALLOCATE", "JAX_TRACEBACK_FILTERING"):  # The command sets them.
        monkeypatch.setenv(name, "off")


def tuned(monkeypatch, kernel, gain):
    """Tries one kernel on its smallest case, in this process."""

    def try_here(name, back_end):
        if name != kernel:
            return trial.Verdict()
        with interpreter():
            return trial.trial([next(CASES[name]())._replace(is_timed=True)], back_end)

    monkeypatch.setattr(tune, "_trial_apart", try_here)
    monkeypatch.setattr(trial, "_COPIES", 2)
    monkeypatch.setattr(trial, "_gain", lambda theirs, ours: gain)
    assert main(["tune"]) == 0
    jax.clear_caches()


def test_without_a_card_or_a_cache_it_says_so(monkeypatch, capsys):
    assert main(["tune"]) == 1 and "no NVIDIA card to tune: JAX's device is 'cpu'" in capsys.readouterr().err
    monkeypatch.setattr(tune, "_trial_apart", lambda *names: trial.Verdict())
    for place, message in (("off", "turns off"), (f"{__file__}/cache", "could not be written")):
        monkeypatch.setenv("JAXFORMERS_CACHE", place)
        with pretend_card():
            assert main(["tune"]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(("gain", "winner"), [(2, "pallas"), (1.02, "xla")])
def test_a_right_kernel_becomes_the_default_if_it_is_faster(monkeypatch, capsys, gain, winner):
    with pretend_card():
        assert taken(*calls(64)["logsumexp"]) == "xla"
        environment = store._environment()
        tuned(monkeypatch, "logsumexp", gain)
        assert taken(*calls(64)["logsumexp"]) == winner
        assert store._environment() != environment  # Programs that were kept before are passed over.
    assert f"pallas: {gain:.2f} times as fast" in capsys.readouterr().out


@pytest.mark.parametrize(
    "spoil", [lambda y: y.at[1].multiply(1.001), lambda y: y.at[2].set(jnp.nan)], ids=["slightly off", "NaN"]
)
def test_a_wrong_kernel_is_never_chosen_however_fast(monkeypatch, capsys, spoil):
    monkeypatch.setattr(reductions, "logsumexp", lambda x, axis: spoil(jax.nn.logsumexp(x, axis)))
    with pretend_card():
        tuned(monkeypatch, "logsumexp", 1000)
        assert winners.winners()["logsumexp"] == taken(*calls(64)["logsumexp"]) == "xla"
    assert "differs from XLA's" in capsys.readouterr().out


def test_a_cudnn_that_leaks_is_no_longer_the_default(monkeypatch):
    with pretend_card(cards.Card("NVIDIA A100", 8)):
        tuned(monkeypatch, "packed_attention", 1000)
        assert taken(*attending(64)) == "cudnn"
        monkeypatch.setattr(cudnn, "_LARGEST_KEY", -1)
        tuned(monkeypatch, "packed_attention", 1000)
        assert taken(*attending(64)) == "xla"


@pytest.mark.parametrize("change", ["card", "jax", "kernels", "damage"])
def test_a_stale_record_is_passed_over(monkeypatch, capsys, change):
    with pretend_card():
        winners.store(file := winners.record_file(), {"logsumexp": "pallas"})
        assert taken(*calls(64)["logsumexp"]) == "pallas"
    if change == "jax":
        monkeypatch.setattr(jax, "__version__", "0.99.0")
    elif change == "kernels":
        monkeypatch.setattr(fingerprints, "package", lambda: "another")
    elif change == "damage":
        file.write_bytes(file.read_bytes()[:-1])
    winners._read.cache_clear()
    with pretend_card(HOPPER._replace(kind="Another Hopper") if change == "card" else HOPPER):
        assert taken(*calls(64)["logsumexp"]) == "xla"
        assert main(["info"]) == 0 and "`jaxformers tune` has not been run" in capsys.readouterr().out


def test_a_trial_that_crashes_or_hangs_is_a_fault_of_that_kernel_alone(monkeypatch):
    stood_in = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from benchmarks.gpu.simulation import interpreter, pretend_card\n"
        "from jaxformers.tuning import trial\n"
        "case = next(trial.CASES['logsumexp']())._replace(is_timed=True)\n"
        "trial.CASES['logsumexp'], trial._COPIES, trial._ROUNDS = lambda: [case], 1, 1\n"
        "with pretend_card(), interpreter(): trial.main(*sys.argv[1:])"
    )
    assert "Pallas kernels cannot run" in tune._trial_apart("logsumexp", "pallas").fault
    monkeypatch.setattr(tune, "_TRIAL", [sys.executable, "-c", stood_in])
    gain, fault = tune._trial_apart("logsumexp", "pallas")
    assert gain > 0 and fault is None
    monkeypatch.setattr(tune, "_TRIAL", [sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(tune, "_MOST_SECONDS", 0.2)
    assert "did not end" in tune._trial_apart("logsumexp", "pallas").fault


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", cards.KERNELS)
def test_every_awkward_case_passes_in_the_interpreter(kernel):
    with pretend_card(), interpreter():
        for back_end in tune.rivals_of_xla(kernel):
            assert (
                trial.trial(itertools.takewhile(lambda case: not case.is_timed, CASES[kernel]()), back_end).fault
                is None
            )
