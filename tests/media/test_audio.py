"""Reading sound, and its features."""

import http.server
import json
import threading

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxformers as jf
from jaxformers.media.audio import open_audio
from tests import tiny
from tests.resources import reference
from tests.tiny_media import RATE, speech, write_audio

FILES = {
    "a.wav": ("pcm_s16le", 16_000, "mono", {}),
    "b.wav": ("pcm_s24le", 96_000, "5.1", {}),
    "c.wav": ("pcm_u8", 8_000, "mono", {}),
    "a.flac": ("flac", 44_100, "stereo", {}),
    "a.mp3": ("mp3", 44_100, "stereo", {}),
    "bare.mp3": ("mp3", 22_050, "mono", {"write_xing": "0"}),
    "a.m4a": ("aac", 48_000, "stereo", {}),
    "fast.m4a": ("aac", 32_000, "mono", {"movflags": "faststart"}),
    "a.ogg": ("libopus", 48_000, "mono", {}),
    "a.mp4": ("aac", 44_100, "stereo", {"with_video": True}),
    "a.mkv": ("flac", 48_000, "stereo", {"with_video": True}),
}


def chirp(rate, seconds=3):
    times = np.arange(seconds * rate) / rate
    return 0.4 * np.sin(2 * np.pi * (200 + 150 * times) * times)


def written(folder, name):
    codec, rate, layout, options = FILES[name]
    channels = {"mono": 1, "stereo": 2, "5.1": 6}[layout]
    return write_audio(folder / name, np.tile(chirp(rate), (channels, 1)), codec, rate, layout, **options)


def read(given):
    return np.concatenate(list(open_audio(given).blocks()))


def processor(folder, **settings):
    settings = {"feature_extractor_type": "WhisperFeatureExtractor"} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return jf.load_processor(folder)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_sound_at_16_khz(name, tmp_path):
    path, wanted = written(tmp_path, name), chirp(RATE)
    found = read(path)
    np.testing.assert_array_equal(read(path.read_bytes()), found)
    assert open_audio(path).seconds == pytest.approx(3, abs=0.1) and len(found) == pytest.approx(len(wanted), abs=1600)
    # Without its header, an MP3 keeps its encoder's delay.
    delay = np.correlate(found[:20_000], wanted[:18_000]).argmax() if name == "bare.mp3" else 0
    assert np.sqrt(np.mean((found[delay:][1000:47_000] - wanted[1000:47_000]) ** 2)) < 0.03


@pytest.mark.parametrize("name", [name for name in FILES if name not in ("bare.mp3", "a.ogg")])
def test_a_cut_file_is_named(name, tmp_path):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(jf.InputError, match=f"{name} is (damaged, )?cut short"):
        open_audio(path)


def test_a_wav_from_a_pipe_states_no_size(tmp_path):
    content = bytearray(written(tmp_path, "a.wav").read_bytes())
    content[4:8] = content[(at := content.index(b"data") + 4) : at + 4] = b"\xff" * 4
    tiny.assert_close(read(bytes(content)), chirp(RATE), 1e-4)


def test_joined_recordings_may_differ_in_rate(tmp_path):
    parts = [write_audio(tmp_path / f"{rate}.aac", chirp(rate), "aac", rate).read_bytes() for rate in (48_000, 22_050)]
    assert len(read(b"".join(parts))) == pytest.approx(6 * RATE, abs=RATE // 4)


def test_files_without_sound_are_named(tmp_path):
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "text.wav").write_text("No sound here. " * 100)
    write_audio(tmp_path / "mute.mp4", None, None, with_video=True)
    (tmp_path / "header.wav").write_bytes(written(tmp_path, "a.wav").read_bytes()[:78])
    problems = {"empty.mp3": "is empty", "text.wav": "is damaged", "mute.mp4": "has no sound", "header.wav": "is cut"}
    for name, problem in problems.items():
        with pytest.raises(jf.InputError, match=f"{name} {problem}"):
            open_audio(tmp_path / name)
    for missing in (tmp_path / "gone.wav", tmp_path, "a" * 5000):
        with pytest.raises(jf.InputError, match="There is no file"):
            open_audio(missing)


def test_nothing_but_the_given_file_is_opened(tmp_path, monkeypatch):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    written(tmp_path, "a.mp3")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        lists = {"far.m3u8": playlist.format(url), "near.m3u8": playlist.format("a.mp3")}
        lists["list.mp3"] = "ffconcat version 1.0\nfile a.mp3\n"
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(jf.InputError, match="no kind of audio"):
                open_audio(name)
        for name in (url, "concat:a.mp3|a.mp3", "file:a.mp3"):
            with pytest.raises(jf.InputError, match="There is no file"):
                open_audio(name)
        server.shutdown()
    assert not asked


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return [
        written(tmp_path_factory.mktemp("audio"), name).read_bytes() for name in ("a.wav", "a.mp3", "fast.m4a", "a.mkv")
    ]


@settings(max_examples=60)
@given(st.integers(0, 3), st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=8))
def test_a_damaged_file_is_read_or_refused(contents, which, changes):
    content = bytearray(contents[which])
    for place, value in changes:
        content[place] = value
    try:
        block = next(open_audio(bytes(content)).blocks())
    except jf.InputError as error:
        assert str(error).startswith("The audio ")
    else:
        assert block.dtype == np.float32 and np.isfinite(block).all()


def test_samples_are_scaled_and_mixed():
    sound = chirp(RATE, 1)
    whole = np.rint(sound * 32768)
    stereo = np.stack([sound * 1.5, sound * 0.5])
    for form in (sound, sound.tolist(), whole.astype(np.int16), (whole * 65536).astype(np.int32), stereo, stereo.T):
        tiny.assert_close(read(form), sound, 1e-4)
    tiny.assert_close(read(np.rint(sound * 128 + 128).astype(np.uint8)), sound, 1 / 255)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(0), "holds no samples"),
        (np.full(9, np.nan), "NaN"),
        (np.full(9, 3000.0), "Divide 16-bit values by 32768"),
        (np.arange(9), "not int64 samples"),
        (np.zeros((20, 100)), r"has shape \(20, 100\)"),
        ({"array": [0.0], "sampling_rate": 8000}, "not dict"),
        (None, "not NoneType"),
    ],
)
def test_unusable_samples_are_refused(samples, message):
    with pytest.raises(jf.InputError, match=message):
        open_audio(samples)


@pytest.mark.parametrize("bands", [80, 128])
def test_features_are_transformers_and_each_clip_has_its_own_floor(bands, tmp_path):
    clips = [speech(30), speech(0.1, 1), 1e-3 * speech(4, 2), np.zeros(100, np.float32)]
    found = processor(tmp_path, feature_size=bands)(clips)["input_features"]
    extractor = reference("transformers").WhisperFeatureExtractor(feature_size=bands)
    tiny.assert_close(found, [extractor(clip, sampling_rate=RATE)["input_features"][0] for clip in clips])


def test_features_have_a_gradient(tmp_path):
    features, clip = processor(tmp_path, chunk_length=1), speech(1)
    slope = jax.grad(lambda gain: features(gain * clip)["input_features"].mean())(np.float32(1))
    assert slope == pytest.approx(2 / np.log(10) / 4, rel=1e-3)  # A quarter of the logarithm of the gain squared.


def test_a_clip_past_the_window_is_refused(tmp_path):
    with pytest.raises(jf.InputError, match="lasts 30.01 seconds.*jf.Transcriber"):
        processor(tmp_path)(np.zeros(480_160))


@pytest.mark.parametrize("setting", [{"dither": 0.1}, {"sampling_rate": 8000}, {"hop_length": 100}])
def test_other_settings_are_refused_by_name(setting, tmp_path):
    with pytest.raises(jf.CheckpointError, match=next(iter(setting))):
        processor(tmp_path, **setting)
