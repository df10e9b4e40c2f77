"""Which kernel is taken on which device, and that each Pallas kernel lowers for CUDA."""

import functools
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.gpu.simulation import pretend_card
from jaxformers import kernels
from jaxformers.cli.info import info
from jaxformers.kernels.attention import attention
from jaxformers.kernels.backends import check_model_implementation
from jaxformers.kernels.gpu import cards, winners
from jaxformers.kernels.linear import linear
from jaxformers.kernels.mask import Mask
from jaxformers.kernels.matrices.int4 import Int4Matrix
from jaxformers.kernels.matrices.int8 import Int8Matrix
from jaxformers.kernels.norm import layer_norm
from jaxformers.kernels.paged_attention import paged_attention
from jaxformers.kernels.pages import PageMap, Pages

AMPERE = cards.Card("NVIDIA A100", 8)

pytestmark = pytest.mark.slow


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def attending(length, depth=64, dtype="bfloat16", **options):
    mask = Mask(*[shaped(2, length, dtype="int32")] * 4, **{"causal": True} | options)
    keys = shaped(2, length, 4, depth, dtype=dtype)
    return functools.partial(attention, scale=0.125), (shaped(2, length, 12, depth, dtype=dtype), keys, keys, mask)


def calls(length, dtype="float32"):
    x, ids = shaped(4, length, dtype=dtype), shaped(4, 9, dtype="int32")
    qkv, matrix = shaped(1, length, 2, 5, 32, dtype="bfloat16"), shaped(8, 64, dtype="bfloat16")
    pages = Pages(shaped(9, 2, 16, 2, 2, 32, dtype="bfloat16"), None)
    where = PageMap(shaped(9, dtype="int32"), *[shaped(1, length, dtype="int32")] * 2)
    return {
        "strided_fill": (functools.partial(kernels.strided_fill, value=1, stride=2, count=1), (x,)),
        "indexed_fill": (lambda x, ids, **named: kernels.indexed_fill(x, 1, ids, **named), (x, ids)),
        "logsumexp": (kernels.logsumexp, (x,)),
        "penalize_previous_tokens": (functools.partial(kernels.penalize_previous_tokens, penalty=2), (x, ids)),
        "layer_norm": (functools.partial(layer_norm, epsilon=1e-5), (x, shaped(length), shaped(length), x)),
        "attention": attending(length, one_row=True),
        "packed_attention": attending(length),
        "paged_attention": (paged_attention, (pages, shaped(dtype="int32"), qkv, qkv, qkv, where)),
        "product_of_few_rows": (linear, (shaped(3, 64), matrix)),
        "product_of_many_rows": (linear, (shaped(300 + length, 64), matrix)),
        "int8_product": (linear, (x, Int8Matrix(**Int8Matrix.layout(70, length)))),
        "int4_product": (linear, (x, Int4Matrix(**Int4Matrix.layout(70, length)))),
    }


def lowered(function, operands, implementation=None, platform="cuda"):
    traced = jax.jit(functools.partial(function, implementation=implementation)).trace(*operands)
    return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def taken(*call, **options):
    text = lowered(*call, **options)
    return "pallas" if "custom_call @mosaic_gpu" in text else "cudnn" if "cudnn_stand_in" in text else "xla"


@pytest.mark.parametrize("name", cards.KERNELS)
def test_each_kernel_lowers_for_cuda(name):
    with pretend_card():
        for length, dtype in [(1, "bfloat16"), (127, "float16"), (2561, "float32")]:
            assert taken(*calls(length, dtype)[name], implementation="pallas") == "pallas"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_reference_lowers_with_no_custom_call(platform):
    assert not any("stablehlo.custom_call" in lowered(*call, "xla", platform) for call in calls(129).values())


def test_the_real_cudnn_call_lowers_for_cuda(monkeypatch):
    real = jax.nn.dot_product_attention
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91500)
    with pretend_card(AMPERE), mock.patch("jax.nn.dot_product_attention", real):
        assert "__cudnn$fmhaScaleBiasSoftmax" in lowered(*attending(129))
        for dtype in ("bfloat16", "float16"):
            text = lowered(*attending(1001, dtype=dtype, one_row=True, window=70))
            assert "__cudnn$fmhaSoftmax" in text and "PADDING_CAUSAL" in text
            assert re.search(r"sliding_window_length\\22: 70\b", text)


def test_a_long_mask_that_lengths_cannot_describe_is_left_to_xla():
    with pretend_card(AMPERE):
        assert taken(*attending(513)) == taken(*attending(513, one_row=True, causal=False, window=9)) == "xla"


def test_mapped_deep_and_narrow_forms_lower_for_cuda():
    with pretend_card():
        function, operands = attending(129, 128, "float16")
        mapped = jax.vmap(functools.partial(function, implementation="pallas"))
        stacked = jax.tree.map(lambda x: shaped(3, *x.shape, dtype=x.dtype), operands)
        assert taken(lambda *x, implementation: mapped(*x), stacked) == "pallas"
        for name in ("strided_fill", "indexed_fill"):
            assert taken(*calls(5, "bool")[name], implementation="pallas") == "pallas"


def test_the_default_takes_pallas_only_where_it_has_won(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFORMERS_CACHE", str(tmp_path))
    with pretend_card():
        untuned = {name: taken(*calls(64)[name]) for name in cards.KERNELS}
        assert untuned == dict.fromkeys(cards.KERNELS, "xla") | {"attention": "cudnn", "packed_attention": "cudnn"}
        assert "cuDNN for 16-bit attention; XLA" in CliRunner().invoke(info).output
        for call in (attending(1), attending(64, 20), attending(64, dtype="float16"), attending(64, dtype="float32")):
            assert taken(*call) == "xla"
    with pretend_card():
        chosen = untuned | {"logsumexp": "pallas", "packed_attention": "pallas"}
        winners.store(winners.record_file(), chosen)
        assert {name: taken(*calls(64)[name]) for name in cards.KERNELS} == chosen
        assert "Pallas for logsumexp, packed_attention; cuDNN for attention; XLA" in CliRunner().invoke(info).output
        assert taken(*attending(64), platform="tpu") == taken(*attending(64), implementation="xla") == "xla"
        assert taken(*attending(64, dtype="float32"), implementation="pallas") == taken(*attending(64, 256)) == "xla"


def test_pallas_raises_where_it_cannot_run():
    with pretend_card(AMPERE):
        for call in calls(64).values():
            with pytest.raises(ValueError, match="Hopper.*'NVIDIA A100'.*implementation=None"):
                lowered(*call, "pallas")
    with pretend_card():
        with pytest.raises(ValueError, match="up to 128, not 256"):
            lowered(*attending(64, 256), "pallas")
        with pytest.raises(ValueError, match="32 bits, not complex64"):
            kernels.indexed_fill(np.zeros(2, np.complex64), 1, [0], implementation="pallas")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_a_cpu_refuses_pallas_and_never_imports_it():
    with pytest.raises(ValueError, match="Pallas kernels cannot run.*'cpu'"):
        check_model_implementation("pallas")
    script = (
        "import sys, jaxformers as jf, jaxformers.kernels.attention, jaxformers.kernels.norm\n"
        "jf.kernels.logsumexp([0.0])\n"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
