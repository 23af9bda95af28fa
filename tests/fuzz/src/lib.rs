//! Fuzz targets, which `tools/fuzz` runs under libFuzzer. Each `check` panics on a fault, and says whether its input got
//! past the refusals.

pub mod gguf;
pub mod model;
pub mod reply;
pub mod request;

/// The targets on seeded random input, so that they keep working between campaigns.
#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    fn assert_both_outcomes(rounds: usize, mut check: impl FnMut(&mut ChaCha8Rng) -> bool) {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let accepted = (0..rounds).filter(|_| check(&mut random)).count();
        assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds}");
    }

    fn bytes<const N: usize>(random: &mut ChaCha8Rng) -> [u8; N] {
        std::array::from_fn(|_| random.next_u32() as u8)
    }

    #[test]
    fn damaged_files() {
        let whole = include_bytes!("../../fixtures/import/llama.gguf");
        assert_both_outcomes(200, |random| {
            let mut file = whole.to_vec();
            file[random.next_u32() as usize % whole.len()] ^= 0x81;
            super::gguf::check(&file)
        });
    }

    #[test]
    fn altered_models() {
        assert_both_outcomes(100, |random| super::model::check(&bytes::<6>(random)));
    }

    #[test]
    fn arbitrary_requests() {
        assert_both_outcomes(200, |random| super::request::check(&bytes::<100>(random)));
    }

    #[test]
    fn arbitrary_replies() {
        assert_both_outcomes(2000, |random| super::reply::check(&bytes::<12>(random)));
    }
}
