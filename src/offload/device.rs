//! An open device, and the states of sequences on it.

use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Candidate, Lent, abi};
use crate::cpu::{KvType, Phase};
use crate::gguf::Tensor;
use crate::{Error, Result};

/// Why a plugin did not do what it was asked.
pub struct Refusal {
    status: abi::Status,
    pub reason: String,
}

impl Refusal {
    pub fn is_lack_of_memory(&self) -> bool {
        self.status == abi::NO_MEMORY
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Device(refusal.reason)
    }
}

fn checked(call: impl FnOnce(&mut abi::Text) -> abi::Status) -> Result<(), Refusal> {
    let mut text = abi::Text::default();
    match call(&mut text) {
        abi::OK => Ok(()),
        status if text.bytes[0] == 0 => Err(Refusal { status, reason: format!("the plugin gave status {status}") }),
        status => Err(Refusal { status, reason: text.to_string() }),
    }
}

/// What only one call at a time may use.
struct Handle {
    device: *mut abi::Device,
    /// Keeps the file mapped for as long as the plugin may read it.
    tensors: Vec<Tensor>,
    parts: Vec<abi::Part>,
    angles: Vec<*const f32>,
}

// SAFETY: the ABI lets calls come from any thread, and the lists' pointers are used only in the call that sets them.
unsafe impl Send for Handle {}

pub struct Device {
    pub plugin: String,
    pub name: String,
    pub description: String,
    pub exact: bool,
    pub free_bytes: u64,
    pub longest_context: usize,
    table: &'static abi::Plugin,
    width: usize,
    batch: usize,
    /// The length of a row of logits, once the head is loaded.
    vocabulary: Option<usize>,
    /// For each run, the ropes that its layers read: each one's index, and the length of a row of its angles.
    runs: Vec<Vec<(usize, usize)>>,
    handle: Mutex<Handle>,
}

/// One sequence's consecutive rows in a pass.
pub struct Rows<'a> {
    pub state: &'a DeviceState,
    pub position: usize,
    pub rows: usize,
    pub wanted: usize,
}

impl Device {
    pub fn open(plugin: &Candidate<'_>, name: Option<&str>, width: usize, batch: usize, kv: KvType) -> Result<Self> {
        let name = name.map(CString::new).transpose();
        let name = name.map_err(|_| Error::BadInput("the device's name holds a zero byte".to_owned()))?;
        let cache = crate::os::cache_dir().map(|root| root.join("plugins").join(plugin.name));
        let cache = cache.and_then(|folder| CString::new(folder.to_str()?).ok());
        let [device, cache_dir] = [&name, &cache].map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        let kv_type = match kv {
            KvType::F16 => abi::KV_F16,
            KvType::Q8 => abi::KV_Q8,
            other => return Err(Error::Unsupported(format!("plugins take no {other:?} cache"))),
        };
        let options = abi::Options { device, cache_dir, width: width as u32, batch: batch as u32, kv_type };
        let (mut device, mut info) = (ptr::null_mut(), abi::DeviceInfo::default());
        // SAFETY: the table was checked when it was loaded, and each pointer outlives the call.
        checked(|error| unsafe { (plugin.table.open)(&options, &mut device, &mut info, error) })?;
        Ok(Self {
            plugin: plugin.name.to_owned(),
            name: info.name.to_string(),
            description: info.description.to_string(),
            exact: info.exact != 0,
            free_bytes: info.free_bytes,
            longest_context: if info.longest_context == 0 { usize::MAX } else { info.longest_context as usize },
            table: plugin.table,
            width,
            batch,
            vocabulary: None,
            runs: Vec::new(),
            handle: Mutex::new(Handle { device, tensors: Vec::new(), parts: Vec::new(), angles: Vec::new() }),
        })
    }

    fn handle(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The layer's cost, or why the plugin declines it.
    pub fn check_layer(&self, layer: &Lent<'_, abi::Layer>) -> Result<Result<abi::Cost, String>> {
        // SAFETY: the device is open and locked, and a lent description's pointers are valid.
        Self::check(|cost, text| unsafe { (self.table.check_layer)(self.handle().device, &layer.value, cost, text) })
    }

    pub fn check_head(&self, head: &Lent<'_, abi::Head>) -> Result<Result<abi::Cost, String>> {
        // SAFETY: as in `check_layer`.
        Self::check(|cost, text| unsafe { (self.table.check_head)(self.handle().device, &head.value, cost, text) })
    }

    fn check(call: impl FnOnce(&mut abi::Cost, &mut abi::Text) -> abi::Status) -> Result<Result<abi::Cost, String>> {
        let mut cost = abi::Cost::default();
        match checked(|text| call(&mut cost, text)) {
            Ok(()) => Ok(Ok(cost)),
            Err(Refusal { status: abi::DECLINED, reason }) => Ok(Err(reason)),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Loads the next run.
    pub fn load_layers(&mut self, layers: &[Lent<'_, abi::Layer>], context: usize) -> Result<(), Refusal> {
        let plain: Vec<abi::Layer> = layers.iter().map(|layer| layer.value).collect();
        self.handle().tensors.extend(layers.iter().flat_map(Lent::tensors).cloned());
        // SAFETY: as in `check_layer`; and the handle now keeps the weights mapped.
        checked(|error| unsafe {
            (self.table.load_layers)(self.handle().device, plain.as_ptr(), plain.len() as u32, context as u32, error)
        })?;
        // SAFETY: a lent description's pointers are null or valid.
        let attentions = plain.iter().filter_map(|layer| unsafe { layer.attention.as_ref() });
        self.runs.push(attentions.map(|attention| (attention.rope as usize, attention.rotated as usize)).collect());
        Ok(())
    }

    pub fn load_head(&mut self, head: &Lent<'_, abi::Head>) -> Result<(), Refusal> {
        self.handle().tensors.extend_from_slice(head.tensors());
        // SAFETY: as in `load_layers`.
        checked(|error| unsafe { (self.table.load_head)(self.handle().device, &head.value, error) })?;
        self.vocabulary = Some(head.value.matrix.rows as usize);
        Ok(())
    }

    pub fn unload_head(&mut self) {
        if self.vocabulary.take().is_some() {
            // SAFETY: the device is open and locked.
            unsafe { (self.table.unload_head)(self.handle().device) };
        }
    }

    /// Runs one run of layers, and with `logits` the head after it; or, with no run and no parts, the head alone.
    /// `angles` has each of the model's ropes, for all rows.
    pub fn forward<'a>(
        &self,
        run: Option<usize>,
        parts: impl Iterator<Item = Rows<'a>>,
        residual: &mut [f32],
        angles: impl Iterator<Item = &'a [f32]> + Clone,
        logits: Option<&mut [f32]>,
    ) -> Result<()> {
        let (handle, rows) = (&mut *self.handle(), residual.len() / self.width);
        handle.parts.clear();
        for Rows { state, position, rows, wanted } in parts {
            assert!(ptr::eq(&*state.device, self) && rows > 0 && wanted <= rows);
            let [position, rows, wanted] = [position, rows, wanted].map(|count| count as u32);
            handle.parts.push(abi::Part { state: state.state, position, rows, wanted });
        }
        handle.angles.clear();
        handle.angles.extend(angles.clone().map(<[f32]>::as_ptr));
        let total =
            |count: fn(&abi::Part) -> u32| run.map_or(rows, |_| handle.parts.iter().map(count).sum::<u32>() as _);
        assert!((1..=self.batch).contains(&rows) && total(|part| part.rows) == rows);
        assert!(run.map_or(logits.is_some(), |run| run < self.runs.len()));
        for &(rope, width) in run.iter().flat_map(|&run| &self.runs[run]) {
            assert_eq!(angles.clone().nth(rope).map(<[f32]>::len), Some(rows * width), "the angles of rope {rope}");
        }
        assert_eq!(residual.len(), rows * self.width);
        let room = self.vocabulary.map(|vocabulary| vocabulary * total(|part| part.wanted));
        assert!(logits.as_ref().is_none_or(|logits| Some(logits.len()) == room));
        let pass = abi::Pass {
            parts: handle.parts.as_ptr(),
            residual: residual.as_mut_ptr(),
            angles: handle.angles.as_ptr(),
            logits: logits.map_or(ptr::null_mut(), <[f32]>::as_mut_ptr),
            part_count: handle.parts.len() as u32,
            rows: rows as u32,
            run: run.map_or(abi::NO_RUN, |run| run as u32),
        };
        // SAFETY: the device is open and locked; the assertions tie the states to it, and the buffers to the counts.
        checked(|error| unsafe { (self.table.forward)(handle.device, &pass, error) }).map_err(|it| self.failed(it))
    }

    fn failed(&self, refusal: Refusal) -> Error {
        Error::Device(format!("{} failed: {}; --offload none runs without it", self.name, refusal.reason))
    }

    pub fn take_usage(&self, matrix_id: usize, phase: Phase) -> abi::Usage {
        let mut usage = abi::Usage::default();
        let phase = if phase == Phase::Prefill { abi::PREFILL } else { abi::DECODE };
        // SAFETY: the device is open and locked.
        unsafe { (self.table.take_usage)(self.handle().device, matrix_id as u32, phase, &mut usage) };
        usage
    }

    pub fn weight_bytes_sent(&self) -> u64 {
        // SAFETY: the device is open and locked.
        unsafe { (self.table.weight_bytes_sent)(self.handle().device) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every state holds the device, so none is left.
        unsafe { (self.table.close)(self.handle().device) };
    }
}

/// What a device remembers of one sequence.
pub struct DeviceState {
    device: Arc<Device>,
    state: *mut abi::State,
}

// SAFETY: the pointer is only passed to the plugin, under the device's lock.
unsafe impl Send for DeviceState {}
// SAFETY: likewise.
unsafe impl Sync for DeviceState {}

impl DeviceState {
    pub fn empty(device: &Arc<Device>) -> Result<Self> {
        Self::copy_of(device, ptr::null())
    }

    pub fn fork(&self) -> Result<Self> {
        Self::copy_of(&self.device, self.state)
    }

    fn copy_of(device: &Arc<Device>, source: *const abi::State) -> Result<Self> {
        let mut state = ptr::null_mut();
        // SAFETY: the device is open and locked, and the source is null or one of its live states.
        checked(|error| unsafe { (device.table.new_state)(device.handle().device, source, &mut state, error) })
            .map_err(|refusal| device.failed(refusal))?;
        Ok(Self { device: Arc::clone(device), state })
    }
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        // SAFETY: the device is open and locked, and the state is not used again.
        unsafe { (self.device.table.free_state)(self.device.handle().device, self.state) };
    }
}
