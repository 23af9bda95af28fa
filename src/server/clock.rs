//! Times as the dialects write them.

use std::time::SystemTime;

const DAY_SECONDS: u64 = 86_400;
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
    let seconds = unix_seconds.min(LATEST);
    // Years are counted from March of the year 0, so that a leap day is the last of its year.
    let days = seconds / DAY_SECONDS + 719_468;
    let days_before = |year: u64| year * 365 + year / 4 - year / 100 + year / 400;
    let year = (days / 366..).find(|&year| days_before(year + 1) > days).unwrap_or_default();
    let day = days - days_before(year);
    // From March on, each five months have 153 days.
    let month = (5 * day + 2) / 153;
    let (year, month, day) = (year + month / 10, (month + 2) % 12 + 1, day - (153 * month + 2) / 5 + 1);
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

#[test]
fn timestamps_are_those_of_the_calendar() {
    let expected = ["1970-01-01T00:00:00Z", "2024-02-29T23:59:59Z", "2100-03-01T00:00:00Z", "9999-12-31T23:59:59Z"];
    assert_eq!([0, 1_709_251_199, 4_107_542_400, u64::MAX].map(timestamp), expected);
}
