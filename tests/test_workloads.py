"""The benchmarks' inputs, which CI cuts with both versions of tokenizers."""

import pytest

from benchmarks.comparison import roofline, workloads
from benchmarks.corpus import Corpus
from tests.resources import BERT, MINILM, on_hub


@pytest.mark.hub
def test_workloads_are_cut_and_counted():
    on_hub(BERT), on_hub(MINILM)
    sentence, paragraphs = workloads.WORKLOADS["bert/1x16"], workloads.WORKLOADS["minilm/1000-paragraphs"]
    ((first, *words, last),) = sentence.inputs(Corpus())["rows"]
    assert (first, len(words), last) == (101, 14, 102)
    short, long = (roofline.passes(paragraphs, {"texts": ["a " * count]}) for count in (254, 999))
    assert short == long != roofline.passes(paragraphs, {"texts": ["a " * 253]})
