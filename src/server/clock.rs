//! Times as the dialects write them.

use std::time::SystemTime;

use crate::text::strftime;

/// The last second of the year 9999, past which clients cannot read a date.
const LATEST: u64 = 253_402_300_799;

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

pub fn now() -> u64 {
    unix_seconds(SystemTime::now())
}

/// As in RFC 3339: `2024-02-29T23:59:59Z`.
pub fn timestamp(unix_seconds: u64) -> String {
    strftime("%Y-%m-%dT%H:%M:%SZ", unix_seconds.min(LATEST)).expect("it knows these fields")
}

#[test]
fn timestamps_are_those_of_the_calendar() {
    let expected = ["1970-01-01T00:00:00Z", "2024-02-29T23:59:59Z", "2100-03-01T00:00:00Z", "9999-12-31T23:59:59Z"];
    assert_eq!([0, 1_709_251_199, 4_107_542_400, u64::MAX].map(timestamp), expected);
}
