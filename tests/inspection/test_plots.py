import io

import numpy as np
import pytest

import jaxformers as jf
from tests.resources import needs_pytorch

pytest.importorskip("matplotlib")
TOKENS = ["$a", "\u0120b$^$", "\n"]


def test_attention_shows_the_chosen_heads():
    weights = np.random.default_rng(0).random((6, 3, 3))
    figure = jf.inspection.plot_attention(weights, TOKENS, heads=[4, 1])
    for axes, head in zip(figure.axes[:2], [4, 1], strict=True):
        assert axes.get_title() == f"head {head}"
        np.testing.assert_array_equal(axes.images[0].get_array(), weights[head])
    figure.savefig(io.BytesIO())  # Dollar signs would fail here, if read as maths.
    with pytest.raises(ValueError, match=r"give \[heads, 3, 3\]"):
        jf.inspection.plot_attention(weights[None], TOKENS)


def test_token_scores_are_the_bars():
    figure = jf.inspection.plot_token_scores(TOKENS, [1, -2, 0.5])
    assert [bar.get_height() for bar in figure.axes[0].patches] == [1, -2, 0.5]
    with pytest.raises(ValueError, match="one score for each"):
        jf.inspection.plot_token_scores(TOKENS, [1, 2])


@needs_pytorch
def test_parity_has_a_point_for_each_layer(checkpoint):
    report = jf.check_parity(checkpoint("gpt2").folder, ["abc"])
    (line,) = jf.inspection.plot_parity(report).axes[0].lines
    assert list(line.get_ydata()) == [one.relative_error for one in report.differences]
