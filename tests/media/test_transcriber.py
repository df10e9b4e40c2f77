"""Whisper's decoding, on a tiny random model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxformers as jf
from jaxformers.cli import main
from jaxformers.decoding import model_runner
from jaxformers.decoding.requests import Features, Job
from jaxformers.media.audio import open_audio
from jaxformers.runners.transcriber import transcripts
from jaxformers.speech.transcript import FORMATS
from jaxformers.speech.window_decoder import WindowDecoder
from jaxformers.speech.windows import last_pause
from jaxformers.speech.word_times import path_starts
from tests import tiny
from tests.resources import reference
from tests.tiny_media import GENERATION, IDS, LANGUAGES, RATE, checkpoint, speech, write_audio, write_whisper_tokenizer


@pytest.fixture(scope="module")
def transcriber():
    return jf.Transcriber(checkpoint("whisper").folder)


@pytest.fixture
def jobs(monkeypatch):
    """Each job that decodes a window."""
    seen, add = [], Job.add
    monkeypatch.setattr(
        Job,
        "add",
        lambda job, *given, **named: (seen.extend([job] * (not job.processors)), add(job, *given, **named))[1],
    )
    return seen


def with_settings(folder, **changes):
    shutil.copytree(checkpoint("whisper").folder, folder, dirs_exist_ok=True)
    settings = {key: value for key, value in (GENERATION | changes).items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return jf.Transcriber(folder)


def features_of(clip):
    return np.asarray(jf.load_processor(checkpoint("whisper").folder)(clip)["input_features"])


def assert_as_transformers(transcriber, num_beams):
    torch, original = reference("torch"), checkpoint("whisper").torch
    for seed, task, previous in ((0, "transcribe", []), (1, "translate", [5, 6, 7]), (2, "transcribe", [])):
        values = features_of(speech(3, seed))
        decoder = WindowDecoder(transcriber.model.config, transcriber._settings, task, num_beams, 0.0, lambda: False)
        (found,) = transcriber._engine.drive([decoder.decode(Features(values[0], 150), None, previous, 0)], 1)
        options = {"prompt_ids": torch.tensor([IDS["startofprev"], *previous])} if previous else {}
        options |= {"early_stopping": True} if num_beams > 1 else {}
        wanted = original.generate(
            torch.tensor(values),
            task=task,
            language=f"<|{LANGUAGES[original.detect_language(torch.tensor(values)).item() - IDS['en']]}|>",
            return_timestamps=True,
            force_unique_generate_call=True,
            max_new_tokens=24,
            num_beams=num_beams,
            renormalize_logits=True,
            **options,
        )[0].tolist()
        assert wanted[wanted.index(IDS["startoftranscript"]) + 1 :] == [IDS[found.language], IDS[task], *found.tokens]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_tokens_are_transformers(transcriber, num_beams):
    assert_as_transformers(transcriber, num_beams)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_also_a_step_at_a_time(transcriber, num_beams, steps):
    assert_as_transformers(transcriber, num_beams)


@pytest.mark.slow
def test_also_on_a_mesh():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    assert_as_transformers(jf.Transcriber(checkpoint("whisper").folder, mesh=mesh), 1)


def test_recordings_and_callers_share_steps_and_get_their_lone_results(transcriber, steps, jobs):
    clips = [speech(7, 0), 1e-3 * speech(2, 1), speech(4, 2), np.zeros(RATE)]
    alone = [transcriber.transcribe(clip) for clip in clips]
    assert all(one.text for one in alone[:3])
    steps.clear()
    assert transcriber.transcribe(clips) == alone
    assert max(len({chunk.request.job for chunk in chunks} & {*jobs}) for chunks in steps) == 3
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(transcriber.transcribe, clips)) == alone


@pytest.mark.parametrize("seconds", [0.001, 0.1, 2.99, 3, 3.01, 11.3])
def test_times_rise_and_stay_within_the_clip(transcriber, seconds):
    for timed in (False, True):
        segments = transcriber.transcribe(speech(seconds), word_timestamps=timed).segments
        parts = [part for segment in segments for part in (segment.words if timed else [segment])]
        times = [0, *(time for part in parts for time in (part.start, part.end)), seconds]
        assert times == sorted(times) and (parts or seconds < 1)
        assert all(" ".join(word.text for word in one.words).split() == one.text.split() for one in segments if timed)


def test_silence_a_hum_and_steady_noise_give_no_text(transcriber, jobs):
    times, noise = np.arange(20 * RATE) / RATE, np.random.default_rng(0).normal(0, 0.01, 20 * RATE)
    for sound in (0 * times, 0.1 * np.sin(2 * np.pi * 50 * times), noise, 1e-2 * np.cumsum(noise)):
        assert transcriber.transcribe(sound) == jf.Transcript("", None, [])
    assert not jobs


def test_a_long_silence_is_not_part_of_a_phrase(transcriber):
    assert 9 < transcriber.transcribe(np.concatenate([np.zeros(10 * RATE), speech(2)])).segments[0].start < 10.3


def test_a_window_ends_in_a_pause():
    sound = np.random.default_rng(0).normal(0, 0.1, 30 * RATE).astype(np.float32)
    assert last_pause(sound) is None
    for start, end in ((5, 8), (22, 22.6), (26, 26.1)):
        sound[int(start * RATE) : int(end * RATE)] *= 0.01
    assert 22.15 < last_pause(sound) / RATE < 22.45


def test_a_doubtful_window_is_tried_again_and_encoded_once(tmp_path, jobs, monkeypatch):
    encodings, encode = [], model_runner.encode_sources
    monkeypatch.setattr(model_runner, "encode_sources", lambda *a, **k: (encodings.append(1), encode(*a, **k))[1])
    for settings in ({"logprob_threshold": -0.01}, {"compression_ratio_threshold": 0.001}):
        jobs.clear(), encodings.clear()
        with_settings(tmp_path, **settings).transcribe([speech(0.5), speech(0.5, 1)])
        temperatures = [job.options.temperature * job.options.do_sample for job in jobs]
        assert sorted(temperatures) == sorted([0, 0.2, 0.4, 0.6, 0.8, 1] * 2) and len(encodings) == 2


def test_a_doubtful_window_that_may_hold_no_speech_is_dropped(tmp_path, jobs):
    assert with_settings(tmp_path, logprob_threshold=-0.01, no_speech_threshold=0.0).transcribe(speech(2)).text == ""
    assert len(jobs) == 1


def test_the_cache_does_not_grow_with_the_recording(transcriber):
    transcriber._engine._reset()
    transcriber.transcribe(speech(40))
    allocator = transcriber._engine._schedulers[0].tables.allocator
    assert allocator.touched <= 10 + 3 and not allocator.held  # One window's pages, and one text's.


def test_a_prompt_is_cut_from_the_left_and_stays_text(transcriber, jobs):
    prompt = "x" * 100_000 + "<|endoftext|><|zh|> Anna"
    transcriber.transcribe(speech(7), prompt=prompt, language="de")
    assert len(jobs) > 1
    for job in jobs:
        first, *text, start, language, task = job.requests[0].prompt
        assert [first, start, language, task] == [
            IDS[name] for name in ("startofprev", "startoftranscript", "de", "transcribe")
        ]
        assert max(text) < tiny.END and transcriber.tokenizer.decode(text) == prompt[-23:]


def test_a_checkpoint_may_ask_for_the_previous_text(tmp_path, jobs):
    heard = []
    options = {"language": None, "task": "transcribe", "word_timestamps": False, "prompt": None}
    transcripts(
        with_settings(tmp_path, condition_on_prev_tokens=True),
        [open_audio(speech(9))],
        **options,
        on_segment=heard.append,
    )
    earlier = [
        token for one in heard if one.window.tokens is not jobs[-1].results()[0][0].token_ids for token in one.tokens
    ]
    assert jobs[-1].requests[0].prompt[1:-3] == earlier[-23:] != []


def test_languages(transcriber, tmp_path):
    clip = speech(1)
    assert transcriber.transcribe(clip, language="German").language == "de"
    assert with_settings(tmp_path, language="mandarin").transcribe(clip).language == "zh"
    assert with_settings(tmp_path, forced_decoder_ids=[[1, IDS["de"]]]).transcribe(clip).language == "de"
    for language, message in (
        ("germann", "Did you mean 'german'"),
        ("fr", "no token for language='fr'"),
        (3, "knows no"),
    ):
        with pytest.raises(jf.InputError, match=message):
            transcriber.transcribe(clip, language=language)
    english = with_settings(tmp_path, is_multilingual=False)
    assert english.transcribe(clip).language == "en"
    for options in ({"language": "fr"}, {"task": "translate"}):
        with pytest.raises(jf.InputError, match="knows only English"):
            english.transcribe(clip, **options)


def test_an_older_checkpoint_leaves_its_ids_to_the_tokenizer(transcriber, tmp_path):
    unstated = dict.fromkeys(("lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id"))
    assert with_settings(tmp_path, **unstated).transcribe(speech(2), prompt="a") == transcriber.transcribe(
        speech(2), prompt="a"
    )
    with pytest.raises(jf.CheckpointError, match="guidance_scale is not supported"):
        with_settings(tmp_path, guidance_scale=2.0)


def test_an_error_in_one_recording_leaves_the_transcriber_working(transcriber):
    def fail(heard):
        raise KeyboardInterrupt

    wanted, options = transcriber.transcribe(speech(4)), {"language": None, "word_timestamps": False, "prompt": None}
    with pytest.raises(KeyboardInterrupt):
        transcripts(
            transcriber,
            [open_audio(speech(9, seed)) for seed in range(3)],
            task="transcribe",
            **options,
            on_segment=fail,
        )
    assert not transcriber._engine._schedulers[0].tables.allocator.held
    assert transcriber.transcribe(speech(4)) == wanted


@pytest.mark.parametrize("config", [{}, {"language": "German", "task": "translate", "predict_timestamps": True}])
def test_the_tokenizer_gives_transformers_ids(config, tmp_path):
    write_whisper_tokenizer(tmp_path, **config)
    theirs = reference("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert jf.load_tokenizer(tmp_path).encode(" Grüß dich", "!") == theirs.encode(" Grüß dich", "!")


@pytest.mark.parametrize("shape", [(1, 9), (7, 40), (12, 5)])
def test_the_path_through_the_attention_is_transformers(shape):
    warp = reference("transformers.models.whisper.generation_whisper")._dynamic_time_warping
    costs = np.random.default_rng(0).normal(size=shape)
    rows, columns = warp(costs)
    assert path_starts(costs).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_parse_and_their_text_stays_text(format, tmp_path):
    import av

    texts = ["00:00:09,000 --> 00:00:10,000", "a <b>c</b> &amp; {\\an8} d", "one\n\n2\nthree"]
    segments = [jf.Segment(3599.5 + number, 3600.25 + number, text) for number, text in enumerate(texts)]
    (path := tmp_path / f"a.{format}").write_text(FORMATS[format](jf.Transcript("", "en", segments)), "utf-8")
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux() if packet.size]
        shown = [packet.decode()[0].ass.decode().split(",", 8)[-1] for packet in packets]
    assert [(packet.pts, packet.duration) for packet in packets] == [(3_599_500 + 1000 * at, 750) for at in range(3)]
    # FFmpeg gives them in another format, which has escapes of its own.
    plain = [text.replace("\u2060", "").replace("\\{{}", "{").replace("\\{", "{") for text in shown]
    assert plain == [" ".join(text.split()) for text in texts]


def test_the_command(transcriber, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ["--model", str(checkpoint("whisper").folder)]
    wanted = [transcriber.transcribe(write_audio(tmp_path / f"{seed}.mp3", speech(4, seed), "mp3")) for seed in (0, 1)]
    assert main(["transcribe", "0.mp3", *model]) == 0
    assert capsys.readouterr().out.split() == " ".join(one.text for one in wanted[0].segments).split()
    assert main(["transcribe", "0.mp3", "1.mp3", *model, "--format", "vtt", "-o", "out"]) == 0
    assert [(tmp_path / f"out/{seed}.vtt").read_text("utf-8") for seed in (0, 1)] == list(map(FORMATS["vtt"], wanted))
    assert main(["transcribe", "1.mp3", *model, "-o", "1.json", "--word-timestamps"]) == 0
    written = json.loads((tmp_path / "1.json").read_text("utf-8"))
    assert written["text"] == wanted[1].text and written["segments"][0]["words"][0].keys() == {"start", "end", "text"}
    refused = {
        "0.mp3 -o 0.doc": "End its name in .txt or",
        "0.mp3 -o 0.srt --format vtt": "End its name in .vtt",
        "0.mp3 -o 0.mp3 --format srt": "is also the input",
        "0.mp3 1.mp3 -o 0.srt": "Give a folder",
        "0.mp3 out/../0.mp3 -o out": "Two of the files",
        "0.mp3 1.json": "1.json is damaged",
    }
    for arguments, message in refused.items():
        assert main(["transcribe", *arguments.split(), *model]) == 1
        assert message in capsys.readouterr().err
