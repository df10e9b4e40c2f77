"""Transcriptions and translations, with OpenAI's client."""

import jsonschema
import openai
import pytest

import jaxformers as jf
from jaxformers.serving.catalog import runner_kind
from jaxformers.speech.transcript import FORMATS
from tests.serving.servers import serving
from tests.tiny_media import checkpoint, speech, write_audio

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def transcriber():
    folder = checkpoint("whisper").folder
    return runner_kind(str(folder))(folder)


@pytest.fixture(scope="module")
def http(transcriber):
    with serving({"whisper-1": transcriber}, max_audio_mb=1, max_audio_seconds=10) as client:
        yield client


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("audio") / "talk.mp3", speech(5), "mp3")


def test_each_format(client, transcriber, file):
    def create(**options):
        return client.audio.transcriptions.create(file=file, model="whisper-1", language="de", prompt="Anna", **options)

    wanted = transcriber.transcribe(file, language="de", prompt="Anna")
    assert create().text == create(response_format="text").removesuffix("\n") == wanted.text != ""
    for format in ("srt", "vtt"):
        assert create(response_format=format) == FORMATS[format](wanted)
    *deltas, done = create(stream=True)
    assert "".join(one.delta for one in deltas).strip() == done.text == wanted.text
    timed = transcriber.transcribe(file, language="de", prompt="Anna", word_timestamps=True)
    found = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(found.model_dump())
    assert found.language == "german" and found.duration == pytest.approx(5, abs=0.1)
    assert [jf.Word(one.start, one.end, one.word) for one in found.words] == [
        w for one in timed.segments for w in one.words
    ]
    assert create(temperature=0.9, response_format="verbose_json").segments[0].temperature == 0.9


def test_a_translation(client, http, transcriber, file):
    wanted = transcriber.transcribe(file, task="translate").text
    assert client.audio.translations.create(file=file, model="whisper-1").text == wanted
    described = http.get("/openapi.json").json()
    schema = described["paths"][ROUTE]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    answer = http.post(ROUTE, files={"file": file.read_bytes()}, data={"response_format": "verbose_json"}).json()
    jsonschema.validate(answer, schema | {"components": described["components"]})
    assert http.get("/info").json()["model_id"] == "whisper-1"


def test_refusals(http, file, tmp_path):
    good, long = {"file": file.read_bytes()}, write_audio(tmp_path / "long.flac", 0 * speech(11), "flac").read_bytes()
    cases = [
        ({"files": {"file": b"x" * 1_100_000}}, 413, "limit of 1 MB"),
        ({"files": {"file": long}}, 413, "limit of 10 seconds"),
        ({"files": {"file": b""}}, 400, "`file` is empty"),
        ({"files": {"file": good["file"][:5000]}}, 400, "`file` is cut short"),
        ({"files": {"file": (None, str(file))}}, 400, "`file`"),
        ({"files": {"other": b"x"}}, 400, "`file`"),
        ({"files": good, "data": {"language": "klingon"}}, 400, "no language 'klingon'"),
        ({"files": good, "data": {"temperature": "nan"}}, 400, "`temperature`"),
        ({"files": good, "data": {"include[]": "logprobs"}}, 400, "`include[]` is not supported"),
        ({"files": good, "data": {"timestamp_granularities[]": "word"}}, 400, "needs response_format=verbose_json"),
        ({"files": good, "data": {"model": "other"}}, 404, "no speech model named 'other'"),
        ({"files": good, "headers": {"origin": "https://elsewhere.example"}}, 403, "may not call"),
        ({"files": good, "headers": {"authorization": ""}}, 401, "key"),
        ({"json": {"file": str(file)}}, 415, "multipart/form-data"),
        ({"content": b"--x\r\nbroken", "headers": {"content-type": "multipart/form-data"}}, 400, "cannot be read"),
        ({"content": b"broken", "headers": {"content-type": "multipart/form-data; boundary=x"}}, 400, "cannot be read"),
    ]
    for request, status, message in cases:
        answer = http.post(ROUTE, **request)
        assert answer.status_code == status and message in answer.json()["error"]["message"], answer.text
