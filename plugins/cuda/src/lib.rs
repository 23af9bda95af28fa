//! widelane's CUDA plugin. This file is the C boundary; `docs/cuda.md` gives the design.

mod arguments;
mod code_books;
mod compile;
mod device;
mod driver;
mod experts;
mod forced;
mod kernel;
mod load;
mod matrix;
mod memory;
mod mover;
mod nvrtc;
mod pass;
mod plan;
mod plans;
mod pool;
mod reader;
mod sharing;
mod state;
mod stored;
mod streaming;
mod sublayer;

use std::ffi::c_void;

use device::Device;
use state::State;
use widelane_plugin::abi::{self, Status, Text};
use widelane_plugin::boundary::{self, optional_text};
use widelane_plugin::sublayers;

/// A status other than `OK`, and its message.
#[derive(Debug)]
struct Failure(Status, String);

type Result<T, E = Failure> = std::result::Result<T, E>;

#[unsafe(no_mangle)]
extern "C" fn widelane_plugin() -> *const sublayers::Plugin {
    static TABLE: sublayers::Plugin = sublayers::Plugin {
        size: size_of::<sublayers::Plugin>() as u32,
        abi_version: sublayers::ABI_VERSION_2,
        exact: 1,
        open,
        close,
        check_sublayer,
        check_head,
        load_sublayer,
        load_head,
        unload_head,
        finish_load,
        new_state,
        free_state,
        export_state,
        import_state,
        forward,
        take_usage,
        weight_bytes_sent,
        traffic,
    };
    &TABLE
}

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
    guarded(text, || device.gpu.enter().and_then(|()| work(device)))
}

// Each function below relies on what the header promises of its arguments.

unsafe extern "C" fn open(
    options: *const sublayers::Options,
    device: *mut *mut abi::Device,
    info: *mut sublayers::DeviceInfo,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe {
        guarded(&mut *error, || {
            let (name, cache) = (optional_text((*options).common.device), optional_text((*options).common.cache_dir));
            let opened = Device::open(name.as_deref(), cache.map(Into::into), &*options)?;
            *info = opened.info();
            *device = Box::into_raw(Box::new(opened)).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn close(device: *mut abi::Device) {
    // SAFETY: it came from `open`, and is not used again.
    let device = unsafe { Box::from_raw(device.cast::<Device>()) };
    guarded(&mut Text::default(), move || device.gpu.enter());
}

unsafe extern "C" fn check_sublayer(
    device: *mut abi::Device,
    sublayer: *const sublayers::Sublayer,
    cost: *mut sublayers::Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, reason, |device| device.check_sublayer(&*sublayer).map(|it| *cost = it)) }
}

unsafe extern "C" fn check_head(
    device: *mut abi::Device,
    head: *const abi::Head,
    cost: *mut abi::Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, reason, |device| device.check_head(&*head).map(|it| *cost = it)) }
}

unsafe extern "C" fn load_sublayer(
    device: *mut abi::Device,
    sublayer: *const sublayers::Sublayer,
    lodging: *const sublayers::Lodging,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.load_sublayer(&*sublayer, &*lodging)) }
}

unsafe extern "C" fn load_head(
    device: *mut abi::Device,
    head: *const abi::Head,
    panels: *const c_void,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.load_head(&*head, panels.cast())) }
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

unsafe extern "C" fn finish_load(
    device: *mut abi::Device,
    context: u32,
    host: *const sublayers::Host,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.finish_load(context as usize, &*host)) }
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

unsafe extern "C" fn export_state(
    device: *mut abi::Device,
    state: *const abi::State,
    sublayer: u32,
    tokens: u32,
    pieces: *const sublayers::Pieces,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe {
        entered(device, error, |device| {
            device.export_state(&*state.cast(), sublayer as usize, tokens as usize, &*pieces)
        })
    }
}

unsafe extern "C" fn import_state(
    device: *mut abi::Device,
    state: *mut abi::State,
    sublayer: u32,
    tokens: u32,
    pieces: *const sublayers::Pieces,
    error: *mut Text,
) -> Status {
    // SAFETY: the header's promises.
    unsafe {
        entered(device, error, |device| {
            device.import_state(&mut *state.cast(), sublayer as usize, tokens as usize, &*pieces)
        })
    }
}

unsafe extern "C" fn forward(device: *mut abi::Device, pass: *const sublayers::Pass, error: *mut Text) -> Status {
    // SAFETY: the header's promises.
    unsafe { entered(device, error, |device| device.forward(&*pass)) }
}

unsafe extern "C" fn take_usage(device: *mut abi::Device, matrix_id: u32, phase: u32, usage: *mut abi::Usage) {
    // SAFETY: the header's promises.
    unsafe { *usage = (*device.cast::<Device>()).plans.take_usage(matrix_id, phase) };
}

unsafe extern "C" fn weight_bytes_sent(device: *mut abi::Device) -> u64 {
    // SAFETY: the header's promises.
    let device = unsafe { &*device.cast::<Device>() };
    device.bytes_loaded.unwrap_or(device.mover.bytes_moved)
}

unsafe extern "C" fn traffic(device: *mut abi::Device, traffic: *mut sublayers::Traffic) {
    // SAFETY: the header's promises.
    unsafe { *traffic = (*device.cast::<Device>()).traffic() };
}
