//! Plugins that run whole layers, or the lm head, on another device: finding them, and safe calls through their table.

mod device;
mod lend;
mod options;
mod search;

pub use device::{Device, DeviceState, Refusal, Rows};
pub use lend::{Lender, Lent};
pub use options::{HeadPlacement, OffloadOptions};
pub use search::{Candidate, PluginRow, Survey};
pub use widelane_plugin::abi;
