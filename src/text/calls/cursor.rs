//! A place in text that is still arriving.
//!
//! The readers work in steps. A step takes a copy of the cursor, and the copy is kept only if the step succeeds, so a
//! step that runs out of text is simply tried again later. No step looks further ahead than a few times [`REACH`], which
//! keeps reading linear in the length of the answer.

/// The longest key, number or run of white space inside a call, in bytes.
pub(super) const REACH: usize = 1024;

/// Whether more text may come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    Open,
    /// The model ended its answer here.
    Ended,
    /// The answer stops here, though the model may have meant to go on.
    Cut,
}

/// Why a step was not taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    NeedsMore,
    Malformed,
}

pub type Step<T = ()> = Result<T, Halt>;

/// Fails the step unless `well_formed`.
pub(super) fn require(well_formed: bool) -> Step {
    if well_formed { Ok(()) } else { Err(Halt::Malformed) }
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a str,
    pub at: usize,
    pub input: Input,
}

impl<'a> Cursor<'a> {
    /// A cursor at the start of a text that is all there.
    pub fn whole(text: &'a str) -> Self {
        Self { text, at: 0, input: Input::Ended }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    /// The next character, or nothing at the end of the answer.
    pub fn peek(&self) -> Step<Option<char>> {
        match self.rest().chars().next() {
            None if self.input == Input::Open => Err(Halt::NeedsMore),
            next => Ok(next),
        }
    }

    pub fn next_char(&mut self) -> Step<char> {
        let next = self.peek()?.ok_or(Halt::Malformed)?;
        self.at += next.len_utf8();
        Ok(next)
    }

    /// Whether `marker` comes next. An empty marker never does.
    pub fn sees(&self, marker: &str) -> Step<bool> {
        let rest = self.rest();
        if self.input == Input::Open && rest.len() < marker.len() && marker.starts_with(rest) {
            return Err(Halt::NeedsMore);
        }
        Ok(!marker.is_empty() && rest.starts_with(marker))
    }

    pub fn sees_any(&self, markers: &[&str]) -> Step<bool> {
        markers.iter().try_fold(false, |seen, marker| Ok(seen || self.sees(marker)?))
    }

    /// Passes over `marker` if it comes next.
    pub fn eat(&mut self, marker: &str) -> Step<bool> {
        let seen = self.sees(marker)?;
        self.at += if seen { marker.len() } else { 0 };
        Ok(seen)
    }

    /// Passes over `marker` if it comes next, and over a second copy of it, which models sometimes write.
    pub fn eat_doubled(&mut self, marker: &str) -> Step<bool> {
        let seen = self.eat(marker)?;
        if seen {
            let mut ahead = self.after_space()?;
            if ahead.eat(marker)? {
                *self = ahead;
            }
        }
        Ok(seen)
    }

    pub fn expect(&mut self, marker: &str) -> Step {
        require(marker.is_empty() || self.eat(marker)?)
    }

    /// Passes over the characters that `belongs` accepts, up to [`REACH`] bytes of them.
    pub fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> Step<&'a str> {
        let start = self.at;
        while self.at - start < REACH
            && let Some(next) = self.peek()?.filter(|&next| belongs(next))
        {
            self.at += next.len_utf8();
        }
        Ok(&self.text[start..self.at])
    }

    pub fn skip_space(&mut self) -> Step<&'a str> {
        self.take_while(char::is_whitespace)
    }

    pub fn after_space(mut self) -> Step<Self> {
        self.skip_space().map(|_| self)
    }

    /// Passes over whatever has arrived before the first of `stops`, which may be any amount, or nothing.
    pub fn take_until(&mut self, stops: &[char]) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(stops).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }
}
