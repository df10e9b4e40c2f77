"""Models and tokenizers in subfolders, and listings of folders, on disk and on a mock Hub."""

import json

import pytest

import jaxformers as jf
from jaxformers.hub.sources import open_source
from jaxformers.text.loading import has_tokenizer, tokenizer_files
from jaxformers.text.tokenizer import codec_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaxformers")

NAME = "owner/pipeline"
SPECIAL = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
PIPELINE = {
    "model_index.json": {},
    "text_encoder/config.json": {"number": 1},
    "text_encoder_2/config.json": {"number": 2},
    "tokenizer/vocab.txt": SPECIAL + b"cat\n",
    "tokenizer_2/vocab.txt": SPECIAL + b"a\ncat\n",
    "runs/best/config.json": {"number": 3},
}


@pytest.fixture(params=["folder", "hub", "mirror"])
def publish(request, hub, tmp_path):
    """Gives the source that has some files. The mirror lists none."""

    def put(files):
        if request.param == "mirror":
            hub.mirror, hub.fault = True, lambda method, path: 404 if path.startswith("/api/") else None
        if request.param != "folder":
            hub.publish(NAME, files)
            return NAME
        for name, content in files.items():
            path = tmp_path / "pipeline" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return tmp_path / "pipeline"

    return put


def test_a_pipelines_parts_open_and_then_need_no_network(publish, hub):
    source = publish(PIPELINE)
    for _ in range(2):
        hub.requests.clear()
        for subfolder, number in [("runs/best", 3), ("text_encoder", 1), ("./text_encoder_2/", 2)]:
            files = open_source(source, subfolder=subfolder)
            assert files.json("config.json") == json.loads((files.folder / "config.json").read_text())
            assert files.json("config.json") == {"number": number}
            assert "model_index.json" not in files
        for subfolder, cat in [("tokenizer", 5), ("tokenizer_2", 6), ("text_encoder", 5), ("text_encoder_2", 6)]:
            assert jf.load_tokenizer(source, subfolder=subfolder).encode("cat") == [2, cat, 3]
    assert hub.requests == []


def test_a_source_with_nothing_in_its_root_opens(publish):
    assert open_source(publish({"a/config.json": {"b": 1}}), subfolder="a").json("config.json") == {"b": 1}


def test_a_models_own_tokenizer_comes_first_and_the_roots_last(publish):
    source = publish(PIPELINE | {"text_encoder_2/vocab.txt": SPECIAL, "vocab.txt": SPECIAL})
    for subfolder, found in [("text_encoder_2", "/text_encoder_2"), ("text_encoder", "/tokenizer"), ("runs/best", "")]:
        files = tokenizer_files(source, None, subfolder)
        assert (files.name, has_tokenizer(files)) == (f"{source}{found}", True)


def test_what_is_missing_is_named(publish):
    source = publish(PIPELINE)
    with pytest.raises(jf.CheckpointError, match="pipeline has no subfolder 'text'"):
        open_source(source, subfolder="text")
    with pytest.raises(jf.CheckpointError, match="pipeline/runs/best has no tokenizer"):
        jf.load_tokenizer(source, subfolder="runs/best")
    with pytest.raises(jf.CheckpointError, match="is a pipeline.*subfolder='tokenizer'"):
        jf.load_tokenizer(source)


@pytest.mark.parametrize("subfolder", ["..", "a/../../b", "/a", "..\\a", "C:a"])
def test_a_subfolder_stays_inside(hub, subfolder):
    with pytest.raises(jf.CheckpointError, match="outside the model's folder"):
        open_source(NAME, subfolder=subfolder)
    assert hub.requests == []


def test_a_subfolder_is_a_name_within_a_folder(tmp_path):
    (tmp_path / "bert.npz").touch()
    with pytest.raises(jf.CheckpointError, match="bert.npz is a file"):
        open_source(tmp_path / "bert.npz", subfolder="a")
    with pytest.raises(jf.CheckpointError, match="subfolder should be .* not int"):
        open_source(tmp_path, subfolder=2)


def test_an_uncached_subfolder_is_not_called_absent_offline(hub):
    hub.publish(NAME, PIPELINE)
    open_source(NAME, subfolder="text_encoder")
    hub.go_offline()
    with pytest.raises(jf.CheckpointError, match="text_encoder_2.*not cached.*HF_HUB_OFFLINE"):
        open_source(NAME, subfolder="text_encoder_2")


def test_a_folder_is_listed_without_being_downloaded(hub):
    hub.publish(NAME, PIPELINE | {"vae/b.bin": b"b", "vae/a.bin": b"a", "vae/deeper/c.bin": b"c"})
    assert open_source(NAME).names("vae") == open_source(NAME, subfolder="vae").names() == ["a.bin", "b.bin"]
    assert open_source(NAME).names("absent") == []
    assert not list(hub.cache.glob("**/*.bin"))


@pytest.mark.parametrize("default", [{"chat_template.jinja": b"default"}, {}])
def test_every_chat_template_is_kept(hub, tmp_path, default):
    templates = default | {f"additional_chat_templates/{name}.jinja": name.encode() for name in ("poem", "rag")}
    hub.publish(NAME, {"vocab.txt": SPECIAL} | templates)
    codec_of(jf.load_tokenizer(NAME)).save(tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in templates} == templates
    hub.requests.clear()
    jf.load_tokenizer(NAME)
    assert hub.requests == []
