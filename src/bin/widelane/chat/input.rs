//! What is typed in a chat, with line editing and history.

use std::io::IsTerminal;
use std::path::PathBuf;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::output::{Failure, Outcome};

pub struct Input {
    editor: DefaultEditor,
    history: Option<PathBuf>,
}

fn unreadable(error: ReadlineError) -> Failure {
    Failure::Error(format!("cannot read standard input: {error}"))
}

impl Input {
    pub fn open(history: Option<PathBuf>) -> Outcome<Self> {
        let mut editor = DefaultEditor::new().map_err(unreadable)?;
        if let Some(path) = history.as_ref().filter(|path| path.exists()) {
            editor.load_history(path).map_err(Failure::with_file("read", path))?;
        }
        Ok(Self { editor, history })
    }

    /// Whether the user agrees, which Enter alone does.
    pub fn confirm(&mut self, question: &str) -> Outcome<bool> {
        match self.editor.readline(&format!("{question} [Y/n] ")) {
            Ok(reply) => Ok(["", "y", "yes"].contains(&reply.trim().to_lowercase().as_str())),
            Err(ReadlineError::Interrupted | ReadlineError::Eof) => Ok(false),
            Err(error) => Err(unreadable(error)),
        }
    }

    /// The next question, or nothing at the end of the input.
    pub fn read(&mut self) -> Outcome<Option<String>> {
        let mut question = String::new();
        loop {
            let prompt = match std::io::stdin().is_terminal() {
                true if question.is_empty() => "> ",
                true => ". ",
                false => "",
            };
            match self.editor.readline(prompt) {
                Ok(line) => match line.strip_suffix('\\') {
                    Some(start) => question = question + start + "\n",
                    None => break question += &line,
                },
                Err(ReadlineError::Interrupted) => question.clear(),
                Err(ReadlineError::Eof) if question.is_empty() => return Ok(None),
                Err(ReadlineError::Eof) => break,
                Err(error) => return Err(unreadable(error)),
            }
        }
        self.editor.add_history_entry(&question).map_err(unreadable)?;
        if let Some(path) = &self.history
            && let Err(error) = self.editor.append_history(path)
        {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
        Ok(Some(question))
    }
}
