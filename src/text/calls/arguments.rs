//! A call's arguments as they are gathered, and the reader of those that are written as an object.

use std::collections::HashSet;

use serde_json::Value;

use super::cursor::{Cursor, Step, require};
use super::kinds::Kinds;
use super::value::{self, ValueReader};
use super::{GEMMA_QUOTE, Notation};

/// The text of a JSON object, without its closing brace. It only grows, so that it can be sent as it is read.
#[derive(Clone, Debug)]
pub(super) struct Arguments {
    pub json: String,
    keys: HashSet<String>,
}

impl Default for Arguments {
    fn default() -> Self {
        Self { json: "{".into(), keys: HashSet::new() }
    }
}

impl Arguments {
    /// Reads the whole text of an object, and gives its values the types of `parameters`.
    pub fn read_whole(text: &str, parameters: &Value) -> Step<Self> {
        let (mut cursor, mut arguments) = (Cursor::whole(text.trim()), Self::default());
        let mut reader = ObjectReader::open(&mut cursor, &Notation::Json)?;
        while !reader.step(&mut cursor, parameters, &mut arguments)? {}
        require(cursor.rest().is_empty()).map(|()| arguments)
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains(key)
    }

    /// Starts an argument. A key that comes twice has two readings.
    pub fn begin(&mut self, key: String) -> Step {
        require(!self.has(&key))?;
        value::begin_item(Some(&key), &mut self.json);
        self.keys.insert(key);
        Ok(())
    }
}

/// Reads `{key: value, ...}`, in JSON or in Gemma's notation, or Python's `(key=value, ...)`.
#[derive(Clone, Debug)]
pub(super) struct ObjectReader {
    in_python: bool,
    next: Next,
}

#[derive(Clone, Debug)]
enum Next {
    Key,
    BeforeValue(Kinds),
    /// A value that is written out as it is read.
    Value(ValueReader),
    /// A value of a type that the schema does not allow. It is held, in case it is the right value, wrongly quoted.
    Mistyped(ValueReader, String, Kinds),
    Comma,
}

impl ObjectReader {
    pub fn open(cursor: &mut Cursor, notation: &Notation) -> Step<Self> {
        let in_python = *notation == Notation::Python;
        cursor.skip_space()?;
        cursor.expect(if in_python { "(" } else { "{" }).map(|()| Self { in_python, next: Next::Key })
    }

    /// Takes one step, and tells whether the object is complete.
    pub fn step(&mut self, cursor: &mut Cursor, parameters: &Value, arguments: &mut Arguments) -> Step<bool> {
        match &mut self.next {
            next @ (Next::Key | Next::Comma) => {
                cursor.skip_space()?;
                if cursor.eat(if self.in_python { ")" } else { "}" })? {
                    return Ok(true);
                }
                *next = if matches!(next, Next::Comma) {
                    cursor.expect(",").map(|()| Next::Key)?
                } else {
                    let key = if self.in_python { value::read_keyword(cursor) } else { value::read_key(cursor) }?;
                    let kinds = Kinds::of(parameters, &key);
                    arguments.begin(key).map(|()| Next::BeforeValue(kinds))?
                };
            }
            Next::BeforeValue(kinds) => self.next = Next::begin_value(kinds, cursor, arguments)?,
            Next::Value(reader) => {
                if reader.step(cursor, &mut arguments.json)? {
                    self.next = Next::Comma;
                }
            }
            Next::Mistyped(reader, json, kinds) => {
                if reader.step(cursor, json)? {
                    arguments.json += &retyped(std::mem::take(json), kinds);
                    self.next = Next::Comma;
                }
            }
        }
        Ok(false)
    }
}

impl Next {
    fn begin_value(kinds: &Kinds, cursor: &mut Cursor, arguments: &mut Arguments) -> Step<Self> {
        let ahead = cursor.after_space()?;
        let is_string = ahead.sees_any(&["\"", "'", GEMMA_QUOTE])?;
        if !is_string
            && kinds.prefer_string()
            && let Some(text) = read_unopened_string(cursor)?
        {
            arguments.json += &value::quoted(text);
            return Ok(Self::Comma);
        }
        let keeps_its_type = if is_string { kinds.allow_string() } else { ahead.sees_any(&["{", "["])? };
        Ok(match keeps_its_type {
            true => Self::Value(ValueReader::default()),
            false => Self::Mistyped(ValueReader::default(), String::new(), kinds.clone()),
        })
    }
}

/// Gemma often leaves out a string's opening quote and writes its closing one.
fn read_unopened_string<'a>(cursor: &mut Cursor<'a>) -> Step<Option<&'a str>> {
    let mut ahead = *cursor;
    let text = ahead.take_while(|next| !"<{}[]".contains(next))?;
    // After a colon, the quote may instead belong to a later argument.
    let has_later_key = text.split_once(',').is_some_and(|(_, later)| later.contains(':'));
    let closed = !text.starts_with(char::is_whitespace) && !has_later_key && ahead.eat(GEMMA_QUOTE)?;
    if closed {
        *cursor = ahead;
    }
    Ok(closed.then_some(text))
}

/// Takes the quotes off `"3"` where a number is wanted, and puts them on `3` where a string is.
fn retyped(json: String, kinds: &Kinds) -> String {
    if kinds.allow(&json) || json == "null" {
        return json;
    }
    let other = match serde_json::from_str::<String>(&json) {
        Ok(text) => value::read_whole(&text),
        Err(_) => Some(value::quoted(&json)),
    };
    other.filter(|other| kinds.allow(other)).unwrap_or(json)
}
