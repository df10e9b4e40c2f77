"""Published Whisper, ViT and DINOv2 checkpoints, on real recordings and photos."""

import numpy as np
import pytest
from PIL import Image

import jaxformers as jf
from benchmarks.word_errors import joined, recordings, word_error_rate, words
from tests import tiny
from tests.resources import data_path, on_hub, reference

pytestmark = pytest.mark.hub
WHISPER, VIT, DINOV2 = "openai/whisper-tiny", "google/vit-base-patch16-224", "facebook/dinov2-small"


@pytest.mark.parametrize(
    "name",
    [
        WHISPER,
        *(pytest.param(f"openai/whisper-{size}", marks=pytest.mark.sweep) for size in ("tiny.en", "base", "small")),
    ],
)
def test_whisper_is_transformers(name):
    torch, transformers = reference("torch"), reference("transformers")
    original, processor = (
        transformers.WhisperForConditionalGeneration.from_pretrained(on_hub(name)),
        transformers.AutoProcessor.from_pretrained(name),
    )
    transcriber = jf.Transcriber(name)
    for samples, spoken in recordings(data_path("speech"))[:2]:
        features = processor(samples, sampling_rate=16_000, return_tensors="pt")["input_features"]
        ours, ids = jf.load_processor(name)(samples), transcriber.tokenizer([spoken])["input_ids"]
        tiny.assert_close(ours["input_features"], features)
        assert ids.tolist() == processor.tokenizer([spoken])["input_ids"]
        with torch.no_grad():
            logits = original(features, decoder_input_ids=torch.tensor(ids)).logits
        tiny.assert_close(transcriber.model(**ours, decoder_input_ids=ids).logits, logits)
        tokens = original.generate(features, return_timestamps=True, force_unique_generate_call=True)[0]
        times = [(token - original.generation_config.no_timestamps_token_id - 1) / 50 for token in tokens.tolist()]
        found = transcriber.transcribe(samples)
        assert (
            found.language == "en"
            and found.text == processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        )
        wanted = [min(time, len(samples) / 16_000) for time in times if time >= 0][: 2 * len(found.segments)]
        assert [time for one in found.segments for time in (one.start, one.end)] == pytest.approx(wanted, abs=1e-3)


def test_no_word_is_lost_or_doubled_where_windows_meet():
    samples, spoken = joined(recordings(data_path("speech")), 80)
    transcriber = jf.Transcriber(on_hub("openai/whisper-base"), dtype="int8")
    found = transcriber.transcribe(samples)
    # Whisper tidies the reader's one slip, "a more a amiable".
    assert len(words(found.text)) == len(words(spoken := spoken.replace("more a ", "more ")))
    assert word_error_rate(found.text, spoken) < 0.02
    assert transcriber.transcribe(np.zeros(60 * 16_000)).text == ""
    # faster-whisper's starts, on the same checkpoint. It takes the halves of a hyphenated word apart.
    (segment,) = transcriber.transcribe(data_path("speech/austen-0890.wav"), word_timestamps=True).segments
    starts = [0, 0.48, 0.72, 0.84, 1.14, 2, 2.36, 2.68, 3.3, 3.84, 3.98, 4.14]
    assert [word.start for word in segment.words] == pytest.approx(starts, abs=0.07)


@pytest.mark.parametrize(
    ("name", "output"), [pytest.param(VIT, "logits", marks=pytest.mark.sweep), (DINOV2, "pooler_output")]
)
def test_an_image_model_is_transformers(name, output):
    torch, transformers = reference("torch"), reference("transformers")
    files = sorted(data_path("images").iterdir())
    processor = getattr(
        transformers, "ViTImageProcessorPil" if name == VIT else "BitImageProcessorPil"
    ).from_pretrained(on_hub(name))
    pixels = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        wanted = (transformers.ViTForImageClassification if name == VIT else transformers.AutoModel).from_pretrained(
            name
        )(pixels)[output]
    ours = jf.load_processor(name)(files)
    tiny.assert_close(getattr(jf.load(name)(**ours), output), wanted)
    assert tiny.cosines(getattr(jf.load(name, dtype="int8")(**ours), output), wanted).mean() > 0.999
