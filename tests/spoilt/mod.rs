//! A model in which one token's embedding is NaN, and what must hold of sequences that meet it.

use tempfile::TempPath;
use widelane::{Logits, Model, Step};

use crate::common::{altered, bits, ids, logit_bits};

/// No list from [`ids`] holds it.
pub const TOKEN: u32 = 260;

/// Its head is not tied to its embeddings, so the other tokens' logits are sound.
pub fn model_file() -> TempPath {
    altered("oracle/llama.gguf", |parts| {
        let table = parts.tensor("token_embd.weight");
        let row_bytes = table.ty.bytes_for(table.dims[0]);
        table.bytes[TOKEN as usize * row_bytes..][..row_bytes].fill(0xff);
    })
}

/// Attention gives unseen positions a weight of zero, which a NaN would survive: in the tokens before it in its pass,
/// and in those that later take the places before it.
pub fn assert_a_truncation_forgets_it(model: &Model) {
    let tokens = ids(80);
    let expected = logit_bits(model, &tokens);
    for (kept, bad_at) in [(5, 5), (5, 7), (64, 66), (61, 70)] {
        let (mut sequence, mut logits) = (model.sequence(), Vec::new());
        let spoilt = [&tokens[..bad_at], &[TOKEN, 1, 2]].concat();
        model.forward(&mut [Step::new(&mut sequence, &spoilt, Logits::None)], &mut logits).unwrap();
        let mut copy = sequence.fork().unwrap();
        let error = model.forward(&mut [Step::new(&mut copy, &[3], Logits::Last)], &mut logits).unwrap_err();
        assert!(error.to_string().contains("NaN"), "{error}");

        assert!(sequence.truncate(kept));
        for position in kept..kept + 4 {
            model
                .forward(&mut [Step::new(&mut sequence, &tokens[position..=position], Logits::Last)], &mut logits)
                .unwrap();
            assert!(
                bits(&logits) == expected[position * logits.len()..][..logits.len()],
                "{kept}, {bad_at}, {position}"
            );
        }
    }
}
