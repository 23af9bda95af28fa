//! Reading arguments that stand between tags, unquoted.
//!
//! Nothing in such a value is escaped, so a tag inside it may be text, or may mean that the model forgot to close the
//! value. It is taken for the first where the form could not put it, for the second where the rest of the call then
//! falls into place, and makes the call malformed where it could be either.

use serde_json::Value;

use super::arguments::Arguments;
use super::cursor::{Cursor, Halt, Input, Step, require};
use super::kinds::Kinds;
use super::value::{self, ValueReader};
use super::{CallForm, Named, Tags};

/// A value of more bytes than this is not `null`, `true` or the like, so it can be sent on as a string.
const LONGEST_WORD: usize = 32;

/// The markers of one call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub form: &'static CallForm,
    pub named: &'static Named,
    pub tags: &'static Tags,
}

impl Layout {
    /// Reads all that comes before a value, if a key comes next. `on_new_line` is whether the model puts each tag on a
    /// line of its own.
    fn read_key(self, cursor: &mut Cursor, on_new_line: bool) -> Step<Option<String>> {
        let Tags { key_open, key_close, value_open, .. } = *self.tags;
        if !cursor.eat_doubled(key_open)? && !self.sees_unopened_key(*cursor)? {
            return Ok(None);
        }
        let key = cursor.take_while(is_key_char)?.trim();
        let closed = if value_open.is_empty() { cursor.eat(key_close)? } else { cursor.eat_doubled(key_close)? };
        let mut ahead = cursor.after_space()?;
        if ahead.eat(value_open)? {
            ahead.eat(value_open)?;
            *cursor = ahead;
        } else if !value_open.is_empty() {
            // With no opening tag, any more white space could belong to the value or to the form.
            cursor.expect(if on_new_line { "\n" } else { "" })?;
            require(closed && ahead.at == cursor.at)?;
        } else {
            require(closed)?;
        }
        require(!key.is_empty()).map(|()| Some(key.to_owned()))
    }

    /// GLM often leaves out the tag that opens a key, and writes the one that closes it.
    fn sees_unopened_key(self, mut cursor: Cursor) -> Step<bool> {
        let closes_with_a_tag = self.tags.key_close.starts_with('<');
        Ok(closes_with_a_tag && !cursor.take_while(is_key_char)?.is_empty() && cursor.sees(self.tags.key_close)?)
    }

    fn sees_end(self, cursor: Cursor) -> Step<bool> {
        cursor.sees_any(&[self.named.end, self.form.close])
    }

    fn sees_new_call(self, cursor: Cursor) -> Step<bool> {
        cursor.sees_any(&[self.form.open, self.named.before_name])
    }

    /// Whether the call's closing markers come next, with only another call or the end of the text after them.
    fn sees_last_end(self, mut cursor: Cursor, unless_cut: bool) -> Step<bool> {
        for marker in [self.named.end, self.form.close] {
            cursor.eat(marker)?;
            cursor.skip_space()?;
        }
        Ok(self.sees_new_call(cursor)? || (cursor.peek()?.is_none() && !(unless_cut && cursor.input == Input::Cut)))
    }
}

fn is_key_char(next: char) -> bool {
    !next.is_control() && !"<>\"".contains(next)
}

#[derive(Clone, Debug)]
pub(super) enum TaggedReader {
    BetweenValues,
    Text(TextValue),
    /// An array or an object, which is read as JSON, so that tags in its strings are only text.
    Container(ValueReader),
    AfterContainer,
}

impl TaggedReader {
    /// Takes one step, and tells whether the arguments are complete.
    pub fn step(
        &mut self,
        cursor: &mut Cursor,
        layout: Layout,
        schema: &Value,
        arguments: &mut Arguments,
    ) -> Step<bool> {
        match self {
            Self::BetweenValues => {
                let on_new_line = cursor.skip_space()?.contains('\n');
                if let Some(key) = layout.read_key(cursor, on_new_line)? {
                    *self = Self::begin_value(key, on_new_line, cursor, layout, schema, arguments)?;
                } else if !cursor.eat(layout.tags.value_close)? {
                    let ended = cursor.peek()?.is_none() && cursor.input == Input::Ended;
                    return require(ended || layout.sees_end(*cursor)? || cursor.sees(layout.form.open)?)
                        .map(|()| true);
                }
            }
            Self::Text(value) => {
                if value.step(cursor, layout, schema, arguments)? {
                    *self = Self::BetweenValues;
                }
            }
            Self::Container(reader) => {
                if reader.step(cursor, &mut arguments.json)? {
                    *self = Self::AfterContainer;
                }
            }
            Self::AfterContainer => {
                cursor.skip_space()?;
                cursor.eat(layout.tags.value_close)?;
                *self = Self::BetweenValues;
            }
        }
        Ok(false)
    }

    fn begin_value(
        key: String,
        on_new_line: bool,
        cursor: &mut Cursor,
        layout: Layout,
        schema: &Value,
        arguments: &mut Arguments,
    ) -> Step<Self> {
        if layout.tags.value_open.is_empty() {
            let mut ahead = cursor.after_space()?;
            if ahead.eat(&[layout.tags.key_open, &key, layout.tags.key_close].concat())? {
                // The whole opening tag was written twice.
                *cursor = ahead;
            }
        }
        // A second bracket on the tag would otherwise start the value.
        require(!(layout.tags.padded && cursor.sees(">\n")?))?;
        let padded = layout.tags.padded && cursor.eat("\n")?;
        let kinds = Kinds::of(schema, &key);
        let is_container = !kinds.allow_string() && cursor.after_space()?.sees_any(&["{", "["])?;
        arguments.begin(key)?;
        Ok(match is_container {
            true => Self::Container(ValueReader::default()),
            false => {
                Self::Text(TextValue { kinds, start: cursor.at, sent: None, padded, on_new_line, quotes_a_call: false })
            }
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct TextValue {
    kinds: Kinds,
    start: usize,
    /// How far the value has been written out, once it is sure to be a string.
    sent: Option<usize>,
    /// Whether the value began on a line of its own, as the tag that ends it then should.
    padded: bool,
    /// Whether its key began on a new line, as the tag after it then should.
    on_new_line: bool,
    /// Whether the value has held the opening of a call, so that other tags in it may well be text too.
    quotes_a_call: bool,
}

impl TextValue {
    /// Takes one step, and tells whether the value is complete.
    fn step(&mut self, cursor: &mut Cursor, layout: Layout, schema: &Value, arguments: &mut Arguments) -> Step<bool> {
        if !cursor.take_until(&['<']).is_empty() {
            self.send(&cursor.text[..cursor.at], &mut arguments.json);
            return Ok(false);
        }
        let before = &cursor.text[..cursor.at];
        let so_far = &before[self.start..];
        let in_place = !self.padded || before.ends_with('\n');

        let mut ahead = *cursor;
        if ahead.eat(layout.tags.value_close)? {
            let next = ahead.after_space()?;
            if in_place || next.sees(layout.tags.key_open)? || layout.sees_end(next)? {
                require(!self.quotes_a_call || !layout.sees_end(next)? || layout.sees_last_end(next, false)?)?;
                self.finish(before, layout.tags.padded, &mut arguments.json)?;
                *cursor = ahead;
                return Ok(true);
            }
        } else if in_place && self.was_left_open(*cursor, layout, schema, arguments)? {
            // The form's own line break and one that ends the value cannot be told apart.
            let lined = self.padded || self.on_new_line;
            let end_is_unclear = self.kinds.allow_string() && lined && so_far.ends_with("\n\n");
            require(!self.quotes_a_call && !end_is_unclear)?;
            self.finish(before, lined, &mut arguments.json)?;
            return Ok(true);
        }
        self.quotes_a_call |= in_place && layout.sees_new_call(*cursor)?;
        cursor.next_char().map(|_| false)
    }

    /// Whether the next argument, or the end of the call, comes where the value's closing tag should.
    fn was_left_open(&self, cursor: Cursor, layout: Layout, schema: &Value, arguments: &Arguments) -> Step<bool> {
        let mut ahead = cursor;
        match layout.read_key(&mut ahead, self.on_new_line) {
            Ok(Some(key)) => {
                let expected = Kinds::of(schema, &key).declared || !self.kinds.allow_string();
                require(expected && !arguments.has(&key)).map(|()| true)
            }
            Ok(None) => Ok(layout.sees_end(cursor)? && layout.sees_last_end(cursor, true)?),
            Err(Halt::Malformed) => Ok(false),
            Err(Halt::NeedsMore) => Err(Halt::NeedsMore),
        }
    }

    /// Writes out what is sure to be a part of a string. `text` is the answer as far as the value has been read.
    fn send(&mut self, text: &str, json: &mut String) {
        let so_far = &text[self.start..];
        if self.sent.is_none() && so_far.len() > LONGEST_WORD {
            let first = so_far.chars().take(LONGEST_WORD).find(|next| !next.is_whitespace());
            let may_be_json = first.is_none_or(|first| first.is_ascii_digit() || "{[\"'-".contains(first));
            if self.kinds.prefer_string() || (self.kinds.allow_string() && !may_be_json) {
                json.push('"');
                self.sent = Some(self.start);
            }
        }
        if let Some(sent) = &mut self.sent {
            let certain = text[*sent..].strip_suffix('\n').unwrap_or(&text[*sent..]);
            value::escape(certain, json);
            *sent += certain.len();
        }
    }

    fn finish(&self, text: &str, drop_line_break: bool, json: &mut String) -> Step {
        let unsent = &text[self.sent.unwrap_or(self.start)..];
        let unsent = unsent.strip_suffix('\n').filter(|_| drop_line_break).unwrap_or(unsent);
        if self.sent.is_some() {
            value::escape(unsent, json);
            json.push('"');
        } else {
            let typed = value::read_whole(unsent).filter(|typed| self.kinds.read_as(unsent, typed));
            // A list or an object that has lost its opening bracket must not pass for a string.
            require(typed.is_some() || self.kinds.allow_string() || !unsent.trim_end().ends_with([']', '}']))?;
            json.push_str(&typed.unwrap_or_else(|| value::quoted(unsent)));
        }
        Ok(())
    }
}
