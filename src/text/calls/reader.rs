//! Reading one call, in any form, as it arrives.

use serde_json::Value;

use super::arguments::{Arguments, ObjectReader};
use super::cursor::{Cursor, Halt, Step, require};
use super::tagged::{Layout, TaggedReader};
use super::value::{self, ValueReader};
use super::{Body, CallForm, Grouping, Named, Notation};
use crate::text::FunctionCall;

/// Keys that models write beside a call's name and arguments. Any other may be an argument that a stray brace put
/// outside, so it makes the call malformed.
const IGNORED_KEYS: [&str; 4] = ["id", "type", "index", "tool_call_id"];

/// Where a call may begin. The less reason there is to expect one, the more of its markers it needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// At an opening marker, or straight after another call between the same markers.
    Marked,
    /// At the start of the answer, with no opening marker.
    Start,
    /// After some prose, with no opening marker.
    Prose,
}

#[derive(Clone, Debug)]
enum Stage {
    Opening,
    /// Between the members of the JSON object that holds the name and the arguments.
    Envelope,
    /// Arguments that come before the name, or in quotes, and so can only be typed once they are complete.
    HeldArguments(ValueReader, String),
    Object(ObjectReader),
    Tagged(TaggedReader, Layout),
    Closing,
}

#[derive(Clone, Debug)]
pub struct CallReader {
    form: &'static CallForm,
    place: Place,
    stage: Stage,
    /// The body that the model turned out to write, if it is not a JSON object.
    named: Option<&'static Named>,
    /// The tool's place in the list.
    tool: Option<usize>,
    arguments: Option<Arguments>,
    /// The text of held arguments, until the tool is known.
    untyped: Option<String>,
    /// Whether the JSON object has had a member with no arguments in it.
    has_other_keys: bool,
}

pub(crate) fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

fn is_name_char(next: char) -> bool {
    next.is_ascii_alphanumeric() || next == '_' || next == '-'
}

impl CallForm {
    /// The place of a call that may begin at `cursor`, or nothing if it is plain that none does.
    pub(in crate::text) fn may_begin(&self, cursor: Cursor, unmarked: Option<Place>) -> Step<Option<Place>> {
        if cursor.sees_any(&[self.open, self.other_open])? {
            return Ok(Some(Place::Marked));
        }
        let Some(place) = unmarked else { return Ok(None) };
        let possible = match &self.body {
            _ if place == Place::Marked => true,
            Body::Object { .. } if place == Place::Start => cursor.sees_any(&["{", "["])?,
            // In prose, only the closing marker tells a call from JSON that the model merely shows.
            Body::Object { .. } => !self.close.is_empty() && self.grouping == Grouping::Apart && cursor.sees("{")?,
            Body::Named(_) if self.grouping == Grouping::List => cursor.sees("[")?,
            Body::Named(Named { before_name: "", .. }) => !cursor.text[..cursor.at].ends_with(is_name_char),
            Body::Named(named) => cursor.sees(named.before_name)?,
        };
        Ok(possible.then_some(place))
    }
}

impl CallReader {
    pub fn new(form: &'static CallForm, place: Place) -> Self {
        let stage = Stage::Opening;
        Self { form, place, stage, named: None, tool: None, arguments: None, untyped: None, has_other_keys: false }
    }

    /// Reads as far as it can. `cursor` is left after the call, or after the last part of it that made sense.
    pub fn read(&mut self, cursor: &mut Cursor, tools: &[Value]) -> Step<FunctionCall> {
        loop {
            let mut ahead = *cursor;
            let complete = self.step(&mut ahead, tools)?;
            *cursor = ahead;
            if complete {
                let name = self.name(tools).ok_or(Halt::Malformed)?.to_owned();
                return Ok(FunctionCall { name, arguments: self.arguments.take().unwrap_or_default().json + "}" });
            }
        }
    }

    pub fn name<'a>(&self, tools: &'a [Value]) -> Option<&'a str> {
        self.tool.map(|tool| name_of(&tools[tool]))
    }

    /// The arguments so far, unless it is still in doubt whether the model means a call at all.
    pub fn arguments_so_far(&self) -> Option<&str> {
        self.arguments.as_ref().filter(|_| !self.needs_closing_marker()).map(|arguments| arguments.json.as_str())
    }

    /// The markers that may stand between this call and the next, or after the last, apart from the form's `close`.
    pub fn trailing_markers(&self) -> [&'static str; 4] {
        match self.named {
            Some(named) if self.form.grouping != Grouping::List => [named.end, "", "", ""],
            _ => [",", ";", "]", "}"],
        }
    }

    /// Whether only its closing marker can show that this is a call, since it has no other that prose would not hold.
    fn needs_closing_marker(&self) -> bool {
        let has_own_markers = match self.named {
            // A list of calls is a sure sign only as the whole answer, since prose may show code.
            Some(Named { arguments: Notation::Python, .. }) if self.place == Place::Start => true,
            Some(named) => !named.end.is_empty() || matches!(named.arguments, Notation::Tagged(_)),
            None => self.form.grouping == Grouping::List,
        };
        self.place != Place::Marked && !self.form.close.is_empty() && !has_own_markers
    }

    fn step(&mut self, cursor: &mut Cursor, tools: &[Value]) -> Step<bool> {
        let schema = self.tool.map_or(&Value::Null, |tool| &tools[tool]["function"]["parameters"]);
        match &mut self.stage {
            Stage::Opening => self.stage = self.read_opening(cursor, tools)?,
            Stage::Envelope => self.stage = self.read_member(cursor, tools, schema)?,
            Stage::HeldArguments(reader, json) => {
                if reader.step(cursor, json)? {
                    self.untyped = Some(serde_json::from_str(json).unwrap_or_else(|_| std::mem::take(json)));
                    self.stage = Stage::Envelope;
                }
            }
            Stage::Object(reader) => {
                if reader.step(cursor, schema, self.arguments.get_or_insert_default())? {
                    self.stage = if self.named.is_some() { Stage::Closing } else { Stage::Envelope };
                }
            }
            Stage::Tagged(reader, layout) => {
                // Tagged arguments end only where the call does.
                return reader.step(cursor, *layout, schema, self.arguments.get_or_insert_default());
            }
            Stage::Closing => return self.read_closing(cursor).map(|()| true),
        }
        Ok(false)
    }

    fn read_opening(&mut self, cursor: &mut Cursor, tools: &[Value]) -> Step<Stage> {
        let marked = cursor.eat_doubled(self.form.open)? || cursor.eat_doubled(self.form.other_open)?;
        cursor.skip_space()?;
        let mut object = *cursor;
        object.eat_doubled("[")?;
        object.skip_space()?;
        if object.eat("{")? {
            *cursor = object;
            return Ok(Stage::Envelope);
        }
        for form in self.form.with_relatives().take(if marked { usize::MAX } else { 1 }) {
            let Body::Named(named) = &form.body else { continue };
            let mut ahead = if form.grouping == Grouping::List { object } else { *cursor };
            match self.read_head(form, named, &mut ahead, tools) {
                Err(Halt::Malformed) => {}
                Err(Halt::NeedsMore) => return Err(Halt::NeedsMore),
                Ok((tool, stage)) => {
                    (*cursor, self.named, self.tool) = (ahead, Some(named), Some(tool));
                    return Ok(stage);
                }
            }
        }
        Err(Halt::Malformed)
    }

    /// Reads all that comes before the first argument, and returns the tool and the reader of its arguments.
    fn read_head(
        &self,
        form: &'static CallForm,
        named: &'static Named,
        cursor: &mut Cursor,
        tools: &[Value],
    ) -> Step<(usize, Stage)> {
        require(named.before_name.is_empty() || cursor.eat_doubled(named.before_name)?)?;
        cursor.skip_space()?;
        let tool = read_name(cursor, tools)?;
        // Where arguments follow the name directly, their reader must see whether they start on a new line.
        if !named.after_name.is_empty() {
            cursor.skip_space()?;
        }
        if cursor.eat_doubled(named.before_id)? {
            cursor.take_while(is_name_char)?;
        }
        let separated = named.after_name.is_empty() || cursor.eat_doubled(named.after_name)?;
        require(separated || self.place == Place::Marked)?;
        let Notation::Tagged(tags) = &named.arguments else {
            return Ok((tool, Stage::Object(ObjectReader::open(cursor, &named.arguments)?)));
        };
        let mut ahead = cursor.after_space()?;
        if !named.before_name.is_empty()
            && ahead.eat(&[named.before_name, name_of(&tools[tool]), named.after_name].concat())?
        {
            // The whole opening tag was written twice.
            *cursor = ahead;
        }
        // A tool's name alone is only a word.
        let next = cursor.after_space()?;
        require(self.place == Place::Marked || next.sees_any(&[tags.key_open, named.end, form.close])?)?;
        Ok((tool, Stage::Tagged(TaggedReader::BetweenValues, Layout { form, named, tags })))
    }

    /// Reads one key of the call's JSON object, or the object's end.
    fn read_member(&mut self, cursor: &mut Cursor, tools: &[Value], schema: &Value) -> Step<Stage> {
        let has_arguments = self.arguments.is_some() || self.untyped.is_some();
        cursor.skip_space()?;
        let after_comma = cursor.eat(",")?;
        cursor.skip_space()?;
        // A missing last brace has one reading only if there is no inner object that it could have closed.
        let flat = || self.arguments.as_ref().is_some_and(|arguments| !arguments.json[1..].contains('{'));
        if cursor.eat("}")? || (self.place == Place::Marked && cursor.sees(self.form.close)? && flat()) {
            require(self.tool.is_some() && (has_arguments || !self.has_other_keys))?;
            if let Some(text) = self.untyped.take() {
                self.arguments = Some(Arguments::read_whole(&text, schema)?);
            }
            return Ok(Stage::Closing);
        }
        require(after_comma == (has_arguments || self.tool.is_some() || self.has_other_keys))?;
        require(cursor.sees_any(&["\"", "'"])?)?;
        let key = value::read_key(cursor)?;
        cursor.skip_space()?;
        match key.as_str() {
            "name" if self.tool.is_none() => {
                let name = value::read_short_string(cursor)?.ok_or(Halt::Malformed)?;
                self.tool = Some(tools.iter().position(|tool| name_of(tool) == name).ok_or(Halt::Malformed)?);
            }
            "arguments" | "parameters" if !has_arguments => {
                return Ok(match self.tool.is_some() && cursor.sees("{")? {
                    true => Stage::Object(ObjectReader::open(cursor, &Notation::Json)?),
                    false => Stage::HeldArguments(ValueReader::default(), String::new()),
                });
            }
            key => {
                require(IGNORED_KEYS.contains(&key))?;
                if value::read_short_string(cursor)?.is_none() {
                    cursor.take_while(|next| next.is_ascii_alphanumeric())?;
                }
                self.has_other_keys = true;
            }
        }
        Ok(Stage::Envelope)
    }

    /// Checks that what follows a closing brace shows it to be the real end of the arguments.
    fn read_closing(&self, cursor: &mut Cursor) -> Step {
        cursor.take_while(|next| next == '}' || next.is_whitespace())?;
        if let Some(Named { arguments: Notation::Python, .. }) = self.named {
            return self.read_after_python(*cursor);
        }
        let end = self.named.map_or("", |named| named.end);
        if cursor.sees_any(&[end, self.form.close])? {
            return Ok(());
        }
        require(!self.needs_closing_marker())?;
        if cursor.sees(self.form.open)? {
            return Ok(());
        }
        let mut ahead = *cursor;
        match (ahead.peek()?, self.named.map(|named| &named.arguments)) {
            (None, _) => Ok(()),
            // One quote too few turns Gemma's strings inside out, and what is left over then looks like prose.
            (_, Some(Notation::Gemma)) => Err(Halt::Malformed),
            (Some(','), None) => {
                ahead.expect(",")?;
                require(ahead.after_space()?.sees_any(&["{", "]"])?)
            }
            (Some(']'), None) => Ok(()),
            (Some(next), _) => require(!",:\"']".contains(next)),
        }
    }

    /// Checks that the list ends here, or goes on with another call.
    fn read_after_python(&self, mut cursor: Cursor) -> Step {
        if cursor.eat(",")? {
            cursor.skip_space()?;
            cursor.take_while(|next| is_name_char(next) || next == '.')?;
            return require(cursor.sees_any(&["(", "]"])?);
        }
        let has_bracket = cursor.eat_doubled("]")?;
        let (next, is_marked) = (cursor.after_space()?, self.place == Place::Marked);
        require(
            next.sees(self.form.close)?
                || !self.needs_closing_marker() && (next.peek()?.is_none() || has_bracket && is_marked),
        )
    }
}

/// Reads the longest name of a tool that comes next.
fn read_name(cursor: &mut Cursor, tools: &[Value]) -> Step<usize> {
    let mut found: Option<(usize, &str)> = None;
    for (index, name) in tools.iter().map(name_of).enumerate() {
        if cursor.sees(name)? && found.is_none_or(|(_, other)| other.len() < name.len()) {
            found = Some((index, name));
        }
    }
    let (index, name) = found.ok_or(Halt::Malformed)?;
    cursor.at += name.len();
    require(!cursor.peek()?.is_some_and(is_name_char)).map(|()| index)
}
