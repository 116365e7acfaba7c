"""An option is one declaration, and all else about it follows from that."""

import inspect
import pydoc
import subprocess
import sys
from dataclasses import fields

import headlong
from headlong.api.load_options import LoadOptions

# Runs a module's source with one more line, in place of the module.
WITH_ONE_MORE_LINE = """
import importlib.util, sys
name, before, line = sys.argv[1:4]
spec = importlib.util.find_spec(name)
assert name not in sys.modules
module = sys.modules[name] = importlib.util.module_from_spec(spec)
source = spec.loader.get_source(name).replace(before, f"    {line}\\n{before}", 1)
exec(source, vars(module))

import inspect, headlong
from typer.testing import CliRunner
from headlong.cli import app

def cli(*arguments):
    done = CliRunner().invoke(app, arguments)
    return done.stdout + str(done.exception)

def refusal(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except headlong.HeadlongError as error:
        return str(error)

def group(command, title):
    return " ".join(cli(command, "--help").split(f"{title}:")[1].split("\\n\\n")[0].split())

folder = sys.argv[4]
"""


def run_with(module, line, folder, program):
    arguments = [module, "    @property", line, folder]
    command = [sys.executable, "-c", WITH_ONE_MORE_LINE + inspect.cleandoc(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_new_load_option_is_one_line(checkpoint):
    line = 'shards: Annotated[int, LOADING, NO_TRAIN] = option(1, _threads, "How many shards.")'
    program = """
        keyword = inspect.signature(headlong.load).parameters["shards"]
        assert (keyword.kind, keyword.default, keyword.annotation) == (keyword.KEYWORD_ONLY, 1, int)
        assert "shards: How many shards." in headlong.load.__doc__
        assert refusal(headlong.load, folder, shards=2) is None
        assert refusal(headlong.load, folder, shards=0) == "shards must be at least 1, not 0."
        assert "Did you mean 'shards'?" in refusal(headlong.load, folder, shard=2)
        assert "How many shards." in group("edit", "Loading the model").split("--shards")[1]
        assert "--shards" not in group("train", "Loading the model")
        assert "shards must be at least 1" in cli("generate", folder, "a", "--shards", "0")
    """
    run_with("headlong.api.load_options", line, checkpoint(), program)


def test_a_new_request_option_is_one_line(checkpoint):
    line = (
        "choices: Annotated[_Ids, SAMPLING, TOKEN_IDS, CAUSAL, NO_EDIT] = "
        'option((), checks.token_ids, "Prefer this token.")'
    )
    program = """
        from headlong.api.diffusion import rules_for
        from headlong.core.options import Options

        model, given = headlong.load(folder), {"choices": [5]}
        assert refusal(model.generate, "a", max_new_tokens=1, **given) is None
        assert "choices must be a list" in refusal(model.generate, "a", choices="b")
        assert "choices holds token 99999" in refusal(model.generate, "a", choices=99999)
        assert "no use for choices" in refusal(model.edit, "a", **given)
        assert "cannot take choices" in refusal(rules_for, Options().updated(given), given, None)
        assert "Prefer this token. May be repeated." in group("run", "Sampling")
        assert "--choices" not in group("edit", "Sampling")
        flags = "--choices", "99999", "--choices", "5"
        assert "holds token 99999" in cli("generate", folder, "a", *flags)
    """
    run_with("headlong.core.options", line, checkpoint(), program)


def test_help_gives_each_keyword_of_load_with_its_default_and_description():
    parameters, text = inspect.signature(headlong.load).parameters, pydoc.render_doc(headlong.load)
    assert list(parameters) == ["model", "tokenizer", *(one.name for one in fields(LoadOptions))]
    for one in fields(LoadOptions):
        assert parameters[one.name].default == one.default
        assert str(parameters[one.name]) in text
        assert f"{one.name}: {one.metadata['description']}" in text
