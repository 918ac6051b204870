"""Dates, periods and counts as people type them."""

import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.cli import dates
from condor_docker_net.settings import parsers as amounts

NOW = datetime(2027, 1, 15, 12, 30, 45)


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("texts", "begin", "end"),
    [
        (["2026-03-29", "29 March 2026", "Mar 29, 2026", "29.03.2026", "3/29/2026"], "2026-03-29", "2026-03-30"),
        (["20260329", "2026/3/29", "29/03/2026", " '29th mar' "], "2026-03-29", "2026-03-30"),
        (["01.02.2026", "2026-02-01"], "2026-02-01", "2026-02-02"),
        (["2026-12", "December", "dec 2026", "last month", "202612", "12/2026"], "2026-12-01", "2027-01-01"),
        (["2026", "Last Year"], "2026-01-01", "2027-01-01"),
        (["yesterday"], "2027-01-14", "2027-01-15"),
        (["last week"], "2027-01-04", "2027-01-11"),
        (["9:05", "9:05am", "today 09:05", "01150905", "2701150905"], "2027-01-15 09:05", "2027-01-15 09:06"),
        (["202701150905", "2027-01-15T08:05Z", "2027-01-15 10:05 UTC+2"], "2027-01-15 09:05", "2027-01-15 09:06"),
        (["2 hours ago", "2h", "120 min ago", "1800005445", "@1800005445"], "2027-01-15 10:30:45", None),
        (
            ["Fri Jan 15 10:30:45 CET 2027", "[15/Jan/2027:09:30:45 +0000]", "Jan 15 10:30:45"],
            "2027-01-15 10:30:45",
            None,
        ),
        (["202701151030.45", "2027-01-15T10:30:45.123+01:00", "01/15/27 10:30:45"], "2027-01-15 10:30:45", None),
    ],
)
def test_dates_as_people_type_them(texts, begin, end):
    for text in texts:
        span = dates.parse(text, NOW)
        assert (span.begin, span.end) == (at(begin), at(end) if end else at(begin) + 1), text


@pytest.mark.parametrize(
    ("text", "cause"),
    [("01/02/2026", "day first"), ("2026-03-01 10:00 PST", "offset"), ("2026-02-30", "try"), ("", "try"), ("7", "try")],
)
def test_a_date_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        dates.parse(text, NOW)


@given(st.text(st.sampled_from("0123456789-/.: +@TZapmjunhd"), max_size=22))
def test_any_text_is_a_span_or_an_explained_refusal(text):
    try:
        span = dates.parse(text, NOW)
    except ValueError as error:
        assert repr(text.strip()) in str(error) or repr(text) in str(error) or "write it" in str(error)
    else:
        assert span.begin < span.end and dates.shown(span.begin)


@given(st.integers(0, 10**8))
def test_seconds_since_1970_are_not_taken_for_a_grid_engine_date(age):
    seconds = int(NOW.replace(tzinfo=UTC).timestamp()) - age
    assert dates.parse(str(seconds), NOW).begin == seconds


def test_retention_and_counts_as_people_type_them():
    texts = "90", "90d", '"90 Days"', "2 weeks", "18 months", "1.5y", "1,000 days"
    assert [amounts.retention(text) / 86400 for text in texts] == [90, 90, 90, 14, 558, 549, 1000]
    assert amounts.retention("Forever") is None
    assert [amounts.count(text) for text in ("0", "off", "2M", "1,500,000", "50 k")] == [0, 0, 2e6, 1.5e6, 5e4]
    for parse, text in ((amounts.retention, "6m"), (amounts.retention, "90s"), (amounts.retention, "1.000")):
        with pytest.raises(ValueError, match="expected"):
            parse(text)


@pytest.mark.parametrize(
    ("text", "begin", "end"),
    [
        *(
            (text, "2027-01-15 01:00", "2027-01-15 02:00")
            for text in ("01:00-02:00", "1:00 - 2:00", "1am-2am", "1-2am")
        ),
        *(
            (text, "2027-01-15 01:00", "2027-01-15 02:00")
            for text in ("01:00\u201302:00", "01:00 to 02:00", "01:00-02")
        ),
        ("01:00:00-02:00:00", "2027-01-15 01:00", "2027-01-15 02:00"),
        ("01:00-02:00 UTC", "2027-01-15 02:00", "2027-01-15 03:00"),
        ("23:00-01:00", "2027-01-14 23:00", "2027-01-15 01:00"),
        ("yesterday 01:00-02:00", "2027-01-14 01:00", "2027-01-14 02:00"),
        ("2026-03-01 13:00-14:00", "2026-03-01 13:00", "2026-03-01 14:00"),
        ("2026-03-01 01:00 to 02:00", "2026-03-01 01:00", "2026-03-01 02:00"),
        ("2026-03-01 23:00..2026-03-02 01:00", "2026-03-01 23:00", "2026-03-02 01:00"),
        ("2026-03-01 to 2026-03-02", "2026-03-01 00:00", "2026-03-03 00:00"),
        # These are one minute or second, at an offset from UTC.
        ("2026-03-01T01:00-02:00", "2026-03-01 04:00", "2026-03-01 04:01"),
        ("2026-03-01 01:00 -02:00", "2026-03-01 04:00", "2026-03-01 04:01"),
        ("2026-03-01 01:00:00-02:00", "2026-03-01 04:00", "2026-03-01 04:00:01"),
        ("2026-03-01 14:30-05:00", "2026-03-01 20:30", "2026-03-01 20:31"),
    ],
)
def test_two_times_are_a_range_and_an_offset_is_not(text, begin, end):
    span = dates.parse(text, NOW)
    assert (span.begin, span.end) == (at(begin), at(end))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2026-03-01 01:00-02:00", "a range or"),
        ("2026-03-02 to 2026-03-01", "ends before"),
        ("01:00-25:00", "not a time"),
    ],
)
def test_a_doubtful_range_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        dates.parse(text, NOW)


@pytest.mark.parametrize(
    ("text", "begin"),
    [
        ("22:01:38-23:01:38", "2026-12-31 22:01:38"),
        ("11pm", "2026-12-31 23:00"),
        ("23:01-00:01", "2026-12-31 23:01"),
        ("00:03", "2027-01-01 00:03"),
        ("today 23:00", "2027-01-01 23:00"),
        ("2027-01-01 23:00", "2027-01-01 23:00"),
        ("1 hour ago", "2026-12-31 23:01:38"),
    ],
)
def test_a_complaint_read_after_midnight_is_about_the_evening_before(text, begin):
    assert dates.parse_past(text, datetime(2027, 1, 1, 0, 1, 38)).begin == at(begin)
