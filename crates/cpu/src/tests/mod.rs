//! Every kernel that this host can run, against scalar bit for bit, and scalar against f64.

mod float_loops;
mod guarded;
mod kv_blocks;
mod matmul;
mod matrices;
mod matrix_unit;
mod mixers;

use crate::drivers::floats::Floats;
use widelane_kernels::Isa;
use widelane_kernels::TABLE;

/// The host's instruction sets. Under emulation `WIDELANE_EXPECT_ISAS` names them, so that a feature that is switched
/// off by mistake fails the run rather than shortens it.
fn isas() -> Vec<Isa> {
    let isas = Isa::available();
    if let Ok(expected) = std::env::var("WIDELANE_EXPECT_ISAS") {
        assert_eq!(isas.iter().map(Isa::to_string).collect::<Vec<_>>().join(","), expected);
    }
    isas
}

/// Scalar first.
fn all_floats() -> Vec<(Isa, Floats)> {
    TABLE.iter().filter(|set| isas().contains(&set.isa)).filter_map(|set| Some((set.isa, Floats::of(set)?))).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    assert!(values.iter().all(|value| value.is_finite()));
    values.iter().map(|value| value.to_bits()).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(actual.len(), expected.len());
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let error = norm(&mut actual.iter().zip(expected).map(|(&actual, expected)| f64::from(actual) - expected));
    let size = norm(&mut expected.iter().copied());
    assert!(error <= tolerance * size, "{what}: an error of {error} against a size of {size}");
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}
