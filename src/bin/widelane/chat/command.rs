//! Tells a chat's commands from its questions.

use std::path::PathBuf;

#[derive(Clone, Copy)]
pub enum Command {
    Set,
    System,
    Retry,
    Undo,
    Clear,
    Save,
    Load,
    Help,
    Exit,
}

/// Each command's names, its argument, and its help. An argument in brackets can be left out.
const COMMANDS: [(Command, &[&str], &str, &str); 9] = [
    (Command::Set, &["set"], "[NAME VALUE]", "Change a setting, such as temp, or show them all"),
    (Command::System, &["system"], "[TEXT]", "Change the system message, or show it; `default` removes it"),
    (Command::Retry, &["retry", "regen"], "", "Answer the last question again"),
    (Command::Undo, &["undo"], "", "Take back the last question and its answer"),
    (Command::Clear, &["clear", "reset"], "", "Start again, with the same system message"),
    (Command::Save, &["save"], "FILE", "Write the conversation to a file"),
    (Command::Load, &["load"], "FILE", "Go on from a saved conversation, in place of this one"),
    (Command::Help, &["help", "?"], "", "Show this"),
    (Command::Exit, &["exit", "bye", "quit"], "", "Leave, as Ctrl-D does"),
];

pub enum Typed<'a> {
    Nothing,
    Question(&'a str),
    /// With its argument, which may be empty.
    Command(Command, &'a str),
    /// What to tell a user who meant a command.
    Mistake(String),
}

impl<'a> Typed<'a> {
    /// A line is a command if its first word is a slash and a name. So `/etc/hosts` and `/* note */` are text.
    pub fn parse(line: &'a str) -> Self {
        if line.trim().is_empty() {
            return Self::Nothing;
        }
        let Some(after_slash) = line.trim().strip_prefix('/') else { return Self::Question(line) };
        let (name, argument) = first_word(after_slash);
        let is_name = |word: &str| word.chars().all(|letter| letter.is_alphanumeric() || "-_?".contains(letter));
        match name.strip_prefix('/') {
            Some(escaped) if !escaped.is_empty() && is_name(escaped) => Self::Question(after_slash),
            _ if is_name(name) => Self::command(&name.to_lowercase(), argument),
            _ => Self::Question(line),
        }
    }

    fn command(name: &str, argument: &'a str) -> Self {
        let Some(&(command, _, wanted, _)) = COMMANDS.iter().find(|(_, names, ..)| names.contains(&name)) else {
            let known = Vec::from_iter(COMMANDS.map(|(_, names, ..)| format!("/{}", names[0]))).join(" ");
            return Self::Mistake(format!(
                "/{name} is not a command, and was not sent. The commands are {known}; //{name} sends it as text"
            ));
        };
        match (command, first_word(argument)) {
            // This is how ollama's users change the system message.
            (Command::Set, ("system", text)) => Self::Command(Command::System, text),
            (Command::Help, _) => Self::Command(command, argument),
            _ if wanted.starts_with('[') || wanted.is_empty() == argument.is_empty() => {
                Self::Command(command, argument)
            }
            _ => Self::Mistake(format!("nothing was done or sent: the command is `{}`", usage(name, wanted))),
        }
    }
}

fn usage(name: &str, argument: &str) -> String {
    format!("/{name} {argument}").trim_end().to_owned()
}

/// The first word of `text`, and the rest.
pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

pub fn help() -> String {
    let lines = COMMANDS.map(|(_, names, argument, help)| format!("{:19}{help}\n", usage(names[0], argument)));
    lines.concat() + "Ctrl-C stops an answer. End a line with \\ to go on to another. //word sends /word to the model."
}

/// A file's name as a shell would take it: without quotes around it, and with `~` for the home folder.
pub fn path(argument: &str) -> PathBuf {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| argument.strip_prefix(quote)?.strip_suffix(quote));
    let name = unquoted.unwrap_or(argument);
    name.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| name.into())
}
