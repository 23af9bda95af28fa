//! Says in one line what a device holds, and why it does not hold more.

use super::Placement;
use crate::model::network::{Network, Owner};
use crate::model::sublayer::Sublayer;
use crate::offload::{Device, Place, PluginRow};

pub fn announce(network: &Network, placement: &Placement, device: &Device, row: &mut PluginRow) {
    let layers = |counts: &dyn Fn(&[Sublayer]) -> bool| network.layers.iter().filter(|layer| counts(layer)).count();
    let is_held = |part: &Sublayer| !placement.keeps_state_on_host(part.index);
    let visits = |part: &Sublayer| placement.place_of(Owner::Sublayer(part.index)) == Some(Place::Visitor);
    let (whole, visitors) = (layers(&|layer| layer.iter().all(is_held)), layers(&|layer| layer.iter().any(visits)));
    let parts = match layers(&|layer| layer.iter().any(is_held)) - whole {
        0 => String::new(),
        split => format!(", part of {split} more"),
    };
    let mut reasons: Vec<&str> = placement.kept.values().map(String::as_str).collect();
    reasons.sort_unstable();
    reasons.dedup();
    let why = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
    let head = match placement.head {
        true => "and the head".to_owned(),
        false => format!("but not the head ({})", placement.head_reason),
    };
    let mut line = format!("holds {whole} of {} layers{parts}{why} {head}", network.layers.len());
    if let Some(traffic) = device.take_traffic().filter(|_| placement.count(Place::Shared) > 0) {
        line += &format!(
            "; caches {} of {} experts, and shares the rest with the CPU",
            traffic.held_experts, traffic.experts
        );
    }
    if let Some(rows) = placement.streams_from {
        line += &format!("; streams {visitors} more layers in passes of {rows} tokens or more");
    }
    if placement.streams() {
        line += &format!("; the batch is {}", device.batch);
    }
    if !device.exact {
        line += "; its results differ a little from the CPU's";
    }
    tracing::info!("{} ({}) {line}", device.name, device.description);
    row.note_opened(device);
    (row.reason, row.weight_bytes_loaded) = (line, device.weight_bytes_sent());
    if placement.head || !placement.lodgers.is_empty() {
        row.status = "used";
    }
}
