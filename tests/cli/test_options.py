import ast
import re
import shlex

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from skipless.catalogue import CATALOGUE
from skipless.cli.options import as_flags
from skipless.config import OPTIONS


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("Give `max_sram` or `budget=0.5`.", "Give --max-sram or --budget 0.5."),
        ("`resume=True, out='my run'`", "--resume --out 'my run'"),
        ("`mean=[0.5,-1], input_size=(8, 9)`", "--mean 0.5,-1 --input-size 8x9"),
        ("`skipless.train('a b', data=DIR)`", "skipless train --model 'a b' --data DIR"),
        ("a `user's` and `other` `x=1` `budget(`", "a `user's` and `other` `x=1` `budget(`"),
    ],
)
def test_keywords_become_flags(text, flags):
    assert as_flags(text) == flags


@given(st.text(min_size=1))
def test_a_users_text_stays_one_word(text):
    assert shlex.split(as_flags(f"`out={text!r}`")) == ["--out", text]


def strings_in(*patterns):
    for path in (path for pattern in patterns for path in (ROOT / "skipless").glob(pattern)):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield path.relative_to(ROOT / "skipless").as_posix(), node.value


def test_only_the_command_line_names_a_flag():
    flag = re.compile("|".join(rf"--{name.replace('_', '-')}\b(?!-)" for name in (*OPTIONS, "data")))
    assert {path.partition("/")[0] for path, text in strings_in("**/*.py") if flag.search(text)} == {"cli"}


def test_only_a_method_knows_its_name():
    files = {path for path, text in strings_in("**/*.py") if text in CATALOGUE.keys() - {"dirac", "cut"}}  # Also words.
    own = {f"methods/{path.partition('.')[0]}.py" for path in CATALOGUE.values()}
    assert files - own == {"catalogue.py", "serialization/migrations.py"}
