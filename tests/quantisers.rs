//! The block formats, against the `gguf` Python package and against plain rounding.

use std::path::Path;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use sha2::{Digest, Sha256};

use widelane::gguf::Gguf;
use widelane::gguf::TensorType::{self, *};
use widelane_quant::{can_dequantize, dequantize, largest_weight, quantize};

/// Each quantised type, its number of codes, and the weights that share a scale.
const QUANTISED: [(TensorType, f32, usize); 7] = [
    (Q4_0, 16.0, 32),
    (Q5_0, 32.0, 32),
    (Q5_1, 32.0, 32),
    (Q8_0, 255.0, 32),
    (Q4_K, 16.0, 32),
    (Q5_K, 32.0, 32),
    (Q6_K, 64.0, 16),
];

/// Bell-shaped, with a spread that differs from one group of 32 to the next.
fn weights(count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut bell = || (0..6).map(|_| (random.next_u32() >> 16) as f32 / 65536.0 - 0.5).sum::<f32>();
    (0..count).map(|index| bell() * 0.01 * (2 + index / 32 % 5) as f32).collect()
}

fn round_trip(ty: TensorType, weights: &[f32]) -> Vec<f32> {
    let (mut bytes, mut values) = (vec![0xAA; ty.bytes_for(weights.len())], vec![f32::NAN; weights.len()]);
    quantize(ty, weights, &mut bytes);
    dequantize(ty, &bytes, &mut values);
    values
}

fn distance(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(left, right)| f64::from(left - right).powi(2)).sum::<f64>().sqrt()
}

#[test]
fn dequantisers_equal_the_gguf_python_package() {
    let file = Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/quant/blocks.gguf")).unwrap();
    let types = (0..256).filter_map(TensorType::from_id).filter(|&ty| can_dequantize(ty) && ty != F32);
    assert_eq!(types.clone().count(), 27);
    for ty in types {
        let expected = file.tensor(&format!("{ty}.values")).unwrap().bytes();
        let mut values = vec![f32::NAN; expected.len() / 4];
        dequantize(ty, file.tensor(ty.name()).unwrap().bytes(), &mut values);
        assert!(bytemuck::cast_slice::<f32, u8>(&values) == expected, "{ty}");
    }
}

#[test]
fn quantisers_are_as_close_as_plain_rounding_with_exact_scales() {
    let weights = weights(256 * 64);
    for (ty, codes, group) in QUANTISED {
        let round_group = |group: &[f32]| -> Vec<f32> {
            let (least, greatest) = group.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
            let (offset, step) = match ty {
                Q5_1 | Q4_K | Q5_K => (least, (greatest - least) / (codes - 1.0)),
                _ => (0.0, greatest.max(-least) / (codes / 2.0).floor()),
            };
            group.iter().map(|x| ((x - offset) / step).round() * step + offset).collect()
        };
        let plain: Vec<_> = weights.chunks(group).flat_map(round_group).collect();
        let ratio = distance(&round_trip(ty, &weights), &weights) / distance(&plain, &weights);
        assert!(ratio < if ty == Q8_0 { 1.01 } else { 0.99 }, "{ty}: {ratio}");
    }
}

#[test]
fn unusual_blocks_stay_finite_and_close() {
    for (ty, ..) in QUANTISED {
        let largest = largest_weight(ty);
        let blocks: [Vec<f32>; 8] = [
            vec![0.0; 256],
            vec![3000.0; 256],
            vec![-0.5; 256],
            vec![1e-42; 256],
            (0..256).map(|index| if index == 77 { 5.0 } else { 0.0 }).collect(),
            (0..256).map(|index| if index % 2 == 0 { largest } else { -largest }).collect(),
            weights(256).iter().map(|weight| weight + 1.0).collect(),
            weights(256).iter().map(|weight| weight - 1.0).collect(),
        ];
        for (case, block) in blocks.iter().enumerate() {
            let miss = distance(&round_trip(ty, block), block);
            assert!(miss <= 0.05 * distance(block, &[0.0; 256]) + 1e-30, "{ty}, case {case}: {miss}");
        }
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let weights = weights(32 * 11);
    for ty in [Q4_0, Q5_0, Q5_1, Q8_0, F16, BF16, F32] {
        let alone: Vec<_> = weights.chunks(32).flat_map(|block| round_trip(ty, block)).collect();
        assert_eq!(round_trip(ty, &weights), alone, "{ty}");
    }
}

#[test]
fn every_machine_writes_the_same_bytes() {
    let (weights, mut hash) = (weights(256 * 16), Sha256::new());
    for ty in QUANTISED.map(|(ty, ..)| ty).into_iter().chain([F16, BF16]) {
        let mut bytes = vec![0; ty.bytes_for(weights.len())];
        quantize(ty, &weights, &mut bytes);
        hash.update(bytes);
    }
    assert_eq!(format!("{:.16x}", hash.finalize()), "c98a94405fc38ecf");
}
