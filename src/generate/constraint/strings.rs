//! Holding a string that is not written as JSON to its schema. llguidance does this only inside JSON's quotes.

use serde_json::Value;

/// A terminal's body for the text of a string. What it cannot express is left to the check of the finished call.
pub(super) enum StringText {
    /// It holds no marker.
    Plain(String),
    /// It counts characters. Counting them while watching for every marker takes the lexer more states than it allows
    /// itself, so this may hold markers, and its terminal must end at the first closing one.
    Counted(String),
}

impl StringText {
    /// The strings that `schema` allows. `plain` is the terminal for any text with no marker.
    pub fn new(plain: &str, schema: &Value) -> Self {
        let (least, most) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
        let parts = std::iter::once(schema).chain(schema["allOf"].as_array().into_iter().flatten());
        let mut regexes: Vec<_> = parts.filter_map(|part| matching_whole(part["pattern"].as_str()?)).collect();
        regexes.extend(schema["format"].as_str().and_then(format_regex));
        let counts = least > 1 || most.is_some() || regexes.iter().any(|regex| regex.contains('{'));
        if least > 0 || most.is_some() {
            regexes.push(if counts { length_regex(least, most) } else { "(?s:.+)".into() });
        }
        let regexes = regexes.iter().map(|regex| format!("/{}/", llguidance::regex_to_lark(regex, "dw")));
        match counts {
            true => Self::Counted(regexes.collect::<Vec<_>>().join(" & ")),
            false => Self::Plain(regexes.fold(plain.to_owned(), |all, regex| format!("{all} & {regex}"))),
        }
    }
}

/// A string that is too short must not be made up by its closing marker, which starts with `</` or `<|`, nor by the line
/// breaks that some forms put around it.
fn length_regex(least: u64, most: Option<u64>) -> String {
    const INNER: &str = "([^<]|<[^/|])";
    const OUTER: &str = r"([^<\n]|<[^/|])";
    let required = match least {
        0 => String::new(),
        1 => OUTER.into(),
        _ => format!("{OUTER}{INNER}{{{}}}{OUTER}", least - 2),
    };
    format!("{required}(?s:.{{0,{}}})", most.map(|most| most.saturating_sub(least).to_string()).unwrap_or_default())
}

/// For the formats that are left to llguidance. The others have become patterns.
fn format_regex(format: &str) -> Option<String> {
    Some(match format {
        "duration" => {
            let time = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            format!("P([0-9]+W|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({time})?|{time})")
        }
        "hostname" => r"[a-zA-Z0-9]+((\.|-+)[a-zA-Z0-9]+)*".into(),
        "ipv6" => {
            const GROUP: &str = "[0-9a-fA-F]{1,4}";
            let up_to = |count: usize| match count {
                0 => String::new(),
                _ => format!("({GROUP}(:{GROUP}){{0,{}}})?", count - 1),
            };
            let shortened = (0..8).map(|before| format!("|{}::{}", up_to(before), up_to(7 - before)));
            format!("(({GROUP}:){{7}}{GROUP}{})", String::from_iter(shortened))
        }
        "uri" => r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F][0-9a-fA-F])*".into(),
        "email" => r"[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*".into(),
        "ipv4" => {
            r"((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])".into()
        }
        _ => return None,
    })
}

/// A schema's pattern may match anywhere in a string, and a terminal must match all of it. Nothing if the pattern has an
/// anchor that is not at an end of one of its outermost alternatives.
fn matching_whole(pattern: &str) -> Option<String> {
    const ANYTHING: &str = "(?s:.*)";
    let (mut whole, mut depth, mut in_class) = (String::new(), 0usize, false);
    let (mut at_start, mut anchored_end) = (true, false);
    let mut characters = pattern.chars().peekable();
    while let Some(next) = characters.next() {
        if std::mem::take(&mut at_start) {
            if next == '^' {
                continue;
            }
            whole += ANYTHING;
        }
        match next {
            '\\' => whole.extend([next, characters.next()?]),
            '$' if !in_class && depth == 0 && matches!(characters.peek(), None | Some('|')) => anchored_end = true,
            '^' | '$' if !in_class => return None,
            '|' if !in_class && depth == 0 => {
                whole += if std::mem::take(&mut anchored_end) { "" } else { ANYTHING };
                whole.push('|');
                at_start = true;
            }
            _ => {
                match next {
                    '[' | ']' => in_class = next == '[',
                    '(' if !in_class => depth += 1,
                    ')' if !in_class => depth = depth.checked_sub(1)?,
                    _ => {}
                }
                whole.push(next);
            }
        }
    }
    Some(whole + if anchored_end { "" } else { ANYTHING })
}
