"""Shards plan once between them in a bucket too."""

import pytest

import actdb
from tests.ingest.staging.test_shared_plans import (  # noqa: F401 (pytest runs them here, with this `url`)
    OPTIONS,
    TEXTS,
    plans,
    shard,
    test_a_killed_planner_blocks_nobody,
    test_after_a_failure_the_others_do_not_queue,
    test_others_wait_for_the_planner_and_writers_do_not,
)


@pytest.fixture
def url(s3):
    return s3.new_url()


def test_a_draft_goes_when_its_run_is_finished_or_removed(s3, url, tiny, plans):  # noqa: F811
    def left_over():
        return [key for key in s3.keys(url) if "/.drafts/" in key]

    db = actdb.open(url)
    db.ingest(TEXTS, tiny().folder, shard="0/2", **OPTIONS)
    assert left_over()
    assert db.ingest(TEXTS, tiny().folder, shard="1/2", **OPTIONS).complete
    assert (len(plans), left_over()) == (1, [])
    db.ingest(TEXTS, tiny().folder, run="other", shard="0/2", **OPTIONS)
    db.remove("other")
    assert not left_over()
