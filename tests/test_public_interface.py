"""The public names, signatures and flags stay as recorded. `python -m tests.test_public_interface` adds new ones."""

import ast
import dataclasses
import functools
import inspect
import re
from pathlib import Path

import click
import pytest

import jaxformers as jf
from jaxformers.checkpoints.agreement import Difference
from jaxformers.cli import cli
from jaxformers.decoding.options import CHECKPOINT_ONLY, Options
from jaxformers.models.config import Config

RECORD = Path(__file__).with_name("public_interface.txt")
INDEX = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = {"jf": jf, "jf.kernels": jf.kernels, "jf.training": jf.training, "jf.inspection": jf.inspection}
# Users reach these through `model.config` and `report.differences`, and never make one.
HANDED_OUT = {"Config": Config, "Difference": Difference}
# A config's other fields serve the forward pass.
CONFIG_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "labels",
)
MODEL_ATTRIBUTES = ("config", "head_name", "implementation", "mesh")


def exported():
    names = {f"{prefix}.{name}": getattr(module, name) for prefix, module in MODULES.items() for name in module.__all__}
    return {name: value for name, value in names.items() if not inspect.ismodule(value)}


def members(cls):
    """A class's public methods and properties, without those that Flax or Python give it."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("jaxformers.")]
    found = {name: value for base in ours for name, value in vars(base).items()}
    return {
        name: value
        for name, value in sorted(found.items())
        if (name == "__call__" or not name.startswith("_"))
        and (inspect.isfunction(value) or isinstance(value, property | functools.cached_property))
    }


def public():
    """Every function, class, method and property, by its full name."""
    found = {}
    for name, value in (exported() | HANDED_OUT).items():
        found[name] = value
        if inspect.isclass(value):
            found |= {f"{name}.{part}": member for part, member in members(value).items()}
    return found


def signature(function):
    """Without annotations, which may be refined, and which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"]))


def describe(name, value):
    if value is Config:
        return f"{name}: {', '.join(one.name for one in dataclasses.fields(value) if one.name in CONFIG_FIELDS)}"
    if value is jf.Model:
        model = jf.load(Path(__file__).parent / "fixtures" / "saved-v1" / "float32")
        return f"{name}: {', '.join(part for part in MODEL_ATTRIBUTES if hasattr(model, part))}"
    if value in (jf.Tokenizer, jf.CheckpointError, jf.InputError) or not callable(value):  # Users make none of these.
        return name
    if dataclasses.is_dataclass(value):
        return f"{name}{signature(value)}  {'frozen ' * value.__dataclass_params__.frozen}dataclass"
    return name + signature(value)


def describe_flag(parameter):
    info = parameter.to_info_dict()
    default = info["default"]
    is_option = isinstance(parameter, click.Option)
    parts = [
        "/".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.name.upper(),
        "" if info.get("is_flag") else f"<{'|'.join(map(str, info['type'].get('choices', [parameter.type.name])))}>",
        "required" * parameter.required,
        "repeatable" * (parameter.multiple or parameter.nargs == -1),
        f"default={default!r}" if isinstance(default, str | int | float) and default is not False else "",
    ]
    return " ".join(filter(None, parts))


def interface():
    lines = [describe(name, value) for name, value in sorted(public().items())]
    for field in dataclasses.fields(Options):
        if field.name in CHECKPOINT_ONLY:
            continue
        chosen_at_each_call = field.name in ("seed", "eos_token_id")
        lines.append(f"generation option {field.name}" + ("" if chosen_at_each_call else f"={field.default!r}"))
    context = click.Context(cli)
    commands = {f"jaxformers {name}": cli.get_command(context, name) for name in sorted(cli.list_commands(context))}
    for name, command in {"jaxformers": cli, **commands}.items():
        arguments = [describe_flag(one) for one in command.params if isinstance(one, click.Argument)]
        options = sorted(describe_flag(one) for one in command.params if isinstance(one, click.Option))
        lines += [name, *(f"{name} {flag}" for flag in (*arguments, *options))]
    return lines


def parameters(line):
    """A recorded call's name, its positional and keyword-only parameters with their defaults, and what follows."""
    name, listed, kind = re.fullmatch(r"([\w.]+)\((.*)\)(.*)", line).groups()
    parsed = ast.parse(f"def f({listed}): pass").body[0].args
    defaults = [None] * (len(parsed.args) - len(parsed.defaults)) + parsed.defaults

    def described(arguments, defaults):
        return [(one.arg, default and ast.unparse(default)) for one, default in zip(arguments, defaults, strict=True)]

    keywords = described(parsed.kwonlyargs, parsed.kw_defaults)
    return (name, kind, bool(parsed.vararg), bool(parsed.kwarg)), described(parsed.args, defaults), keywords


def is_extended_by(old, new):
    """Whether every use of the signature or flag `old` is one of `new` too."""
    if "|" in old and "|" in new:
        (*old_flag, old_choices), (*flag, choices) = (
            re.match(r"(.*)<(.*)>(.*)", line).group(1, 3, 2) for line in (old, new)
        )
        return flag == old_flag and set(old_choices.split("|")) <= set(choices.split("|"))
    if "(" not in old or not new.startswith(old.partition("(")[0] + "("):
        return False
    (old_kind, old_places, old_keywords), (kind, places, keywords) = parameters(old), parameters(new)
    added = {*places, *keywords} - {*old_places, *old_keywords}
    return (
        kind == old_kind
        and places[: len(old_places)] == old_places
        and set(old_keywords) <= set(keywords)
        and all(default is not None for _, default in added)
    )


@pytest.mark.parametrize(
    ("new", "extends"),
    [
        ("f(a, b=1, d=None, *, e=0, c=2)", True),
        ("f(a, d=None, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1, *, c=2, e)", False),
        ("f(a, b=1)", False),
    ],
)
def test_a_signature_may_only_gain_parameters_with_defaults(new, extends):
    assert is_extended_by("f(a, b=1, *, c=2)", new) == extends


def test_a_flag_may_only_gain_choices():
    assert is_extended_by("run --as <a|b>", "run --as <a|c|b>")
    assert not is_extended_by("run --as <a|b>", "run --as <a|c>")
    assert not is_extended_by("run --as <a|b>", "run --as <a|b> required")


def test_all_that_was_recorded_still_works():
    now = interface()
    gone = [line for line in RECORD.read_text("utf-8").splitlines() if line not in now]
    broken = [old for old in gone if not any(is_extended_by(old, new) for new in now)]
    assert broken == [], "Restore what was removed, renamed, reordered or given a new default."


def unrecorded():
    recorded = RECORD.read_text("utf-8").splitlines()
    return [line for line in interface() if line not in recorded]


def test_all_that_is_public_is_recorded():
    assert unrecorded() == [], "Run `python -m tests.test_public_interface`, and list a new name in docs/api.md."


def test_everything_public_has_a_docstring():
    assert [name for name, value in public().items() if not value.__doc__] == []


def test_the_index_lists_every_name_and_no_other():
    rows = [line for line in INDEX.read_text("utf-8").splitlines() if line.startswith("| `")]
    listed = {name: row for row in rows for name in re.findall(r"`([\w.]+)`", row.split("|")[1])}
    assert set(listed) == set(exported() | HANDED_OUT)
    for name, value in (exported() | HANDED_OUT).items():
        if inspect.isclass(value):
            fields = [one.name for one in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            parts = {*members(value), *{Config: CONFIG_FIELDS, jf.Model: MODEL_ATTRIBUTES}.get(value, fields)}
            assert set(re.findall(r"`\.(\w+)`", listed[name])) == parts - {"__call__"}, name


if __name__ == "__main__":
    added = unrecorded()
    with RECORD.open("a", encoding="utf-8") as record:
        record.writelines(f"{line}\n" for line in added)
