//! Reading one value as it arrives, and writing it out as compact JSON with the model's own digits.
//!
//! Beside JSON it takes what models write in its place and has only one reading: Gemma's quotes and bare keys, Python's
//! single quotes, `True`, `False` and `None`, a trailing comma, and a raw line break in a string.

use serde_json::Value;

use super::GEMMA_QUOTE;
use super::cursor::{Cursor, Halt, REACH, Step, require};

/// Below the 128 levels that serde_json reads, so that a Rust client can parse any arguments that it is given.
const DEEPEST_VALUE: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Next {
    #[default]
    Value,
    /// An element or a key, or the end of the innermost container.
    Item,
    Comma,
    /// More of a string, which this quote ends.
    String(&'static str),
}

#[derive(Clone, Debug, Default)]
pub(super) struct ValueReader {
    /// The closing bracket of each container that is open.
    closers: Vec<&'static str>,
    next: Next,
}

impl ValueReader {
    /// Takes one step, and tells whether the value is complete. A step that fails writes nothing.
    pub fn step(&mut self, cursor: &mut Cursor, json: &mut String) -> Step<bool> {
        match (self.next, self.closers.last().copied()) {
            (Next::String(quote), _) => {
                if read_in_string(cursor, quote, json)? {
                    json.push('"');
                    self.next = Next::Comma;
                }
            }
            (Next::Item | Next::Comma, Some(closer)) => self.read_in_container(closer, cursor, json)?,
            _ => self.begin_value(cursor, json)?,
        }
        Ok(self.next == Next::Comma && self.closers.is_empty())
    }

    fn read_in_container(&mut self, closer: &str, cursor: &mut Cursor, json: &mut String) -> Step {
        cursor.skip_space()?;
        if cursor.eat(closer)? {
            json.push_str(closer);
            self.closers.pop();
            self.next = Next::Comma;
        } else if self.next == Next::Comma {
            cursor.expect(",")?;
            self.next = Next::Item;
        } else {
            let key = (closer == "}").then(|| read_key(cursor)).transpose()?;
            begin_item(key.as_deref(), json);
            self.next = Next::Value;
        }
        Ok(())
    }

    fn begin_value(&mut self, cursor: &mut Cursor, json: &mut String) -> Step {
        cursor.skip_space()?;
        if let Some(quote) = eat_quote(cursor)? {
            json.push('"');
            self.next = Next::String(quote);
            return Ok(());
        }
        for (opener, closer) in [("{", "}"), ("[", "]")] {
            if cursor.eat(opener)? {
                require(self.closers.len() < DEEPEST_VALUE)?;
                json.push_str(opener);
                self.closers.push(closer);
                self.next = Next::Item;
                return Ok(());
            }
        }
        json.push_str(read_scalar(cursor)?);
        self.next = Next::Comma;
        Ok(())
    }
}

/// `text` as compact JSON, if it is one value and nothing else.
pub(super) fn read_whole(text: &str) -> Option<String> {
    let (mut cursor, mut reader, mut json) = (Cursor::whole(text.trim()), ValueReader::default(), String::new());
    while !reader.step(&mut cursor, &mut json).ok()? {}
    cursor.rest().is_empty().then_some(json)
}

/// Writes the comma that the container needs, if any, and the key of an object's member.
pub(super) fn begin_item(key: Option<&str>, json: &mut String) {
    if !json.ends_with(['[', '{']) {
        json.push(',');
    }
    if let Some(key) = key {
        json.push_str(&quoted(key));
        json.push(':');
    }
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Writes `text` as a part of a JSON string.
pub(super) fn escape(text: &str, json: &mut String) {
    let quoted = quoted(text);
    json.push_str(&quoted[1..quoted.len() - 1]);
}

/// Reads a key, quoted or bare, and its colon.
pub(super) fn read_key(cursor: &mut Cursor) -> Step<String> {
    read_key_before(":", cursor, is_bare_key_char)
}

/// Reads the name of one of Python's keyword arguments, and its equals sign.
pub(super) fn read_keyword(cursor: &mut Cursor) -> Step<String> {
    read_key_before("=", cursor, is_keyword_char)
}

fn read_key_before(separator: &str, cursor: &mut Cursor, belongs: fn(char) -> bool) -> Step<String> {
    let key = match read_short_string(cursor)? {
        Some(key) => key,
        None => {
            let bare = cursor.take_while(belongs)?.trim_end();
            require(!bare.is_empty())?;
            bare.to_owned()
        }
    };
    cursor.skip_space()?;
    cursor.expect(separator)?;
    Ok(key)
}

pub(super) fn is_keyword_char(next: char) -> bool {
    is_bare_key_char(next) && !"=()".contains(next)
}

pub(super) fn is_bare_key_char(next: char) -> bool {
    !next.is_control() && !":,{}[]<>\"'".contains(next)
}

/// Reads a string of up to [`REACH`] bytes in one step, if a string comes next.
pub(super) fn read_short_string(cursor: &mut Cursor) -> Step<Option<String>> {
    let Some(quote) = eat_quote(cursor)? else { return Ok(None) };
    let (start, mut json) = (cursor.at, String::from('"'));
    while !read_in_string(cursor, quote, &mut json)? {
        require(cursor.at - start <= REACH)?;
    }
    json.push('"');
    serde_json::from_str(&json).map_err(|_| Halt::Malformed)
}

fn eat_quote(cursor: &mut Cursor) -> Step<Option<&'static str>> {
    for quote in ["\"", "'", GEMMA_QUOTE] {
        if cursor.eat(quote)? {
            return Ok(Some(quote));
        }
    }
    Ok(None)
}

/// Reads some of a string, and tells whether that was its closing quote.
fn read_in_string(cursor: &mut Cursor, quote: &str, json: &mut String) -> Step<bool> {
    let plain = cursor.take_until(&['"', '\'', '<', '\\']);
    if !plain.is_empty() {
        escape(plain, json);
        return Ok(false);
    }
    if cursor.eat(quote)? {
        return Ok(true);
    }
    // Gemma sometimes opens a string with one kind of quote and closes it with its own, so where it ends is unclear.
    require(quote != "'" || !cursor.sees(GEMMA_QUOTE)?)?;
    let next = match cursor.next_char()? {
        '\\' if quote != GEMMA_QUOTE => read_escape(cursor)?,
        next => next,
    };
    escape(next.encode_utf8(&mut [0; 4]), json);
    Ok(false)
}

/// Reads what follows a backslash.
fn read_escape(cursor: &mut Cursor) -> Step<char> {
    let code_unit = |cursor: &mut Cursor| -> Step<u16> {
        (0..4).try_fold(0, |unit, _| Ok(unit << 4 | cursor.next_char()?.to_digit(16).ok_or(Halt::Malformed)? as u16))
    };
    Ok(match cursor.next_char()? {
        same @ ('"' | '\'' | '\\' | '/') => same,
        'b' => '\u{8}',
        'f' => '\u{c}',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'u' => {
            let mut units = vec![code_unit(cursor)?];
            if (0xD800..0xDC00).contains(&units[0]) {
                cursor.expect("\\u")?;
                units.push(code_unit(cursor)?);
            }
            char::decode_utf16(units).next().and_then(Result::ok).ok_or(Halt::Malformed)?
        }
        _ => return Err(Halt::Malformed),
    })
}

fn read_scalar<'a>(cursor: &mut Cursor<'a>) -> Step<&'a str> {
    match cursor.take_while(|next| next.is_ascii_alphanumeric() || "+-.".contains(next))? {
        "true" | "True" => Ok("true"),
        "false" | "False" => Ok("false"),
        "null" | "None" => Ok("null"),
        // Skipping a value checks its syntax without making it fit a machine's number.
        number if serde_json::from_str::<serde::de::IgnoredAny>(number).is_ok() => Ok(number),
        _ => Err(Halt::Malformed),
    }
}
