import datetime

import numpy as np
import pytest

from stackwise.data.readers.dates import date_formats, date_in

DATES = [datetime.datetime(2024, 1, 31, 17, 30), datetime.datetime(1999, 2, 3, 4, 5)]


@pytest.mark.parametrize(
    "written_as",
    [
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%Y-%m-%d %H:%M:%S UTC",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%B %d, %Y %H:%M",
        "%d-%b-%y %H:%M",
    ],
)
def test_a_columns_format_is_found(written_as):
    cells = [date.strftime(written_as) for date in DATES]
    (found,) = date_formats(cells)
    assert [date_in(cell, found) for cell in cells] == DATES


def test_dates_that_are_no_text_need_no_format():
    for cell in (DATES[0], np.datetime64(DATES[0])):
        assert date_in(cell, None) == date_in(cell, "%d/%m/%Y") == DATES[0]


def test_the_order_of_day_and_month_is_not_guessed():
    assert date_formats(["01/02/2024"]) == ["%d/%m/%Y", "%m/%d/%Y"]
    assert date_formats(["01/02/2024"], "%m/%d/%Y") == ["%m/%d/%Y"]
    assert date_formats(["01/02/2024", "13/02/2024"], "%m/%d/%Y") == ["%d/%m/%Y"]


@pytest.mark.parametrize("cells", [[], ["May"], ["20241341"], ["2024-02-30"], ["1.5", "3-4"]])
def test_other_cells_are_no_dates(cells):
    assert date_formats(cells) == []
