//! The rules of several nodes for a number, as one schema for the grammar.
//!
//! llguidance gets only inclusive bounds of few digits. It lets `0` through `exclusiveMinimum: 0, maximum: 0.5`, fails
//! on bounds beyond 64 bits, and allows `0.99999999999999999` below 1, which every client reads as 1.

use std::cmp::Ordering;

use serde_json::{Value, json};

use super::graph::{Bound, Node, float};
use super::simplify::Simplifier;
use crate::Result;

/// The largest bound that llguidance takes. It is below 2^63, and has the same digits as an integer and as a float.
const LARGEST: f64 = 9e18;
/// The digits of a bound, before and after its point. Decimals of this length are all distinct as floats.
const DIGITS: usize = 15;
/// llguidance computes remainders in 32 bits, and has a state for each.
const LARGEST_DIVISOR: f64 = 1e5;
const MOST_DIVISOR_DECIMALS: i32 = 6;

pub(super) fn merge(simplifier: &mut Simplifier<'_>, nodes: &[&Node], integer: bool) -> Result<Value> {
    let bounds = || nodes.iter().flat_map(|node| &node.number.bounds);
    let inward = if integer { integer_within } else { decimal_within };
    let lowest = bounds().filter(|bound| bound.side == Ordering::Greater).map(inward).reduce(f64::max);
    let highest = bounds().filter(|bound| bound.side == Ordering::Less).map(|bound| -inward(bound)).reduce(f64::min);
    let (mut low, mut high) = (lowest.unwrap_or(f64::NEG_INFINITY), highest.unwrap_or(f64::INFINITY));

    if integer {
        // An integer type's limits are kept, a little narrowed. llguidance needs both ends for 19 digits.
        low = if lowest.is_some() || high <= -1e18 { low.max(-LARGEST) } else { low };
        high = if highest.is_some() || low >= 1e18 { high.min(LARGEST) } else { high };
    }
    let mut schema = json!({ "type": if integer { "integer" } else { "number" } });
    if low > high {
        let as_given = |bound: &Bound| float(&bound.limit);
        let low = bounds().filter(|it| it.side == Ordering::Greater).map(as_given).fold(f64::NEG_INFINITY, f64::max);
        let high = bounds().filter(|it| it.side == Ordering::Less).map(as_given).fold(f64::INFINITY, f64::min);
        // A range may be too narrow or too far out for those digits, and still hold numbers.
        let middle = Value::from(low.midpoint(high));
        let mut holds_middle = !integer && middle.is_number();
        for node in nodes {
            holds_middle = holds_middle && simplifier.checker.meets_node(node, &middle, false)?;
        }
        return Ok(if holds_middle { json!({ "enum": [middle] }) } else { false.into() });
    }
    let mut digits = 0;
    for (keyword, bound) in [("minimum", low), ("maximum", high)] {
        // A float type's limits are left to the check, since a bounded number can have no exponent.
        if bound.abs() <= if integer { LARGEST } else { 1e17 } {
            schema[keyword] = if bound.fract() == 0.0 { (bound as i64).into() } else { bound.into() };
            digits += bound.to_string().len();
        } else {
            simplifier.relaxed |= bound.is_finite();
        }
    }

    let steps: Vec<f64> = nodes.iter().filter_map(|node| node.number.multiple_of.as_ref()).map(float).collect();
    match common_multiple(&steps) {
        _ if steps.is_empty() => {}
        Some((step, scale)) if (low * scale / step - 1e-9).ceil() > (high * scale / step + 1e-9).floor() => {
            return Ok(false.into());
        }
        Some((step, scale)) => schema["multipleOf"] = (step / scale).into(),
        None => simplifier.relaxed = true,
    }
    let short = if integer || schema.get("multipleOf").is_some() { Vec::new() } else { short_decimals(low, high) };
    if !short.is_empty() {
        simplifier.count_parts(1, 0)?;
        schema = json!({ "anyOf": [schema, { "enum": short }] });
    }
    // Each digit of a bound adds about 16 bytes to the pattern that llguidance makes of the range.
    if digits == 0 { Ok(schema) } else { simplifier.costly_leaf(schema, 16 * digits) }
}

/// `bound` as a lower one: an upper bound is negated.
fn as_lower(bound: &Bound) -> f64 {
    if bound.side == Ordering::Greater { float(&bound.limit) } else { -float(&bound.limit) }
}

/// The least integer, among those that a float holds, that is within [`as_lower`] of `bound`.
fn integer_within(bound: &Bound) -> f64 {
    let sign = if bound.side == Ordering::Greater { 1 } else { -1 };
    let limit = as_lower(bound).clamp(-1e30, 1e30);
    let least = match bound.limit.as_i128() {
        Some(exact) => sign * exact + i128::from(bound.exclusive),
        None if bound.exclusive => limit.floor() as i128 + 1,
        None => limit.ceil() as i128,
    };
    let rounded = least as f64;
    if (rounded as i128) < least { rounded.next_up() } else { rounded }
}

/// The least decimal of [`DIGITS`] digits that is within [`as_lower`] of `bound`.
fn decimal_within(bound: &Bound) -> f64 {
    let limit = as_lower(bound);
    let whole_digits = format!("{:.0}", limit.abs().trunc()).len();
    if whole_digits >= DIGITS {
        return if limit.abs() < LARGEST { integer_within(bound) } else { limit };
    }
    // Both the scale and the scaled value are integers that a float holds, so their quotient is the nearest float.
    let scale = 10_u64.pow((DIGITS - whole_digits) as u32) as f64;
    let nearest = (limit * scale).round();
    let is_within = nearest / scale > limit || (nearest / scale == limit && !bound.exclusive);
    (nearest + if is_within { 0.0 } else { 1.0 }) / scale
}

/// The numbers in the range whose digits are a start of a bound's. Below 0.25, llguidance allows 0.20 but not 0.2.
fn short_decimals(low: f64, high: f64) -> Vec<f64> {
    let starts = |bound: f64| {
        let text = bound.to_string();
        let first_end = text.find('.').map_or(text.len(), |point| point + 2);
        (first_end..text.len()).filter_map(|end| text[..end].parse::<f64>().ok()).collect::<Vec<_>>()
    };
    let mut short: Vec<f64> = [low, high].into_iter().flat_map(starts).filter(|it| (low..=high).contains(it)).collect();
    short.retain(|number| number.fract() != 0.0);
    short.dedup();
    short
}

/// The least common multiple of `steps`, as an integer and the power of ten to divide it by, if llguidance can hold it.
fn common_multiple(steps: &[f64]) -> Option<(f64, f64)> {
    let is_whole = |scaled: f64| scaled >= 0.5 && (scaled - scaled.round()).abs() < 1e-9;
    let mut scales = (0..=MOST_DIVISOR_DECIMALS).map(|decimals| 10_f64.powi(decimals));
    let scale = scales.find(|scale| steps.iter().all(|step| is_whole(step * scale)))?;
    let mut multiple = 1.0;
    for step in steps.iter().map(|step| (step * scale).round()) {
        let (mut divisor, mut remainder) = (multiple, step);
        while remainder != 0.0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        multiple = Some(multiple / divisor * step).filter(|&multiple| multiple <= LARGEST_DIVISOR)?;
    }
    // llguidance finds the digits by multiplying by ten until no fraction is left, which rounding can prevent.
    let mut digits = multiple / scale;
    while digits.fract() != 0.0 {
        digits *= 10.0;
    }
    (digits <= multiple).then_some((multiple, scale))
}
