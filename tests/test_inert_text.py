import unicodedata

import pytest

from stackwise.inert_text import csv_cells, printable
from stackwise.runs.progress import Display


def test_only_control_characters_and_surrogates_change():
    everything = "".join(map(chr, range(0x10000)))
    acting = {x for x in everything if unicodedata.category(x) in ("Cc", "Cs")}
    assert set(everything) - set(printable(everything)) == acting - {"\t", "\n"}


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\n=1", "\uff1d1"]
)
def test_a_formula_becomes_text(text):
    assert csv_cells([text]) == [f"'{text}"]


@pytest.mark.parametrize("text", ["-1", "+1", "-.5", "-1.5e-07", "-1,5", "-5%", "-", "a=b", "007"])
def test_numbers_and_plain_text_stay(text):
    assert csv_cells([text]) == [text]


def test_a_run_prints_no_escape_codes(capsys):
    Display().report(1, {"eval/\x1b[2Jloss": 1.0})
    assert capsys.readouterr().out == "step      1  eval/\\x1b[2Jloss 1.0000\n"
