//! widelane's CUDA plugin. This file is the C boundary; `docs/cuda.md` gives the design.

mod arguments;
mod compile;
mod device;
mod driver;
mod kernel;
mod plan;
mod state;
mod weights;

use device::Device;
use state::State;
use widelane_plugin::abi::{self, Status, Text};
use widelane_plugin::boundary::{self, optional_text};

/// A status other than `OK`, and its message.
#[derive(Debug)]
struct Failure(Status, String);

type Result<T, E = Failure> = std::result::Result<T, E>;

widelane_plugin::export_table!(exact: true);

fn guarded(text: &mut Text, work: impl FnOnce() -> Result<()>) -> Status {
    boundary::guarded(text, || work().map_err(|Failure(status, message)| (status, message)))
}

/// Runs `work` with the device's context current on this thread. `text` may be null.
///
/// # Safety
/// `device` must have come from `open`, and be in no other call.
unsafe fn entered(device: *mut abi::Device, text: *mut Text, work: impl FnOnce(&mut Device) -> Result<()>) -> Status {
    let mut unread = Text::default();
    // SAFETY: by the caller's promise.
    let (device, text) = unsafe { (&mut *device.cast::<Device>(), text.as_mut().unwrap_or(&mut unread)) };
    guarded(text, || device.enter().and_then(|()| work(device)))
}

// Each function below relies on what the header promises of its arguments.

unsafe extern "C" fn open(
    options: *const abi::Options,
    device: *mut *mut abi::Device,
    info: *mut abi::DeviceInfo,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe {
        guarded(&mut *error, || {
            let (name, cache) = (optional_text((*options).device), optional_text((*options).cache_dir));
            let opened = Device::open(name.as_deref(), cache.map(Into::into), &*options)?;
            *info = opened.info()?;
            *device = Box::into_raw(Box::new(opened)).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn close(device: *mut abi::Device) {
    // SAFETY: it came from `open`, and is not used again.
    let device = unsafe { Box::from_raw(device.cast::<Device>()) };
    guarded(&mut Text::default(), move || device.enter());
}

unsafe extern "C" fn check_layer(
    device: *mut abi::Device,
    layer: *const abi::Layer,
    cost: *mut abi::Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, reason, |device| weights::check_layer(&device.limits, &*layer).map(|it| *cost = it)) }
}

unsafe extern "C" fn check_head(
    device: *mut abi::Device,
    head: *const abi::Head,
    cost: *mut abi::Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, reason, |device| weights::check_head(&device.limits, &*head).map(|it| *cost = it)) }
}

unsafe extern "C" fn load_layers(
    device: *mut abi::Device,
    layers: *const abi::Layer,
    count: u32,
    _context: u32,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.load_layers(std::slice::from_raw_parts(layers, count as usize))) }
}

unsafe extern "C" fn load_head(device: *mut abi::Device, head: *const abi::Head, error: *mut Text) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.load_head(&*head)) }
}

unsafe extern "C" fn unload_head(device: *mut abi::Device) {
    // SAFETY: the header's promises.
    unsafe {
        entered(device, std::ptr::null_mut(), |device| {
            device.unload_head();
            Ok(())
        })
    };
}

unsafe extern "C" fn new_state(
    _device: *mut abi::Device,
    source: *const abi::State,
    state: *mut *mut abi::State,
    _error: *mut Text,
) -> Status {
    // SAFETY: a source came from this function. Copying one only counts references, under the host's lock.
    unsafe { *state = Box::into_raw(Box::new(source.cast::<State>().as_ref().cloned().unwrap_or_default())).cast() };
    abi::OK
}

unsafe extern "C" fn free_state(_device: *mut abi::Device, state: *mut abi::State) {
    // SAFETY: it came from `new_state`, and is not used again. Its memory goes back to a pool, with no driver call.
    drop(unsafe { Box::from_raw(state.cast::<State>()) });
}

unsafe extern "C" fn forward(device: *mut abi::Device, pass: *const abi::Pass, error: *mut Text) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.forward(&*pass)) }
}

unsafe extern "C" fn take_usage(device: *mut abi::Device, matrix_id: u32, phase: u32, usage: *mut abi::Usage) {
    // SAFETY: the header's promises.
    unsafe { *usage = (*device.cast::<Device>()).take_usage(matrix_id, phase) };
}

unsafe extern "C" fn weight_bytes_sent(device: *mut abi::Device) -> u64 {
    // SAFETY: the header's promises.
    unsafe { (*device.cast::<Device>()).bytes_sent }
}
