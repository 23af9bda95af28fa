//! What only the crate can ask of a model: taking guesses back, and loading with a context that memory has settled.

use super::stored::Identity;
use super::*;

#[test]
fn guesses_that_are_taken_back_leave_no_trace() {
    for name in ["qwen35", "qwen4exp", "lfm2", "nemotron_h", "gemma4"] {
        let path = format!("{}/tests/fixtures/oracle/{name}.gguf", env!("CARGO_MANIFEST_DIR"));
        let model = Model::load(path, &LoadOptions { time_kernels: false, ..LoadOptions::default() }).unwrap();
        let (ids, mut expected) = (Vec::from_iter((0..150).map(|at| at * at * 7 % 256)), Vec::new());
        model.forward(&mut [Step::new(&mut model.sequence(), &ids, Logits::All)], &mut expected).unwrap();

        // Another sequence shares each pass, and comes first in it.
        let (mut sequence, mut other, mut logits) = (model.sequence(), model.sequence(), Vec::new());
        for (right, wrong) in [(0, 3), (2, 1), (3, 0), (0, 0), (1, 7), (6, 2), (0, 1)].into_iter().cycle().take(49) {
            let start = sequence.tokens().len();
            let feed = [&ids[start..=start + right], &[5; 7][..wrong]].concat();
            let guessing = Step::new(&mut sequence, &feed, Logits::Last).with_guesses(right + wrong);
            model.forward(&mut [Step::new(&mut other, &[1, 2], Logits::None), guessing], &mut logits).unwrap();
            let len = (1 + right) * model.vocabulary();
            assert!(logits[..len] == expected[start * model.vocabulary()..][..len], "{name} at {start}");
            assert!(model.take_back(&mut sequence, start + 1 + right), "{name} at {start}");
        }

        // It is stored and read back like any other.
        let (identity, mut bytes, start) = (Identity::of(&model).unwrap(), Vec::new(), sequence.tokens().len());
        sequence.write(&identity, &mut bytes).unwrap();
        let mut restored = model.sequence().read(&identity, &mut &bytes[..]).unwrap();
        model.forward(&mut [Step::new(&mut restored, &ids[start..], Logits::All)], &mut logits).unwrap();
        assert!(start % 4 > 0 && logits == expected[start * model.vocabulary()..], "{name}");
    }
}

#[test]
fn a_context_that_memory_has_settled_does_not_choose_long_ropes_factors() {
    let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/oracle/phi3.gguf"));
    let logits = |context, asked| {
        let options = LoadOptions { context, time_kernels: false, ..LoadOptions::default() };
        let (model, mut logits) = (Model::load_as_asked(path, &options, asked).unwrap(), Vec::new());
        model.forward(&mut [Step::new(&mut model.sequence(), &[5, 6, 7], Logits::Last)], &mut logits).unwrap();
        logits
    };
    assert!(logits(Some(64), None) == logits(None, None) && logits(Some(64), None) != logits(Some(64), Some(64)));
}
