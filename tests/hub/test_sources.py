"""Models on a mock Hub. Caches are filled by huggingface-hub, as other libraries fill them."""

import contextlib
import json
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

import jaxformers as jf
from jaxformers.errors import CheckpointError
from jaxformers.hub.sources import open_source
from jaxformers.text.tokenizer import codec_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:jaxformers")

NAME = "owner/model"
FIXTURES = Path(__file__).parents[1] / "fixtures"
BACKBONE = {file: (FIXTURES / "flax/bert" / file).read_bytes() for file in ("config.json", "flax_model.msgpack")}
TOKENIZER = {
    "vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n",
    "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "added_tokens_decoder": {}},
}
RECIPE = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "config_sentence_transformers.json": {},
}
MODEL = BACKBONE | TOKENIZER | RECIPE
OPTIONAL = [f"optional_{index}.json" for index in range(10)]


def fill(*files):
    for file in files:
        with contextlib.suppress(HfHubHTTPError):  # It notes that the file is absent.
            hf_hub_download(NAME, file)


def fill_with_listing(*files):
    huggingface_hub.snapshot_download(NAME, allow_patterns=list(files))


def api_answers(fault):
    return lambda method, path: fault if path.startswith("/api/") else None


def test_a_newer_commit_leaves_the_cached_one_in_use(hub):
    old = hub.publish(NAME, MODEL)
    fill(*BACKBONE)
    before = hub.cached()
    new = hub.publish(NAME, MODEL | {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ndog\ncat\n"})
    assert jf.load_tokenizer(NAME).encode("cat") == [2, 5, 3]
    assert jf.load_tokenizer(NAME, revision=new).encode("cat") == [2, 6, 3]
    assert before.items() <= hub.cached().items()
    assert Path(hf_hub_download(NAME, "flax_model.msgpack", local_files_only=True)).parent.name == old


def test_a_recipe_is_cached_whole(hub):
    dense = {"2_Dense/config.json": {}, "2_Dense/model.safetensors": b"weights"}
    modules = [*RECIPE["modules.json"], {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]
    hub.publish(NAME, MODEL | dense | {"modules.json": modules})
    files = open_source(NAME)
    files.json("modules.json", list)
    assert all((files.folder / file).is_file() for file in RECIPE | dense)


def test_a_partial_snapshot_is_not_made_to_look_broken(hub):
    hub.publish(NAME, MODEL)
    fill("config.json")
    folder = huggingface_hub.snapshot_download(NAME, local_files_only=True)
    jf.load_tokenizer(NAME)
    assert huggingface_hub.snapshot_download(NAME, local_files_only=True) == folder


def test_what_a_mirror_lacks_is_not_hidden_from_other_libraries(hub):
    hub.publish(NAME, MODEL)
    hub.mirror = True
    assert "pytorch_model.bin" not in open_source(NAME)
    assert huggingface_hub.try_to_load_from_cache(NAME, "pytorch_model.bin") is None
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


@pytest.mark.parametrize("api", [None, 404, 429])
def test_a_partial_cache_is_completed(hub, api):
    hub.publish(NAME, MODEL)
    fill(*BACKBONE)
    hub.fault = api_answers(api)
    assert jf.load(NAME).head_name == "embedding"


@pytest.mark.parametrize("outage", ["offline", "hang up", 401, 429, 503])
def test_a_partial_cache_is_refused_without_the_hub(hub, outage):
    hub.publish(NAME, MODEL)
    fill(*BACKBONE)
    hub.fault = lambda method, path: outage
    if outage == "offline":
        hub.go_offline()
    with pytest.raises(CheckpointError, match="Only a part of .* is cached.*modules.json") as caught:
        jf.load(NAME)
    assert jf.load(str(caught.value).rpartition("their folder: ")[2]).head_name == "masked-lm"


def test_with_a_listing_only_files_that_matter_are_missed_offline(hub):
    hub.publish(NAME, MODEL | {"model.safetensors": b"not cached", "special_tokens_map.json": {}})
    fill_with_listing(*BACKBONE, *TOKENIZER)
    hub.publish("owner/whole", MODEL | {"model.safetensors": b"not cached", "special_tokens_map.json": {}})
    folder = huggingface_hub.snapshot_download("owner/whole", allow_patterns=list(MODEL))
    hub.go_offline()
    with pytest.raises(CheckpointError, match="Only a part of .* is cached.*modules.json"):
        jf.load(NAME)
    # Older versions of huggingface-hub keep no listing, so there the folder has to be named.
    whole = "owner/whole" if hasattr(huggingface_hub, "get_cached_repo_tree") else folder
    assert jf.load(whole).head_name == "embedding"
    assert jf.load_tokenizer(whole).encode("cat") == [2, 5, 3]


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_a_first_download_is_tried_again_and_never_does_without_its_recipe(hub, file):
    hub.publish(NAME, MODEL)
    hub.mirror = True

    def hangs_up_once(method, path):
        is_first = path.endswith(f"/{file}") and hub.requests.count((method, path)) == 1
        return 404 if path.startswith("/api/") else "hang up" if is_first and method == "HEAD" else None

    hub.fault = hangs_up_once
    assert jf.load(NAME).head_name == "embedding"


def test_files_known_to_be_absent_need_no_hub(hub):
    hub.publish(NAME, MODEL)
    fill("config.json", *OPTIONAL)
    hub.go_offline()
    files = open_source(NAME)
    assert not any(file in files for file in OPTIONAL)
    with pytest.raises(CheckpointError, match="has no file optional_0.json"):
        files.path(OPTIONAL[0])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_dropped_commit_does_not_make_its_files_absent(hub, mirror):
    old = hub.publish(NAME, MODEL)
    fill("config.json")
    hub.publish(NAME, BACKBONE)
    del hub.commits[NAME][old]
    hub.mirror = mirror
    with pytest.raises(CheckpointError, match="Only a part.*HTTP 404"):
        jf.load(NAME)
    with pytest.raises(CheckpointError, match=f"weights.*hf download {NAME}"):
        assert "model.safetensors" in open_source(NAME)


@pytest.mark.parametrize(("mirror", "api"), [(False, None), (False, 429), (True, 404), (True, 200), (True, "hang up")])
def test_a_model_loads_with_any_api_and_then_without_the_network(hub, mirror, api):
    hub.publish(NAME, MODEL | {"bert.npz": b"a format that is not preferred"})
    hub.mirror, hub.fault = mirror, api_answers(api)
    for _ in range(2):
        hub.requests.clear()
        assert jf.load(NAME).head_name == "embedding"
        assert jf.load_tokenizer(NAME).encode("cat") == [2, 5, 3]
    assert hub.requests == []
    assert not list(hub.cache.glob("*/snapshots/*/bert.npz"))


def test_probes_share_one_listing(hub):
    hub.publish(NAME, MODEL)
    files = open_source(NAME)
    hub.requests.clear()
    assert not any(file in files for file in [*OPTIONAL, "../outside.json", "a" * 300, "nul\0.json"])
    assert len(hub.requests) == 2


def test_a_busy_hub_is_waited_for(hub):
    hub.publish(NAME, MODEL)
    hub.fault = lambda *request: 429 if hub.requests.count(request) <= 2 else None
    assert jf.load(NAME).head_name == "embedding"


def test_a_model_with_no_config_json_loads(hub):
    saved = FIXTURES / "saved-v1/float32"
    hub.publish(NAME, {path.name: path.read_bytes() for path in saved.iterdir()})
    hub.mirror, hub.fault = True, api_answers(404)
    assert np.array_equal(jf.load(NAME)([[1, 2]]).last_hidden_state, jf.load(saved)([[1, 2]]).last_hidden_state)


def test_a_side_file_that_only_saving_needs_is_downloaded(hub, tmp_path):
    hub.publish(NAME, TOKENIZER | {"special_tokens_map.json": {"unk_token": "[UNK]"}})
    codec_of(jf.load_tokenizer(NAME)).save(tmp_path)
    assert json.loads((tmp_path / "special_tokens_map.json").read_text()) == {"unk_token": "[UNK]"}


def test_a_gated_model_gives_the_hubs_reason(hub):
    hub.publish(NAME, MODEL)
    refusal = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request is awaiting a review."}
    hub.fault = lambda method, path: refusal if "/resolve/" in path else None
    with pytest.raises(CheckpointError, match=f"is gated.*awaiting a review.*{hub.url}/{NAME}"):
        jf.load(NAME)


@pytest.mark.parametrize("fault", ["drop", "hang up", 500])
@pytest.mark.parametrize("file", ["config.json", "modules.json", "flax_model.msgpack"])
def test_a_failed_download_is_one_line_and_can_be_retried(hub, file, fault):
    hub.publish(NAME, MODEL)
    hub.fault = lambda method, path: fault if method == "GET" and path.endswith(f"/{file}") else None
    with pytest.raises(CheckpointError, match="could not be fetched") as caught:
        jf.load(NAME)
    assert "\n" not in str(caught.value)
    hub.fault = lambda method, path: None
    assert jf.load(NAME).head_name == "embedding"


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("all-MiniLM-L6-v2", "Did you mean 'sentence-transformers/all-MiniLM-L6-v2'"),
        ("ms-marco", "Did you mean 'cross-encoder/ms-marco'"),
        ("unknown", "A full name starts with its owner"),
        ("owner/unknown", "log in"),
        ("not a name", "neither a folder nor a Hugging Face name"),
    ],
)
def test_a_wrong_name_gets_advice(hub, mirror, name, advice):
    hub.publish("sentence-transformers/all-MiniLM-L6-v2", MODEL)
    hub.publish("cross-encoder/ms-marco", MODEL)
    hub.mirror = mirror
    with pytest.raises(CheckpointError, match=advice) as caught:
        open_source(name)
    assert ("log in" in str(caught.value)) == ("/" in name)


def test_a_wrong_revision_and_an_empty_offline_cache_are_named(hub):
    hub.publish(NAME, MODEL)
    with pytest.raises(CheckpointError, match="no such revision.*v2"):
        open_source(NAME, "v2")
    hub.go_offline()
    with pytest.raises(CheckpointError, match="not cached.*HF_HUB_OFFLINE"):
        open_source(NAME)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("name", ["saved-v1/int8", "saved-v2/int4"])
def test_quantized_matrices_are_the_caches_own_pages(hub, tmp_path, name):
    jf.save(jf.load(FIXTURES / name), tmp_path / "model")
    hub.publish(NAME, {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()})
    model = jf.load(NAME)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(hub.cache) in line]
    spans = [range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines]
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(model) if leaf.dtype == np.uint8]
    assert len(addresses) == 9 and all(any(address in span for span in spans) for address in addresses)
