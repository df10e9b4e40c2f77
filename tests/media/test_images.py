"""Reading images, preparing them, and the runners and commands that take them."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.media.images import open_image
from tests import tiny
from tests.resources import reference
from tests.tiny_media import checkpoint, photo


def processor(folder, settings, file="preprocessor_config.json"):
    (folder / file).write_text(json.dumps(settings))
    return jf.load_processor(folder)


def saved(image, format, **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def pixels(folder, images):
    return reference("torch").tensor(jf.load_processor(folder)(images)["pixel_values"])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 30}),
        ("ViT", {"size": {"height": 20, "width": 70}, "resample": 1, "do_normalize": False}),
        ("ViT", {"do_resize": False, "do_rescale": False, "image_mean": [1, 2, 3], "image_std": 7}),
        ("Bit", {"size": {"shortest_edge": 33}, "crop_size": {"height": 28, "width": 30}, "rescale_factor": 0.01}),
        ("CLIP", {"size": 31, "crop_size": 31}),
        ("CLIP", {"size": 20, "crop_size": 25, "resample": 0}),
        ("CLIP", {"size": 20, "do_center_crop": False}),
    ],
)
def test_pixels_are_transformers(kind, settings, tmp_path):
    ours = processor(tmp_path, {"image_processor_type": f"{kind}ImageProcessor"} | settings)
    theirs = getattr(reference("transformers"), f"{kind}ImageProcessorPil")(**settings)
    for image in (photo(), photo(1, 61, 43)):
        tiny.assert_close(ours(image)["pixel_values"], theirs(image)["pixel_values"], 1e-5)


def test_the_settings_may_lie_in_a_whole_processors_file(tmp_path):
    nested = {"image_processor": {"image_processor_type": "ViTImageProcessorFast", "size": 9}}
    assert processor(tmp_path, nested, "processor_config.json")([photo()])["pixel_values"].shape == (1, 3, 9, 9)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"do_pad": True}, "do_pad"),
        ({"size": {"longest_edge": 30}}, "longest_edge"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
    ],
)
def test_other_settings_are_refused_by_name(settings, name, tmp_path):
    with pytest.raises(jf.CheckpointError, match=name):
        processor(tmp_path, settings)


def test_every_form_of_a_photo_gives_the_plain_one():
    plain, exif = photo(), Image.Exif()
    exif[0x0112] = 6
    grey, few = plain.convert("L"), plain.quantize(64)
    turned = saved(plain.rotate(90, expand=True), "PNG", exif=exif)
    clear = plain.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, 5, 5))
    on_white = plain.copy()
    on_white.paste("white", (0, 0, 5, 5))
    forms = [
        (turned, plain),
        (Image.open(io.BytesIO(turned)), plain),
        (np.asarray(plain), plain),
        (saved(plain.convert("RGBA"), "PNG"), plain),
        (saved(plain.convert("CMYK"), "TIFF"), plain),
        (saved(plain, "WEBP", lossless=True), plain),
        (saved(clear, "PNG"), on_white),
        (saved(few, "GIF"), np.reshape(few.getpalette(), (-1, 3))[np.asarray(few)]),
        (saved(grey, "PNG"), np.dstack([grey] * 3)),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"), np.dstack([grey] * 3)),
    ]
    for given, wanted in forms:
        np.testing.assert_array_equal(open_image(given), wanted)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_too_many_pixels_are_refused_before_they_are_decoded(side, tmp_path):
    """The file holds far too few for its header, so decoding it would give another error."""
    content = bytearray(saved(photo(), "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "vast.png").write_bytes(content)
    with pytest.raises(jf.InputError, match="vast.png .*80,000,000"):
        open_image(tmp_path / "vast.png")


def test_so_is_a_sliver_that_resizing_would_make_vast(tmp_path):
    with pytest.raises(jf.InputError, match="Resized for the model"):
        processor(tmp_path, {"image_processor_type": "CLIPImageProcessor"})(Image.new("RGB", (1, 9000)))


def test_unreadable_files_are_named(tmp_path):
    contents = {"empty.png": b"", "cut.jpg": saved(photo(), "JPEG")[:-200], "page.eps": saved(photo(), "EPS")}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(jf.InputError, match=f"{name} is (empty, )?damaged"):
            open_image(tmp_path / name)


def test_an_embedder_gives_the_class_token(tmp_path):
    (original, folder), images = checkpoint("dinov2"), [photo(seed) for seed in range(5)]
    wanted = original.base_model(pixels(folder, images)).pooler_output.detach().numpy()
    images[0].save(tmp_path / "first.png")
    embedder = jf.Embedder(folder)
    tiny.assert_close(embedder.embed(images), wanted, 1e-4)
    tiny.assert_close(
        embedder.embed(tmp_path / "first.png", normalize=True), wanted[0] / np.linalg.norm(wanted[0]), 1e-4
    )
    assert embedder.embed([]).shape == (0, 32)
    with pytest.raises(jf.InputError, match="each a pathlib.Path or a PIL image, not 'first.png'"):
        embedder.embed("first.png")


def test_clip_has_one_space_for_texts_and_images():
    (original, folder), torch, labels = checkpoint("clip"), reference("torch"), ["cat", "dog", "tea"]
    ids = torch.tensor(jf.load_tokenizer(folder)([f"This is a photo of {label}." for label in labels])["input_ids"])
    wanted = original(input_ids=ids.long(), pixel_values=pixels(folder, [photo(0), photo(1)]))
    vectors = jf.Embedder(folder).embed(iter([photo(0), "This is a photo of dog.", photo(1)]), normalize=True)
    tiny.assert_close(
        vectors, torch.stack([wanted.image_embeds[0], wanted.text_embeds[1], wanted.image_embeds[1]]).detach(), 1e-4
    )
    classifier = jf.Classifier(folder)
    found = classifier.classify([photo(0), photo(1)], candidate_labels=labels)
    tiny.assert_close([list(one.scores.values()) for one in found], wanted.logits_per_image.softmax(-1).detach(), 1e-4)
    with pytest.raises(jf.InputError, match="Give candidate_labels"):
        classifier.classify(photo())


def test_runners_say_what_a_model_reads():
    with pytest.raises(jf.InputError, match="reads images, which jf.Encoder does not take"):
        jf.Encoder(checkpoint("vit").folder)
    with pytest.raises(jf.InputError, match="reads sound.*Use jf.Transcriber"):
        jf.Generator(checkpoint("whisper").folder)
    with pytest.raises(jf.CheckpointError, match="without a preprocessor_config.json"):
        jf.Classifier(jf.from_torch(checkpoint("vit").torch)).classify(photo())


def test_the_commands_take_images_and_folders(tmp_path, capsys):
    (original, folder), images = checkpoint("vit"), [photo(0), photo(1)]
    for name, image in zip(("a.PNG", "b.png"), images, strict=True):
        image.save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("No image.")
    assert main(["classify", str(tmp_path), "--model", str(folder)]) == 0
    out, err = capsys.readouterr()
    rows = list(map(json.loads, out.splitlines()))
    assert [row["image"] for row in rows] == [str(tmp_path / "a.PNG"), str(tmp_path / "b.png")] and "notes.txt" in err
    wanted = original(pixels(folder, images), output_hidden_states=True)
    tiny.assert_close([list(row["scores"].values()) for row in rows], wanted.logits.softmax(-1).detach(), 1e-4)
    assert main(["embed", *(row["image"] for row in rows), "--model", str(folder), "-o", str(tmp_path / "v.npy")]) == 0
    tiny.assert_close(
        np.load(tmp_path / "v.npy"), original.vit.layernorm(wanted.hidden_states[-1][:, 0]).detach(), 1e-4
    )
    assert main(["embed", rows[0]["image"], str(tmp_path / "notes.txt"), "--model", str(folder)]) == 1
    assert "notes.txt is not named like an image" in capsys.readouterr().err
