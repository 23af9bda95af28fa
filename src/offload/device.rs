//! An open device: what it is, what things would cost there, and loading them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pass::{self, ExpertHost};
use super::table::{Refusal, Table, checked, in_both};
use super::{Candidate, Lent, Traffic, abi, first_version, sublayers};
use crate::cpu::{KvType, Packed, Phase};
use crate::gguf::Tensor;
use crate::{Error, Result};

/// What a device is opened for.
pub struct Opening<'a> {
    pub name: Option<&'a str>,
    pub width: usize,
    pub batch: usize,
    pub kv_type: KvType,
    pub memory_limit: Option<u64>,
}

/// What stays on the device of a layer that it runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Resident,
    /// All but the routed experts, which it caches, streams, or leaves to the host.
    Shared,
    /// Nothing: it runs the layer only in long passes.
    Visitor,
}

/// What only one call at a time may use.
pub(super) struct Handle {
    pub device: *mut abi::Device,
    /// These keep the file mapped, and the panels in memory, for as long as the plugin may read them.
    tensors: Vec<Tensor>,
    panels: Vec<Packed>,
    traffic_taken: sublayers::Traffic,
    pub lists: pass::Lists,
}

// SAFETY: the ABI lets calls come from any thread, and the lists' pointers are used only in the call that sets them.
unsafe impl Send for Handle {}

/// What a loaded sublayer reads of a pass.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    /// Its rope's index, and the length of a row of the angles.
    pub rope: Option<(usize, usize)>,
    /// The length of a row of the layers' inputs.
    pub layer_inputs: Option<usize>,
    pub visits: bool,
}

pub struct Device {
    pub plugin: String,
    pub name: String,
    pub description: String,
    pub exact: bool,
    pub free_bytes: u64,
    pub longest_context: usize,
    /// The rate from the host's memory, if the device can share layers with the host.
    pub link_bytes_per_second: Option<f64>,
    pub batch: usize,
    pub(super) table: Table,
    pub(super) width: usize,
    /// The length of a row of logits, once the head is loaded.
    pub(super) vocabulary: Option<usize>,
    pub(super) loaded: BTreeMap<usize, Needs>,
    /// The sublayers of each run that version 1 was given.
    pub(super) runs: Vec<Range<usize>>,
    handle: Mutex<Handle>,
}

impl Device {
    pub fn open(plugin: &Candidate<'_>, opening: &Opening<'_>) -> Result<Self> {
        let Opening { name, width, batch, kv_type, memory_limit } = *opening;
        let name = name.map(CString::new).transpose();
        let name = name.map_err(|_| Error::BadInput("the device's name holds a zero byte".to_owned()))?;
        let cache = crate::os::cache_dir().map(|root| root.join("plugins").join(plugin.name));
        let cache = cache.and_then(|folder| CString::new(folder.to_str()?).ok());
        let [device, cache_dir] = [&name, &cache].map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        let kv_type = match kv_type {
            KvType::F16 => abi::KV_F16,
            KvType::Q8 => abi::KV_Q8,
            other => return Err(Error::Unsupported(format!("plugins take no {other:?} cache"))),
        };
        let common = abi::Options { device, cache_dir, width: width as u32, batch: batch as u32, kv_type };
        let options = sublayers::Options {
            common,
            memory_limit: memory_limit.unwrap_or(0),
            panel_layout: sublayers::PANEL_LAYOUT,
        };
        let (mut device, mut info) = (ptr::null_mut(), sublayers::DeviceInfo::default());
        // SAFETY: the table was checked when it was loaded, and each pointer outlives the call.
        let opened = checked(|error| unsafe {
            match plugin.table {
                Table::ByLayer(table) => (table.open)(&options.common, &mut device, &mut info.common, error),
                Table::BySublayer(table) => (table.open)(&options, &mut device, &mut info, error),
            }
        });
        opened.inspect_err(|refusal| plugin.lacks_driver.set(refusal.is_lack_of_driver()))?;
        let sublayers::DeviceInfo { common: info, link_bytes_per_second: link } = info;
        let (traffic_taken, lists) = Default::default();
        Ok(Self {
            plugin: plugin.name.to_owned(),
            name: info.name.to_string(),
            description: info.description.to_string(),
            exact: info.exact != 0,
            free_bytes: info.free_bytes.min(memory_limit.unwrap_or(u64::MAX)),
            longest_context: if info.longest_context == 0 { usize::MAX } else { info.longest_context as usize },
            link_bytes_per_second: (link > 0).then_some(link as f64),
            batch,
            table: plugin.table,
            width,
            vocabulary: None,
            loaded: BTreeMap::new(),
            runs: Vec::new(),
            handle: Mutex::new(Handle { device, tensors: Vec::new(), panels: Vec::new(), traffic_taken, lists }),
        })
    }

    pub(super) fn handle(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the plugin has version 2 of the interface: it is loaded by sublayer, from panels, and its states can be
    /// stored.
    pub fn takes_sublayers(&self) -> bool {
        matches!(self.table, Table::BySublayer(_))
    }

    pub(super) fn second_version(&self) -> &'static sublayers::Plugin {
        let Table::BySublayer(table) = self.table else { unreachable!("the caller asks `takes_sublayers` first") };
        table
    }

    /// The layer's cost, or why the device cannot have it.
    pub fn check_layer(
        &self,
        index: usize,
        parts: &[Lent<'_, sublayers::Sublayer>],
    ) -> Result<Result<abi::Cost, String>> {
        let Table::ByLayer(table) = self.table else { unreachable!("version 2 is asked by sublayer") };
        match first_version::layer(index, parts) {
            Err(feature) => Ok(Err(format!("version 1 plugins take no layers with {feature}"))),
            Ok(layer) => {
                // SAFETY: the device is open and locked, and a lent description's pointers are valid.
                self.check(|cost, text| unsafe { (table.check_layer)(self.handle().device, &layer, cost, text) })
            }
        }
    }

    pub fn check_sublayer(&self, part: &Lent<'_, sublayers::Sublayer>) -> Result<Result<sublayers::Cost, String>> {
        let Table::BySublayer(table) = self.table else { unreachable!("version 1 is asked by layer") };
        // SAFETY: as in `check_layer`.
        self.check(|cost, text| unsafe { (table.check_sublayer)(self.handle().device, &part.value, cost, text) })
    }

    pub fn check_head(&self, head: &Lent<'_, abi::Head>) -> Result<Result<abi::Cost, String>> {
        // SAFETY: as in `check_layer`.
        self.check(|cost, text| unsafe {
            in_both!(self.table, check_head)(self.handle().device, &head.value, cost, text)
        })
    }

    fn check<C: Default>(&self, call: impl FnOnce(&mut C, &mut abi::Text) -> abi::Status) -> Result<Result<C, String>> {
        let mut cost = C::default();
        match checked(|text| call(&mut cost, text)) {
            Ok(()) => Ok(Ok(cost)),
            Err(Refusal { status: abi::DECLINED, reason }) => Ok(Err(format!("{} declined: {reason}", self.plugin))),
            Err(refusal) => Err(refusal.into()),
        }
    }

    fn note_loading(&mut self, sublayer: &Lent<'_, sublayers::Sublayer>, place: Place) {
        self.handle().tensors.extend_from_slice(sublayer.tensors());
        let sublayers::Sublayer { body, kind, index, .. } = sublayer.value;
        // SAFETY: a lent sublayer's body is valid, and of its kind.
        let extended = (kind == sublayers::BODY_EXTENDED).then(|| unsafe { &*body.cast::<sublayers::Extended>() });
        let (body, kind) = extended.map_or((body, kind), |it| (it.body, it.kind));
        let mut needs = Needs { visits: place == Place::Visitor, ..Needs::default() };
        if kind == sublayers::BODY_ATTENTION {
            // SAFETY: likewise.
            let attention = unsafe { &(*body.cast::<sublayers::Attention>()).common };
            needs.rope = Some((attention.rope as usize, attention.rotated as usize));
        } else if kind == sublayers::BODY_LAYER_INPUT {
            // SAFETY: likewise.
            needs.layer_inputs = Some(unsafe { *body.cast::<sublayers::LayerInput>() }.row_length as usize);
        }
        self.loaded.insert(index as usize, needs);
    }

    /// Gives a plugin of version 1 its next run: the layers from `first` on, which have all passed the check.
    pub fn load_run(
        &mut self,
        first: usize,
        layers: &[Vec<Lent<'_, sublayers::Sublayer>>],
        context: usize,
    ) -> Result<(), Refusal> {
        let Table::ByLayer(table) = self.table else { unreachable!("the caller asks `takes_sublayers` first") };
        let plain = Vec::from_iter((first..).zip(layers).flat_map(|(index, parts)| first_version::layer(index, parts)));
        layers.iter().flatten().for_each(|part| self.note_loading(part, Place::Resident));
        let start = layers[0][0].value.index as usize;
        self.runs.push(start..start + layers.iter().map(Vec::len).sum::<usize>());
        // SAFETY: as in `check_layer`; and the handle now keeps the weights mapped.
        checked(|error| unsafe {
            (table.load_layers)(self.handle().device, plain.as_ptr(), plain.len() as u32, context as u32, error)
        })
    }

    /// `kept` is any of the sublayer's panels that the host keeps, all of which were packed together.
    pub fn load_sublayer(
        &mut self,
        sublayer: &Lent<'_, sublayers::Sublayer>,
        place: Place,
        kept: Option<&Packed>,
    ) -> Result<(), Refusal> {
        self.note_loading(sublayer, place);
        let mut handle = self.handle();
        handle.panels.extend(kept.cloned());
        let ((first_id, panels), (kept, kept_bytes)) =
            (sublayer.panels(), kept.map_or((ptr::null(), 0), Packed::pages));
        let place = match place {
            Place::Resident => sublayers::RESIDENT,
            Place::Shared => sublayers::SHARED,
            Place::Visitor => sublayers::VISITOR,
        };
        let lodging = sublayers::Lodging {
            panels: panels.as_ptr(),
            kept: kept.cast(),
            kept_bytes: kept_bytes as u64,
            first_id,
            place,
        };
        // SAFETY: as in `check_layer`; and the handle now keeps the weights mapped, and the kept panels.
        checked(|error| unsafe {
            (self.second_version().load_sublayer)(handle.device, &sublayer.value, &lodging, error)
        })
    }

    pub fn load_head(&mut self, head: &Lent<'_, abi::Head>) -> Result<(), Refusal> {
        self.handle().tensors.extend_from_slice(head.tensors());
        // SAFETY: as in `load_run`.
        checked(|error| unsafe {
            match self.table {
                Table::ByLayer(table) => (table.load_head)(self.handle().device, &head.value, error),
                Table::BySublayer(table) => {
                    (table.load_head)(self.handle().device, &head.value, head.panels().1[0], error)
                }
            }
        })?;
        self.vocabulary = Some(head.value.matrix.rows as usize);
        Ok(())
    }

    pub fn unload_head(&mut self) {
        if self.vocabulary.take().is_some() {
            // SAFETY: the device is open and locked.
            unsafe { in_both!(self.table, unload_head)(self.handle().device) };
        }
    }

    pub fn finish_load(&mut self, context: usize, mut experts: &mut dyn ExpertHost) -> Result<(), Refusal> {
        let Table::BySublayer(table) = self.table else { return Ok(()) };
        let host = pass::host_for(&mut experts);
        // SAFETY: the device is open and locked, and `experts` outlives the call.
        checked(|error| unsafe { (table.finish_load)(self.handle().device, context as u32, &host, error) })
    }

    pub(super) fn failed(&self, refusal: Refusal) -> Error {
        Error::Device(format!("{} failed: {}; --offload none runs without it", self.name, refusal.reason))
    }

    pub fn take_usage(&self, matrix_id: usize, phase: Phase) -> abi::Usage {
        let mut usage = abi::Usage::default();
        let phase = if phase == Phase::Prefill { abi::PREFILL } else { abi::DECODE };
        // SAFETY: the device is open and locked.
        unsafe { in_both!(self.table, take_usage)(self.handle().device, matrix_id as u32, phase, &mut usage) };
        usage
    }

    pub fn weight_bytes_sent(&self) -> u64 {
        // SAFETY: the device is open and locked.
        unsafe { in_both!(self.table, weight_bytes_sent)(self.handle().device) }
    }

    /// The counts since they were last taken. Version 1 keeps none.
    pub fn take_traffic(&self) -> Option<Traffic> {
        let Table::BySublayer(table) = self.table else { return None };
        let (mut handle, mut now) = (self.handle(), sublayers::Traffic::default());
        // SAFETY: the device is open and locked.
        unsafe { (table.traffic)(handle.device, &mut now) };
        Some(Traffic::between(&std::mem::replace(&mut handle.traffic_taken, now), &now))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(traffic) = self.take_traffic() {
            tracing::debug!("{}: {traffic}", self.name);
        }
        // SAFETY: every state holds the device, so none is left.
        unsafe { in_both!(self.table, close)(self.handle().device) };
    }
}
