"""Every architecture with every head, against PyTorch."""

import jax
import numpy as np
import pytest

import jaxformers as jf
from tests import tiny

EVERY_HEAD = [
    (name, head)
    for name, architecture in tiny.FAMILIES.items()
    for head, spec in architecture.heads.items()
    if spec.torch_class
]


@pytest.mark.sweep(but="^(?!camembert|xlm-roberta)")  # These two are RoBERTa under other names.
@pytest.mark.parametrize(("model_type", "head"), EVERY_HEAD)
def test_every_head_matches_pytorch(checkpoint, model_type, head):
    torch_model, folder = checkpoint(model_type, head, **({"num_labels": 3} if "classification" in head else {}))
    model = jf.load(folder)
    assert model.head_name == head
    rows = tiny.random_rows([tiny.WINDOW, 9, 2])
    if (model_type, head) == ("bart", "sequence-classification"):  # It reads the last end token.
        rows[0][5] = rows[0][-1] = rows[1][6] = rows[2][1] = 2
    ids, mask = tiny.pad(rows, left=True)
    output = model(**tiny.inputs(model, ids, mask))
    for index, row in enumerate(rows):
        expected = tiny.torch_outputs(torch_model, [row])
        for name in ("start_logits", "end_logits") if head == "question-answering" else (tiny.output_of(head),):
            actual = np.asarray(getattr(output, name))[index]
            tiny.assert_close(
                actual if head in ("sequence-classification", "embedding") else actual[-len(row) :], expected[name][0]
            )


def test_robertas_positions_follow_its_pad_id(checkpoint):
    torch_model, folder = checkpoint("roberta", None, pad_token_id=0, max_position_embeddings=10)
    model, ids = jf.load(folder), np.array(tiny.random_rows([9]))
    expected = tiny.torch_outputs(torch_model, ids)
    tiny.assert_close(model(ids).last_hidden_state, expected["last_hidden_state"])
    tiny.assert_close(model(ids).pooler_output, expected["pooler_output"])
    with pytest.raises(ValueError, match="10 tokens.*limit is 9"):
        model(np.array(tiny.random_rows([10])))
    with pytest.raises(ValueError, match="token_type_ids"):
        model(ids, token_type_ids=np.ones_like(ids))
    with pytest.raises(ValueError, match="pad_token_id=9.*0 to 8"):
        jf.load(folder, config={"pad_token_id": 9})


@pytest.mark.parametrize(("qa_dropout", "differs"), [(0.0, False), (0.5, True)])
def test_distilberts_span_head_has_a_dropout_of_its_own(checkpoint, qa_dropout, differs):
    config = {"dropout": 0.0, "attention_dropout": 0.0, "qa_dropout": qa_dropout}
    model = jf.load(checkpoint("distilbert", "question-answering").folder, config=config)
    ids = np.array(tiny.random_rows([9]))
    dropped = model(ids, key=jax.random.key(0)).start_logits
    assert np.allclose(dropped, model(ids).start_logits, atol=1e-5) != differs
