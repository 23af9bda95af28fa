use super::guarded::Guarded;
use super::{all_floats, assert_close, widen};
use crate::dispatch::loop_trials::loop_results;
use crate::dispatch::trials::random_floats;
use crate::{Activation, Dispatch, Floats, Operation, Pairing, Phase, exp, sigmoid, softplus};

/// Changes a row, given a second one.
type RowLoop = dyn Fn(Floats, &mut [f32], &[f32]);

#[test]
fn every_loop_equals_scalar() {
    let all = all_floats();
    let scalar = loop_results(all[0].1);
    let floats = scalar.len() - size_of::<widelane_kernels::Group>() / size_of::<u32>();
    assert!(scalar[..floats].iter().all(|&bits| f32::from_bits(bits).is_finite()));
    for (isa, floats) in all {
        assert!(loop_results(floats) == scalar, "{isa}");
    }
}

#[test]
fn each_operation_names_the_loops_that_ran_it() {
    for (isa, _) in all_floats() {
        let dispatch = Dispatch::new(Some(isa), false, None).unwrap();
        for operation in Operation::ALL {
            assert_eq!(Phase::ALL.map(|phase| dispatch.try_operation(operation, phase)), [isa; 2], "{operation:?}");
        }
    }
}

#[test]
fn transcendentals_are_accurate_and_carry_nan() {
    for x in (-6300..8700).map(|step| step as f32 / 100.0) {
        let wide = f64::from(x);
        assert_close(&[exp(x)], &[wide.exp()], 3e-7, "exp");
        assert_close(&[sigmoid(x)], &[1.0 / (1.0 + (-wide).exp())], 5e-7, "sigmoid");
        assert_close(&[softplus(x)], &[wide.exp().ln_1p()], 1e-6, "softplus");
    }
    assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), sigmoid(1e30)], [0.0, 1.0, 1.0]);
    assert!([exp, sigmoid, softplus].iter().all(|function| function(f32::NAN).is_nan()));
    for ((isa, floats), activation) in all_floats().into_iter().flat_map(|set| Activation::ALL.map(|one| (set, one))) {
        let (mut values, mut gates) = ([1.0; 16], [1.0; 16]);
        (values[0], gates[1]) = (f32::NAN, f32::NAN);
        floats.gate(activation, &mut values, &gates);
        assert!(values[0].is_nan() && values[1].is_nan(), "{activation:?} on {isa}");
    }
}

#[test]
fn row_loops_match_their_formulas() {
    const LEN: usize = 80;
    let (values, others) = (random_floats(1, LEN), random_floats(2, LEN));
    let (x, y) = (widen(&values), widen(&others));
    let check = |what: &str, expected: &dyn Fn(usize) -> f64, run: &RowLoop| {
        for (isa, floats) in all_floats() {
            let (mut row, mut others) = (Guarded::copy_of(&values), Guarded::copy_of(&others));
            run(floats, row.values(), others.values());
            assert_close(row.values(), &(0..LEN).map(expected).collect::<Vec<_>>(), 1e-6, &format!("{what} on {isa}"));
        }
    };

    let root = (x.iter().map(|x| x * x).sum::<f64>() / LEN as f64 + 0.25).sqrt();
    check("norm", &|i| x[i] / root * y[i], &|floats, row, weights| floats.rms_norm(row, Some(weights), 0.25));
    check("sum", &|i| x[i] + 0.5 * y[i], &|floats, row, others| floats.add_scaled(row, others, 0.5));
    check("cap", &|i| 1.5 * (x[i] / 1.5).tanh(), &|floats, row, _| assert!(floats.finish_logits(row, Some(1.5)).0));

    let logistic = |y: f64| 1.0 / (1.0 + (-y).exp());
    let gelu = |y: f64| 0.5 * y * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (y + 0.044715 * y.powi(3))).tanh());
    check("sigmoid", &|i| x[i] * logistic(y[i]), &|floats, row, gates| floats.gate(Activation::Sigmoid, row, gates));
    check("silu", &|i| x[i] * y[i] * logistic(y[i]), &|floats, row, gates| floats.gate(Activation::Silu, row, gates));
    check("gelu", &|i| x[i] * gelu(y[i]), &|floats, row, gates| floats.gate(Activation::Gelu, row, gates));

    // The normal distribution, by Simpson's rule.
    let normal = |y: f64| {
        let density = |step: usize| (-0.5 * (y * step as f64 / 200.0).powi(2)).exp() / std::f64::consts::TAU.sqrt();
        0.5 + (0..200).step_by(2).map(|at| density(at) + 4.0 * density(at + 1) + density(at + 2)).sum::<f64>() * y
            / 600.0
    };
    check("exact gelu", &|i| x[i] * normal(x[i]), &|floats, row, _| floats.activate(Activation::ExactGelu, row));
    check("squared", &|i| if i < 70 { x[i].max(0.0).powi(2) } else { x[i] }, &|floats, row, _| {
        floats.activate(Activation::SquaredRelu, &mut row[..70])
    });
    let clamped = |x: f64, y: f64| (x.clamp(-7.0, 7.0) + 1.0) * y.min(7.0) * logistic(1.702 * y.min(7.0));
    check("clamped", &|i| clamped(8.0 * x[i], 8.0 * y[i]), &|floats, row, gates| {
        floats.scale(row, 8.0);
        floats.gate(Activation::Clamped, row, &Vec::from_iter(gates.iter().map(|gate| 8.0 * gate)));
    });
    let mean = x[..64].iter().sum::<f64>() / 64.0;
    check("centre", &|i| x[i] - if i < 64 { mean } else { 0.0 }, &|floats, row, _| floats.centre(&mut row[..64]));

    // 20 pairs rotate, and the other 40 values stay.
    let turn = |i: usize, pair: usize, partner: usize| match i {
        40.. => x[i],
        _ => x[i] * y[pair] + x[partner] * y[20 + pair] * if partner > i { -1.0 } else { 1.0 },
    };
    check("adjacent", &|i| turn(i, i / 2, i ^ 1), &|floats, row, angles| {
        floats.rotate(Pairing::Adjacent, row, &angles[..40])
    });
    let halves = |i: usize| turn(i, i % 20, (i + 20) % 40);
    check("halves", &halves, &|floats, row, angles| floats.rotate(Pairing::Halves, row, &angles[..40]));
}
