"""Tiny random checkpoints that read sound or images, and made-up files to give them."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import av
import numpy as np

from jaxformers.media.synthetic import babble, picture
from jaxformers.models.registry import ARCHITECTURES
from tests import tiny
from tests.resources import reference
from tests.tiny_tokenizers import write_clip

FAMILIES = [name for name, family in ARCHITECTURES.items() if family.reads != "input_ids"]
RATE, SECONDS = 16_000, 3
LANGUAGES = ("en", "zh", "de")
_CONTROLS = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev", "nospeech"]
_CONTROLS += ["notimestamps"]
IDS = {name: tiny.END + number for number, name in enumerate(["endoftext", *_CONTROLS])}
FIRST_TIME = IDS["notimestamps"] + 1

_TOWER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "layer_norm_eps": 1e-3}
_TOWER |= {"image_size": 24, "patch_size": 8}
_CROPPING = {"size": {"shortest_edge": 27}, "crop_size": {"height": 24, "width": 24}}
CONFIGS = {
    "whisper": {"vocab_size": FIRST_TIME + 50 * SECONDS + 1, "d_model": 32, "num_mel_bins": 20}
    | {"max_source_positions": 50 * SECONDS, "max_target_positions": 48, "scale_embedding": True}
    | {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 32}
    | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48, "activation_function": "relu"}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tiny.END)
    | {"decoder_start_token_id": IDS["startoftranscript"], "begin_suppress_tokens": None},
    "vit": _TOWER | {"intermediate_size": 40, "image_size": [24, 32], "qkv_bias": False, "hidden_act": "relu"},
    "dinov2": _TOWER | {"image_size": 40, "mlp_ratio": 3, "use_swiglu_ffn": True, "layerscale_value": 0.5},
    "clip_vision_model": _TOWER | {"intermediate_size": 40, "projection_dim": 24},
}
CONFIGS["clip"] = {
    "text_config": tiny.settings("clip_text_model")[1],
    "vision_config": CONFIGS["clip_vision_model"] | {"hidden_size": 16, "num_hidden_layers": 3},
    "projection_dim": 24,
}
CLASSES = {
    "whisper": "WhisperForConditionalGeneration",
    "vit": "ViTForImageClassification",
    "dinov2": "Dinov2ForImageClassification",
    "clip_vision_model": "CLIPVisionModelWithProjection",
    "clip": "CLIPModel",
}
PROCESSORS = {
    "whisper": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 20, "chunk_length": SECONDS},
    "vit": {"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 32}},
    "dinov2": {"image_processor_type": "BitImageProcessor", **_CROPPING},
    **{name: {"image_processor_type": "CLIPImageProcessor", **_CROPPING} for name in ("clip", "clip_vision_model")},
}
GENERATION = {
    "decoder_start_token_id": IDS["startoftranscript"],
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.END,
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
    "task_to_id": {task: IDS[task] for task in ("transcribe", "translate")},
    "no_timestamps_token_id": IDS["notimestamps"],
    "prev_sot_token_id": IDS["startofprev"],
    "max_initial_timestamp_index": 10,
    # Bytes that are no whole character, and the control tokens.
    "suppress_tokens": [*range(94, 220), *range(221, 256), *(IDS[name] for name in _CONTROLS)],
    "alignment_heads": [[1, 0], [1, 1]],
    # Random weights are never sure of anything.
    "logprob_threshold": -100.0,
}
_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def checkpoint(family, torch_class=None, **changes):
    """A PyTorch model and its folder. Change neither."""
    torch, transformers = reference("torch"), reference("transformers")
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]) | changes)
    model = getattr(transformers, torch_class or CLASSES[family])._from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim:
                drawn = tiny.draw(name, (len(weight), weight[0].numel()) if weight.ndim > 2 else tuple(weight.shape))
                weight.copy_(torch.from_numpy(drawn).reshape(weight.shape))
    model.eval().save_pretrained(folder := Path(tempfile.mkdtemp(dir=_SCRATCH.name)))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[family]))
    if family == "clip":
        write_clip(folder)
    if family == "whisper":
        write_whisper_tokenizer(folder)
        (folder / "generation_config.json").write_text(json.dumps(GENERATION))
        model.generation_config = transformers.GenerationConfig(**GENERATION | {"logprob_threshold": None})
    return tiny.Tiny(model, folder)


def write_whisper_tokenizer(folder, **config):
    tiny.write_byte_tokenizer(folder)
    vocab = {token: id for token, id in json.loads((folder / "vocab.json").read_text()).items() if id <= tiny.END}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    added = {str(id): {"content": f"<|{name}|>", "special": True} for name, id in IDS.items()}
    config |= {"tokenizer_class": "WhisperTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def speech(seconds, seed=0):
    return babble(round(seconds * RATE), seed)


def photo(seed=0, height=40, width=56):
    from PIL import Image

    return Image.fromarray(picture(height, width, seed))


def write_audio(path, samples, codec, rate=RATE, layout="mono", with_video=False, **options):
    """`samples` are [channels, samples] floats at that rate, or None for a file of pictures alone."""
    with av.open(str(path), "w", options=options) as container:
        sound = None if samples is None else container.add_stream(codec, rate=rate, layout=layout)
        if with_video:
            video = container.add_stream("mpeg4", rate=5, width=32, height=32)
            for _ in range(25):
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            container.mux(video.encode())
        if sound is not None:
            frame = av.AudioFrame.from_ndarray(np.atleast_2d(samples).T.reshape(1, -1).astype("f"), "flt", layout)
            frame.rate, frame.pts = rate, 0
            container.mux(sound.encode(frame))
            container.mux(sound.encode())
    return path
