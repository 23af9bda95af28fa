//! One pass over a body before it is parsed as JSON.

use std::borrow::Cow;

use axum::http::StatusCode;

use crate::server::error::{ApiError, ApiResult};

/// A value can be written in two bytes, and takes about a hundred once it is parsed. This is enough for a million ids.
const MOST_VALUES: usize = 1 << 20;
/// A list or an object has tables of its own, and so counts as this many values.
const VALUES_IN_A_CONTAINER: usize = 5;
const ESCAPE_LENGTH: usize = r"\uD83D".len();

/// The body without a byte-order mark, and with U+FFFD for each half of a surrogate pair that stands alone. JavaScript
/// makes those when it cuts a string within an emoji. A body of too many values is refused.
pub fn mended(body: &[u8]) -> ApiResult<Cow<'_, [u8]>> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let (mut mended, mut in_string, mut values, mut at) = (Cow::Borrowed(body), false, 0, 0);
    while let Some(&byte) = body.get(at) {
        let mut length = 1;
        match byte {
            b'"' => in_string = !in_string,
            b',' | b':' if !in_string => values += 1,
            b'[' | b'{' if !in_string => values += VALUES_IN_A_CONTAINER,
            b'\\' => match (escaped_unit(body, at), escaped_unit(body, at + ESCAPE_LENGTH)) {
                (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => length = 2 * ESCAPE_LENGTH,
                (Some(0xD800..=0xDFFF), _) => {
                    mended.to_mut()[at..][..ESCAPE_LENGTH].copy_from_slice(br"\uFFFD");
                    length = ESCAPE_LENGTH;
                }
                _ => length = 2,
            },
            _ => {}
        }
        at += length;
    }
    if values > MOST_VALUES {
        let message = format!(
            "the body has more than {MOST_VALUES} JSON values, counting each list or object as five; shorten it"
        );
        return Err(ApiError::new(StatusCode::BAD_REQUEST, message).with_reason("the body has too many JSON values"));
    }
    Ok(mended)
}

/// The UTF-16 unit that a `\uXXXX` at `at` stands for.
fn escaped_unit(body: &[u8], at: usize) -> Option<u32> {
    let digits = body.get(at..at + ESCAPE_LENGTH)?.strip_prefix(br"\u")?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?))
}
