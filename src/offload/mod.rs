//! Plugins that run layers, or the lm head, on another device: finding them, and safe calls through their tables.

mod device;
mod device_state;
mod first_version;
mod lend;
mod options;
mod pass;
mod search;
mod table;
mod traffic;

pub use device::{Device, Opening, Place};
pub use device_state::DeviceState;
pub use lend::{Lender, Lent, Pieces};
pub use options::{HeadPlacement, OffloadOptions};
pub use pass::{DevicePass, ExpertHost, Rows};
pub use search::{Candidate, PluginRow, Survey};
pub use table::Refusal;
pub use traffic::Traffic;
pub use widelane_plugin::{abi, sublayers};
