//! What can be said of a long word's tokens before any is merged, from the pairs of bytes that tokens hold.

use crate::text::vocabulary::Vocabulary;

/// For each pair of bytes, the length of the longest ordinary token in which they are neighbours, or zero.
pub(super) struct Pairs(Vec<u16>);

impl Pairs {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let mut longest = vec![0; 1 << 16];
        for token in vocabulary.ordinary_tokens() {
            for pair in token.windows(2) {
                let entry = &mut longest[index(pair[0], pair[1])];
                // A token has at most 4,096 bytes.
                *entry = (token.len() as u16).max(*entry);
            }
        }
        Self(longest)
    }

    fn longest_with(&self, first: u8, second: u8) -> usize {
        self.0[index(first, second)].into()
    }

    /// The length of the shortest start of `word` that no token can reach across. It may be merged by itself.
    pub fn first_cut(&self, word: &str) -> usize {
        let bytes = word.as_bytes();
        let uncrossed = |&at: &usize| self.longest_with(bytes[at - 1], bytes[at]) == 0 && word.is_char_boundary(at);
        (1..bytes.len()).find(uncrossed).unwrap_or(bytes.len())
    }

    /// A count that the tokens of `bytes` cannot be below. The search stops once it has passed `enough`.
    ///
    /// A token is no longer than any of its pairs allows. Any part of a span that obeys this rule obeys it too, so
    /// taking the longest such span each time gives the fewest.
    pub fn fewest_tokens(&self, bytes: &[u8], vocabulary: &Vocabulary, enough: usize) -> usize {
        let (mut count, mut start) = (0, 0);
        while start < bytes.len() && count <= enough {
            let (mut end, mut allowed) = (start + 1, usize::MAX);
            while end < bytes.len() {
                allowed = allowed.min(self.longest_with(bytes[end - 1], bytes[end]));
                if end + 1 - start > allowed {
                    break;
                }
                end += 1;
            }
            // A byte that has no token may be left out of the ids.
            count += usize::from(bytes[start..end].iter().all(|&byte| vocabulary.byte_token(byte).is_some()));
            start = end;
        }
        count
    }
}

fn index(first: u8, second: u8) -> usize {
    usize::from(first) << 8 | usize::from(second)
}
