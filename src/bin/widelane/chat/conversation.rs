//! A chat's messages, and which of them the model still sees. A turn is a question and all up to the next one.

use widelane::text::{Message, Role};

#[derive(Clone)]
pub struct Conversation {
    messages: Vec<Message>,
    /// How many of the first turns are kept from the model, for lack of context.
    dropped_turns: usize,
}

impl Conversation {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, dropped_turns: 0 }
    }

    /// All of them, dropped or not.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub fn with(&self, message: Message) -> Self {
        let mut longer = self.clone();
        longer.messages.push(message);
        longer
    }

    /// The index of each question.
    fn turn_starts(&self) -> Vec<usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].role == Role::User).collect()
    }

    /// How many messages come before the first question.
    fn opening(&self) -> usize {
        self.turn_starts().first().copied().unwrap_or(self.messages.len())
    }

    /// The messages for the model: the opening, and the turns that have not been dropped.
    pub fn in_view(&self) -> Vec<Message> {
        let first_kept = self.turn_starts().get(self.dropped_turns).copied().unwrap_or(self.messages.len());
        [&self.messages[..self.opening()], &self.messages[first_kept..]].concat()
    }

    pub fn turns_in_view(&self) -> usize {
        self.turn_starts().len() - self.dropped_turns
    }

    /// The fewest of the oldest turns in view that hold half the text before the last one. After a drop the whole prompt
    /// is read again, so it should make room for many turns.
    pub fn turns_to_drop(&self) -> usize {
        let bytes = |turn: &[usize]| self.messages[turn[0]..turn[1]].iter().map(|message| message.content.len()).sum();
        let sizes: Vec<usize> = self.turn_starts()[self.dropped_turns..].windows(2).map(bytes).collect();
        let half = sizes.iter().sum::<usize>().div_ceil(2);
        (1..=sizes.len()).find(|&count| sizes[..count].iter().sum::<usize>() >= half).unwrap_or(0)
    }

    /// Returns how many turns it has dropped.
    pub fn drop_oldest(&mut self) -> usize {
        let count = self.turns_to_drop();
        self.dropped_turns += count;
        count
    }

    /// The conversation up to its last question, if it has one.
    pub fn without_last_answer(&self) -> Option<Self> {
        let (starts, mut shorter) = (self.turn_starts(), self.clone());
        shorter.messages.truncate(starts.last()? + 1);
        shorter.dropped_turns = self.dropped_turns.min(starts.len() - 1);
        Some(shorter)
    }

    /// Removes the last turn, if there is one.
    pub fn undo(&mut self) -> bool {
        let Some(shorter) = self.without_last_answer() else { return false };
        *self = shorter;
        self.messages.pop();
        true
    }

    pub fn clear(&mut self) {
        self.messages.truncate(self.opening());
        self.dropped_turns = 0;
    }

    pub fn system(&self) -> Option<&str> {
        self.messages.first().filter(|message| message.role == Role::System).map(|message| message.content.as_str())
    }

    pub fn set_system(&mut self, text: Option<&str>) {
        let old = 0..usize::from(self.system().is_some());
        self.messages.splice(old, text.map(Message::system));
    }
}
