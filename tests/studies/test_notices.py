"""A study keeps its notices for the report, and leaves other warnings and the caller's filters alone."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from actdb._util.errors import notify
from actdb.studies.options import HeadsOptions
from actdb.studies.study import Study


def notices_of(folder, work):
    script = SimpleNamespace(TITLE="t", SOURCE="s", run=lambda study, options: work())
    return Study("heads", folder, HeadsOptions()).run(script)["notices"]


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_notices_reach_the_report_whatever_the_filters_say(tmp_path, action):
    warnings.simplefilter(action)
    before = list(warnings.filters), warnings.showwarning
    assert notices_of(tmp_path, lambda: [notify(text) for text in "aba"]) == ["a", "b"]
    assert (warnings.filters, warnings.showwarning) == before


def test_other_warnings_and_other_threads_notices_are_still_shown(tmp_path):
    def work():
        notify("ours")
        warnings.warn("a library's", FutureWarning, stacklevel=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(notify, "another thread's").result()

    with warnings.catch_warnings(record=True, action="always") as caught:
        notices_of(tmp_path, work)
    assert [str(warning.message) for warning in caught] == ["a library's", "another thread's"]


def test_a_filter_that_is_added_meanwhile_stays(tmp_path):
    before = list(warnings.filters)
    notices_of(tmp_path, lambda: warnings.filterwarnings("ignore", "added meanwhile"))
    assert warnings.filters[1:] == before
