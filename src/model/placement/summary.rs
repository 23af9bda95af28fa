//! Says in one line what a device holds, and why it does not hold more.

use super::Placement;
use crate::model::network::Network;
use crate::offload::{Device, Place, PluginRow};

pub fn announce(network: &Network, placement: &Placement, device: &Device, row: &mut PluginRow) {
    let visitors = placement.count(Place::Visitor);
    let mut reasons: Vec<&str> = placement.kept.values().map(String::as_str).collect();
    reasons.sort_unstable();
    reasons.dedup();
    let why = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) };
    let head = match placement.head {
        true => "and the head".to_owned(),
        false => format!("but not the head ({})", placement.head_reason),
    };
    let mut line =
        format!("holds {} of {} layers{why} {head}", placement.layers.len() - visitors, network.layers.len());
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
    if placement.head || !placement.layers.is_empty() {
        row.status = "used";
    }
}
