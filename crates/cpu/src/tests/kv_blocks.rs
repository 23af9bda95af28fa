//! A key or a value that is not finite must reach the queries that see its position, and no others.

use std::ops::Range;
use std::sync::Arc;

use super::{all_floats, bits};
use crate::dispatch::trials::random_floats;
use crate::{AttentionShape, Buffer, Cpu, Floats, HeadLayout, KvCache, KvType, Mask, Run, Threads};

const SIZE: usize = 48;
const TOKENS: usize = 80;
const KEYS: usize = 0;
const VALUES: usize = 1;

/// One head's queries, and its keys and values, for each position.
#[derive(Clone)]
struct Inputs {
    queries: Vec<f32>,
    stored: [Vec<f32>; 2],
}

impl Inputs {
    fn random() -> Self {
        let [queries, keys, values] = [1, 2, 3].map(|seed| random_floats(seed, TOKENS * SIZE));
        Self { queries, stored: [keys, values] }
    }

    fn with(&self, part: usize, position: usize, number: f32) -> Self {
        let mut changed = self.clone();
        changed.stored[part][position * SIZE + 37] = number;
        changed
    }
}

struct Head {
    cpu: Cpu,
    cache: KvCache,
}

impl Head {
    fn new(floats: Floats, ty: KvType, mask: Mask) -> Self {
        let cache = KvCache::new(HeadLayout::plain(ty, SIZE), 1, mask, Arc::default());
        Self { cpu: Cpu::new(Threads::exactly(1), floats).unwrap(), cache }
    }

    /// Stores `positions` as one batch, and returns each one's output.
    fn attend(&mut self, inputs: &Inputs, positions: Range<usize>) -> Vec<Vec<f32>> {
        let run = Run { first_row: 0, first_position: positions.start, tokens: positions.len() };
        let values = positions.start * SIZE..positions.end * SIZE;
        let stored = inputs.stored.each_ref().map(|part| &part[values.clone()]);
        self.cpu.store_kv([(run, &mut self.cache)].into_iter(), stored, |_, _, _, _| ()).unwrap();
        let (shape, mut out) = (
            AttentionShape { heads: 1, size: SIZE, sinks: None, query_stride: SIZE, selection: None },
            Buffer::default(),
        );
        self.cpu.attend(shape, [(run, &self.cache)].into_iter(), &inputs.queries[values], &mut out);
        out.chunks(SIZE).map(<[f32]>::to_vec).collect()
    }
}

/// Every instruction set, cache type, part and number that is not finite.
fn for_each_case(check: impl Fn(Floats, KvType, usize, f32, &str)) {
    for (isa, floats) in all_floats() {
        for ty in [KvType::F16, KvType::Q8] {
            for (part, name) in [(KEYS, "key"), (VALUES, "value")] {
                for number in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    check(floats, ty, part, number, &format!("a {ty:?} {name} of {number} on {isa}"));
                }
            }
        }
    }
}

#[test]
fn it_reaches_the_queries_that_see_it_and_no_others() {
    // The window's end lies in the next block, and there are queries before it and after it.
    const POSITION: usize = 58;
    const WINDOW: usize = 11;
    let clean = Inputs::random();
    for_each_case(|floats, ty, part, number, case| {
        let attend = |inputs: &Inputs| Head::new(floats, ty, Mask::Window(WINDOW)).attend(inputs, 0..TOKENS);
        let (expected, outputs) = (attend(&clean), attend(&clean.with(part, POSITION, number)));
        let saturated = (ty == KvType::F16 && number.is_infinite())
            .then(|| attend(&clean.with(part, POSITION, 65504.0_f32.copysign(number))));
        for (query, output) in outputs.iter().enumerate() {
            if !(POSITION..POSITION + WINDOW).contains(&query) {
                assert_eq!(bits(output), bits(&expected[query]), "{case}, query {query}");
            } else if let Some(saturated) = &saturated {
                assert_eq!(bits(output), bits(&saturated[query]), "{case}, query {query}");
            } else {
                assert!(output.iter().all(|value| value.is_nan()), "{case}, query {query}");
            }
        }
    });
}

#[test]
fn it_is_gone_after_a_truncation() {
    let clean = Inputs::random();
    // The cuts leave it in a page that is kept, among the keys and the values that the next queries multiply.
    for (kept, position) in [(1, 3), (69, 71)] {
        for_each_case(|floats, ty, part, number, case| {
            let expected = Head::new(floats, ty, Mask::Causal).attend(&clean, 0..position + 2);
            let mut head = Head::new(floats, ty, Mask::Causal);
            head.attend(&clean.with(part, position, number), 0..position + 1);
            head.cache.truncate(kept);
            for (query, expected) in expected.iter().enumerate().skip(kept) {
                let output = head.attend(&clean, query..query + 1).concat();
                assert_eq!(bits(&output), bits(expected), "{case}, query {query}");
            }
        });
    }
}
