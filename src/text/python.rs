//! Python's `str`, `json.dumps` and `strftime`, whose exact output models saw in training.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::MAX_PROMPT_BYTES;

/// The deepest nesting that is printed, which is also the deepest that `serde_json` reads.
pub(super) const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 16;

/// `str(value)`, as `{{ value }}` prints it.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Undefined | ValueKind::String => Ok(value.to_string()),
        _ => Printer::new(false).print(value),
    }
}

/// The `tojson` filter of transformers. Jinja's own would escape HTML and sort keys.
pub(super) fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut printer = Printer::new(true);
    printer.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    printer.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    printer.indent = options.get::<Option<usize>>("indent")?;
    if printer.indent > Some(MAX_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_INDENT}")));
    }
    if let Some(separators) = options.get::<Option<Value>>("separators")? {
        printer.comma = separators.get_item_by_index(0)?.to_string();
        printer.colon = separators.get_item_by_index(1)?.to_string();
    } else if printer.indent.is_some() {
        printer.comma = ",".into();
    }
    options.assert_all_used()?;
    printer.print(value)
}

/// Writes a value as JSON, or as Python's `repr`.
struct Printer {
    json: bool,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    text: String,
}

impl Printer {
    fn new(json: bool) -> Self {
        let (comma, colon) = (", ".into(), ": ".into());
        Self { json, ensure_ascii: false, sort_keys: false, indent: None, comma, colon, text: String::new() }
    }

    fn print(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.text)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_PROMPT_BYTES {
            return Err(invalid("a value is too large or too deeply nested to print".into()));
        }
        let word = |json, python| if self.json { json } else { python };
        match value.kind() {
            ValueKind::None | ValueKind::Undefined => self.text += word("null", "None"),
            ValueKind::Bool if value.is_true() => self.text += word("true", "True"),
            ValueKind::Bool => self.text += word("false", "False"),
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &float(f64::try_from(value.clone())?),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => self.collection(value, depth)?,
            _ => self.string(&value.to_string()),
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.take(MAX_PROMPT_BYTES).collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.text += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, string: &str) {
        let quote = if self.json || (string.contains('\'') && !string.contains('"')) { '"' } else { '\'' };
        self.text.push(quote);
        for character in string.chars() {
            match character {
                '\n' => self.text += "\\n",
                '\r' => self.text += "\\r",
                '\t' => self.text += "\\t",
                '\u{8}' if self.json => self.text += "\\b",
                '\u{c}' if self.json => self.text += "\\f",
                _ if character == quote || character == '\\' => self.text.extend(['\\', character]),
                _ if self.json && (character < ' ' || (self.ensure_ascii && character > '~')) => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        self.text += &format!("\\u{unit:04x}");
                    }
                }
                _ if !self.json && character.is_control() => self.text += &format!("\\x{:02x}", u32::from(character)),
                _ => self.text.push(character),
            }
        }
        self.text.push(quote);
    }
}

/// Rust and Python choose the same digits and the same point to switch to an exponent, but Python pads and signs it.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Formats a Unix time in UTC, with English names.
pub(crate) fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    const WEEKDAYS: &str = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday";
    const MONTHS: &str = "January February March April May June July August September October November December";
    let name = |names: &'static str, index: u64| names.split(' ').nth(index as usize).unwrap_or_default();
    let days = seconds / 86_400;
    let (year, month, day) = calendar_date(days);
    let (weekday, month_name) = (name(WEEKDAYS, days % 7), name(MONTHS, month - 1));

    let mut text = String::new();
    let mut characters = format.chars().peekable();
    while let Some(character) = characters.next() {
        if character != '%' {
            text.push(character);
            continue;
        }
        let width = if characters.next_if_eq(&'-').is_some() { 1 } else { 2 };
        let number = |number: u64| format!("{number:0width$}");
        text += &match characters.next() {
            Some('Y') => number(year),
            Some('y') => number(year % 100),
            Some('m') => number(month),
            Some('d') => number(day),
            Some('H') => number(seconds / 3600 % 24),
            Some('M') => number(seconds / 60 % 60),
            Some('S') => number(seconds % 60),
            Some('A') => weekday.into(),
            Some('a') => weekday[..3].into(),
            Some('B') => month_name.into(),
            Some('b') => month_name[..3].into(),
            Some('%') => "%".into(),
            _ => return Err(invalid(format!("strftime_now does not support the format {format:?}"))),
        };
    }
    Ok(text)
}

/// Year, month and day, from the days since 1 January 1970.
fn calendar_date(mut days: u64) -> (u64, u64, u64) {
    let (mut year, mut month) = (1970_u64, 1);
    loop {
        let length = match month {
            2 => 28 + u64::from(year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn dates_are_those_of_the_calendar() {
        let date = |seconds| strftime("%a %A %d %-d %b %B %m %y %Y %H:%M:%S %%", seconds).unwrap();
        assert_eq!(date(0), "Thu Thursday 01 1 Jan January 01 70 1970 00:00:00 %");
        assert_eq!(date(1_709_251_199), "Thu Thursday 29 29 Feb February 02 24 2024 23:59:59 %");
        assert_eq!(date(4_107_542_400), "Mon Monday 01 1 Mar March 03 00 2100 00:00:00 %");
        assert!(strftime("%Q", 0).is_err());
    }
}
