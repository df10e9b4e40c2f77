"""Today's public names, signatures and flags are on record, so that a change to them shows in review."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import click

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
MODEL_ATTRIBUTES = ("config", "head_name", "implementation", "mesh", "vision")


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


def entry(name, value):
    """The first sentence of its docstring, and its members."""
    summary = re.split(r"(?<=\.)\s", inspect.getdoc(value))[0]
    if not inspect.isclass(value):
        return f"- `{name}`: {summary}\n"
    fields = [one.name for one in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    parts = [*{Config: CONFIG_FIELDS, jf.Model: MODEL_ATTRIBUTES}.get(value, fields), *members(value)]
    listed = "".join(f" `.{part}`" for part in parts if part != "__call__")
    return f"- `{name}`: {summary}{listed}\n"


def index():
    """The page's own opening, and then a line for each public name."""
    sections = {"Functions": "", "Classes": "", "jf.training": "", "jf.inspection": "", "jf.kernels": ""}
    for name, value in (exported() | HANDED_OUT).items():
        section = name.rpartition(".")[0]
        sections[section if section in sections else "Classes" if inspect.isclass(value) else "Functions"] += entry(
            name, value
        )
    opening = INDEX.read_text("utf-8").partition("\n## ")[0]
    return opening + "".join(f"\n## {title}\n\n{lines}" for title, lines in sections.items())


def test_the_record_holds_todays_interface():
    mend = "Run `python -m tests.test_public_interface`. If a program could break, give the step in CHANGELOG.md."
    assert RECORD.read_text("utf-8").splitlines() == interface(), mend


def test_everything_public_has_a_docstring():
    assert [name for name, value in public().items() if not value.__doc__] == []


def test_the_index_is_that_of_the_docstrings():
    assert INDEX.read_text("utf-8") == index(), "Run `python -m tests.test_public_interface`."


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in interface()), "utf-8")
    INDEX.write_text(index(), "utf-8")
