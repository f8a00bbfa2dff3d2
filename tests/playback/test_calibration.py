import re

import pytest

from tapeduck.proxy.playback.calibration import LenientRecordings, calibrate
from tapeduck.proxy.playback.matching import Matcher
from tests.playback.support import calls, said


def calibrated(recorded, sent):
    recordings = LenientRecordings(calls(recorded), Matcher())
    assert recordings.find(calls(sent)[0])
    return calibrate(recordings.pairs)


@pytest.mark.parametrize(
    ("recorded", "sent", "later"),
    [
        (
            "2026-03-01T12:00:05.123456+00:00",
            "2026-03-01T12:00:09.000071+00:00",
            "2027-11-30T01:02:03.5+01:00",
        ),
        ("2026-03-01T12:00:05.120Z", "2026-03-01T12:00:09.001Z", "2027-01-01T00:00:00.000Z"),
        ("2026-03-01 12:00:05", "2026-03-01 12:07:00", "2026-04-02 01:00:00"),
        (
            "Sunday, March 1, 2026 at 9:05 AM",
            "Sunday, March 1, 2026 at 9:07 AM",
            "Friday, May 15, 2026 at 11:00 PM",
        ),
        ("Sun Mar  1 12:00:05 2026", "Sun Mar  1 12:00:09 2026", "Tue Apr 14 08:00:00 2026"),
        ("Sun, 01 Mar 2026 12:00:05 GMT", "Sun, 01 Mar 2026 12:00:09 GMT", "Mon, 13 Apr 2026 02:00:09 GMT"),
        ("3/1/2026, 9:05:01 AM", "3/1/2026, 9:05:07 AM", "12/24/2026, 10:00:00 PM"),
        ("1772366405.25", "1772366409.5", "1872366409"),
        (
            "0f8fad5b-d9cb-469f-a165-70867728950e",
            "7c9e6679-7425-40de-944b-e07fc1f90ae7",
            "123e4567-e89b-12d3-a456-426614174000",
        ),
        ("req_8f3a9c01", "req_12345678", "req_abcdef12"),
        ("/tmp/tmpab_3x9kq/a.txt", "/tmp/tmpzzq01m2p/a.txt", "/tmp/tmp________/a.txt"),
        ("pid 4312", "pid 977", "pid 5"),
        ("passed in 0.31s", "passed in 0.4s", "passed in 12s"),
    ],
)
def test_a_time_or_id_gets_a_mask_that_holds_later_and_hides_nothing_else(recorded, sent, later):
    def request(value, elsewhere=recorded):
        return said(f"Be brief. Now: {value}; the order says ({elsewhere}).")

    found = calibrated(request(recorded), request(sent))
    assert (found.ignore, len(found.mask), found.unexplained) == ((), 1, [])
    matcher = Matcher(mask=found.mask)
    keys = [
        matcher.meaning(call).key
        for call in calls(request(recorded), request(later), request(recorded, sent))
    ]
    assert keys[0] == keys[1]
    if "Now: " in found.mask[0]:
        assert keys[0] != keys[2]
    assert not re.search(found.mask[0], "Be brief. Refund 120 for A-1234.")


def test_a_field_that_is_all_time_or_id_is_ignored_by_its_own_path():
    def request(run, at, seed):
        return said("Hi", params={"metadata": {"run": run, "at": at, "team": "shop"}, "seed": seed})

    found = calibrated(request("9f86d081884c", 1772366405, 12), request("2c26b46b68ff", 1772366409, 977))
    assert (found.ignore, found.mask, found.unexplained) == (("metadata.run", "metadata.at", "seed"), (), [])


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        (said("Refund 120."), said("Refund 1200.")),
        (said("Order A-1234"), said("Order A-9876")),
        (said("Be polite."), said("Be direct.")),
        (said("Use config2a."), said("Use config2b.")),
        (said("Hi", params={"temperature": 0.2}), said("Hi", params={"temperature": 0.7})),
        (said("Hi", model="gpt-4o-2024-08-06"), said("Hi", model="gpt-4o-2024-11-20")),
    ],
)
def test_a_real_change_gets_no_rule(recorded, sent):
    found = calibrated(recorded, sent)
    assert (found.ignore, found.mask, len(found.unexplained)) == ((), (), 1)


def test_a_real_change_beside_a_time_is_still_reported():
    found = calibrated(said("At 09:15, refund 120."), said("At 09:17, refund 1200."))
    assert (found.mask, len(found.unexplained)) == ((r"(?<=At )\d+:\d+",), 1)
