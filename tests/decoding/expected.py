"""What transformers generates."""

from tests.answers import recorded
from tests.resources import reference


@recorded
def transformers_generate(model, prompt, tokenizer_folder=None, **options):
    """[(token ids, beam score or None)] for one prompt alone."""
    torch = reference("torch")
    if tokenizer_folder is not None:
        options["tokenizer"] = reference("transformers").AutoTokenizer.from_pretrained(tokenizer_folder)
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        pad_token_id=1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = out.sequences[:, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    if options.get("num_beams", 1) == 1:
        return [(rows[0], None)]
    lengths = (out.beam_indices >= 0).sum(-1).tolist()
    return [(row[:n], score) for row, n, score in zip(rows, lengths, out.sequences_scores.tolist(), strict=True)]


def assert_same_generations(ours, theirs):
    ours = ours if isinstance(ours, list) else [ours]
    assert [one.token_ids for one in ours] == [ids for ids, _ in theirs]
    assert all(score is None or abs(one.score - score) < 1e-3 for one, (_, score) in zip(ours, theirs, strict=True))


@recorded
def torch_scores(model, ids):
    """The log-probability of each token after the first."""
    torch = reference("torch")
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


@recorded
def torch_target_scores(model, source, target):
    """An encoder-decoder's log-probability of each token of a target."""
    torch = reference("torch")
    with torch.no_grad():
        logits = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
    return logits.log_softmax(-1)[range(len(target)), target].numpy()
