"""The examples in the docstrings, the README and the docs run as written.

A page's Python and shell blocks run in order, in one namespace and one empty folder. To leave a block out, put
`<!-- not run: the reason -->` on the line before it.
"""

import doctest
import gzip
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxformers as jf
from jaxformers.cli import main
from tests import tiny_media
from tests.resources import on_hub, reference
from tests.test_public_interface import public

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCSTRINGS = {name: value.__doc__ for name, value in public().items() if ">>>" in (value.__doc__ or "")}

COMMANDS_NOT_RUN = {
    r"make |\.ci/run": "CI itself is made of these targets",
    r"(\S*/)?pip |\. \S*activate": "it would change the environment under test",
    r"\S*python (-m benchmarks|benchmarks/)": "benchmarks need the peers, and a machine to themselves",
}
# The rest are also marked slow, so that CI runs them once and not again on the newest JAX.
QUICK = re.compile(r"jf\.(kernels|Tokenizer|load_tokenizer|Embedder)|tokenizers\.md|from-flax\.md")

BLOCK = re.compile(r"^(?:<!-- not run: (?P<reason>.+) -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M)
HUB_NAME = re.compile(
    r"\b(?:cross-encoder|distilbert|dslim|facebook|google[\w-]*|HuggingFaceTB|intfloat|openai(?:-community)?|sentence-\w+)/[\w-]+"
)

LINES = "Ada Lovelace signed it in London.\nOslo is in Norway.\n"
FILES = {
    **dict.fromkeys(("notes.txt", "texts.txt", "prompts.txt", "passages.txt", "report.txt", "corpus.txt"), LINES),
    "more/chapter.txt": LINES,
    "masked.txt": "Oslo is in [MASK].\n",
    "reviews.csv": "review,stars\nA delight.,5\nA bore.,1\n",
    "questions.csv": "question,context\nWhere is Oslo?,Oslo is in Norway.\n",
    "pairs.jsonl": '{"premise": "A cat sleeps.", "hypothesis": "A cat runs."}\n',
    "articles.jsonl": '{"body": "Ada Lovelace lived in London."}\n',
}


class Example(NamedTuple):
    line: int
    language: str
    code: str


def examples(page):
    """Each Python block, and each command of the shell blocks."""
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code")) + 1
        if block["reason"]:
            continue
        if block["language"] == "python":
            yield Example(line, "python", block["code"])
        elif block["language"] in ("sh", "bash", "shell") or re.search("^jaxformers ", block["code"], re.M):
            for offset, command in enumerate(block["code"].replace("\\\n", " ").splitlines()):
                if command.partition("#")[0].strip() and not re.match("|".join(COMMANDS_NOT_RUN), command):
                    yield Example(line + offset, "sh", command)


def case(name, value):
    return pytest.param(value, id=name, marks=[] if QUICK.match(name) else [pytest.mark.slow])


def require_what_it_names(code):
    for name in HUB_NAME.findall(code):
        on_hub(name)
    if re.search(r"jaxformers parity|check_parity|import transformers", code):
        reference("torch")
    if ".plot_" in code:
        pytest.importorskip("matplotlib")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the pages take as given. A user's own models are tiny ones."""
    folder = tmp_path_factory.mktemp("inputs")
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    (folder / "posts.jsonl.gz").write_bytes(gzip.compress(FILES["articles.jsonl"].encode() * 200))

    tiny_media.write_audio(folder / "talk.mp3", tiny_media.speech(2), "libmp3lame")
    (folder / "photos").mkdir()
    tiny_media.photo().save(folder / "photos" / "cat.jpg")

    flax = shutil.copytree(ROOT / "tests" / "fixtures" / "flax" / "bert", folder / "my-flax-model")
    (flax / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "hello", "."]))
    tokenizer = jf.load_tokenizer(flax)
    jf.export(jf.load(flax), folder / "my-model", tokenizer=tokenizer)
    classifier = jf.load(flax, head="sequence-classification", key=jax.random.key(0))
    jf.save(classifier, folder / "my-nli-model", tokenizer=tokenizer)
    return folder


@pytest.mark.hub
@pytest.mark.parametrize("name", [case(name, name) for name in DOCSTRINGS])
def test_docstring(name, tmp_path, monkeypatch):
    require_what_it_names(DOCSTRINGS[name])
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {"jax": jax, "jf": jf, "np": np}, name, None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert attempted and not failed, "".join(report)


@pytest.mark.hub
@pytest.mark.parametrize("page", [case(page.name, page) for page in PAGES if any(examples(page))])
def test_page(page, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    namespace = {"__name__": "__main__"}
    for line, language, code in examples(page):
        require_what_it_names(code)
        if language == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * (line - 1) + code, str(page), "exec"), namespace)
            for name in re.findall(r"^def (test_\w+)", code, re.M):
                namespace[name]()
        else:
            program, *arguments = shlex.split(code, comments=True)
            assert program == "jaxformers", f"{page.name}:{line} cannot run here. Say why: <!-- not run: ... -->"
            assert main(arguments) == 0, f"{page.name}:{line}: {code}"


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_page_opens_with_an_example(page):
    assert re.match(r"# .+\n\n(<!-- not run: .+\n)?```", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (file, anchor)
