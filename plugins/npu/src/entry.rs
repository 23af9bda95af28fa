//! The table that the host calls. `csrc/widelane_plugin.h` says what each pointer holds and for how long; that is the
//! safety contract of every function here. Calls on a device never overlap, so its states may share pages by `Rc`.

use std::slice;

use crate::abi::{self, Cost, Status, Text};
use crate::boundary::{self, optional_text};
use crate::device::Device;
use crate::head::Head;
use crate::layers::{Part, State, scaled};
use crate::{Result, spec};

widelane_plugin::export_table!(exact: false);

/// Gives an error the status `failure`.
unsafe fn guarded(message: *mut Text, failure: Status, body: impl FnOnce() -> Result<()>) -> Status {
    // SAFETY: the host gives a place for the message.
    boundary::guarded(unsafe { &mut *message }, || body().map_err(|text| (failure, text)))
}

unsafe fn own<'a>(device: *mut abi::Device) -> &'a mut Device {
    // SAFETY: `open` made it, and no other call is using it.
    unsafe { &mut *device.cast() }
}

unsafe extern "C" fn open(
    options: *const abi::Options,
    device: *mut *mut abi::Device,
    info: *mut abi::DeviceInfo,
    error: *mut Text,
) -> Status {
    // SAFETY: the options are readable, and the rest writable.
    unsafe {
        guarded(error, abi::UNAVAILABLE, || {
            let options = &*options;
            let name = optional_text(options.device).map_or_else(|| "NPU".to_owned(), |name| name.to_uppercase());
            let cache = optional_text(options.cache_dir).map(Into::into);
            let (opened, about) = Device::open(&name, options.width as usize, options.batch as usize, cache)?;
            info.write(about);
            device.write(Box::into_raw(Box::new(opened)).cast());
            Ok(())
        })
    }
}

unsafe extern "C" fn close(device: *mut abi::Device) {
    // SAFETY: `open` boxed it, and this is its last use.
    drop(unsafe { Box::from_raw(device.cast::<Device>()) });
}

unsafe extern "C" fn check_layer(
    device: *mut abi::Device,
    layer: *const abi::Layer,
    cost: *mut Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the description is valid during the call.
    unsafe {
        guarded(reason, abi::DECLINED, || {
            spec::Layer::read(&*layer).map(|layer| *cost = own(device).layer_cost(&layer))
        })
    }
}

unsafe extern "C" fn check_head(
    device: *mut abi::Device,
    head: *const abi::Head,
    cost: *mut Cost,
    reason: *mut Text,
) -> Status {
    // SAFETY: the description is valid during the call.
    unsafe {
        guarded(reason, abi::DECLINED, || spec::Head::read(&*head).map(|head| *cost = own(device).head_cost(&head)))
    }
}

unsafe extern "C" fn load_layers(
    device: *mut abi::Device,
    layers: *const abi::Layer,
    count: u32,
    _context: u32,
    error: *mut Text,
) -> Status {
    // SAFETY: there are `count` descriptions, and nothing of them is kept.
    unsafe {
        guarded(error, abi::FAILED, || {
            let run = slice::from_raw_parts(layers, count as usize).iter().map(|layer| spec::Layer::read(layer));
            let Device { layers, compiler, tally, .. } = own(device);
            layers.load_run(compiler, tally, &run.collect::<Result<Vec<_>>>()?)
        })
    }
}

unsafe extern "C" fn load_head(device: *mut abi::Device, head: *const abi::Head, error: *mut Text) -> Status {
    // SAFETY: nothing of the description is kept.
    unsafe {
        guarded(error, abi::FAILED, || {
            let device = own(device);
            device.head = Some(Head::load(&mut device.compiler, &mut device.tally, &spec::Head::read(&*head)?)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn unload_head(device: *mut abi::Device) {
    // SAFETY: the device is open.
    unsafe { own(device) }.head = None;
}

unsafe extern "C" fn new_state(
    device: *mut abi::Device,
    source: *const abi::State,
    state: *mut *mut abi::State,
    _error: *mut Text,
) -> Status {
    // SAFETY: the source is null, or a state that this function made.
    unsafe {
        let new = source.cast::<State>().as_ref().map_or_else(|| own(device).layers.empty_state(), Clone::clone);
        state.write(Box::into_raw(Box::new(new)).cast());
    }
    abi::OK
}

unsafe extern "C" fn free_state(_device: *mut abi::Device, state: *mut abi::State) {
    // SAFETY: `new_state` boxed it, and this is its last use.
    drop(unsafe { Box::from_raw(state.cast::<State>()) });
}

unsafe extern "C" fn forward(device: *mut abi::Device, pass: *const abi::Pass, error: *mut Text) -> Status {
    // SAFETY: the pass is valid during the call.
    unsafe { guarded(error, abi::FAILED, || run_pass(own(device), &*pass)) }
}

unsafe fn run_pass(device: &mut Device, pass: &abi::Pass) -> Result<()> {
    let (rows, width) = (pass.rows as usize, device.width);
    device.tally.phase = if rows == 1 { abi::DECODE } else { abi::PREFILL };
    // SAFETY: the residual has `rows` rows, which nothing else touches during the call.
    let residual = unsafe { slice::from_raw_parts_mut(pass.residual, rows * width) };
    let wanted = if pass.run == abi::NO_RUN {
        residual.to_vec()
    } else {
        // SAFETY: as the caller promises.
        let mut parts = unsafe { read_parts(pass) };
        // SAFETY: each rope has a table with a row for each row of the pass.
        let angles =
            |rope: spec::Rope| unsafe { slice::from_raw_parts(*pass.angles.add(rope.index), rows * rope.rotated) };
        device.layers.forward(pass.run as usize, &mut parts, residual, angles, &mut device.tally)?;
        parts.iter().flat_map(|part| &residual[scaled(&part.wanted, width)]).copied().collect()
    };
    if pass.logits.is_null() {
        return Ok(());
    }
    let head = device.head.as_mut().ok_or("the host asked for logits from a head that is not loaded")?;
    // SAFETY: there is a row of logits for each wanted row.
    let logits = unsafe { slice::from_raw_parts_mut(pass.logits, wanted.len() / width * head.vocabulary) };
    head.forward(&wanted, logits, &mut device.tally)
}

unsafe fn read_parts(pass: &abi::Pass) -> Vec<Part<'_>> {
    let mut end = 0;
    let read = |part: &abi::Part| {
        let start = end;
        end += part.rows as usize;
        // SAFETY: `new_state` made the state, and no other part has it.
        let state = unsafe { &mut *part.state.cast() };
        Part { state, position: part.position as usize, rows: start..end, wanted: end - part.wanted as usize..end }
    };
    // SAFETY: there are `part_count` parts.
    unsafe { slice::from_raw_parts(pass.parts, pass.part_count as usize) }.iter().map(read).collect()
}

unsafe extern "C" fn take_usage(device: *mut abi::Device, matrix_id: u32, phase: u32, usage: *mut abi::Usage) {
    // SAFETY: the device is open, and the usage is writable.
    unsafe { usage.write(own(device).tally.take(matrix_id, phase)) }
}

unsafe extern "C" fn weight_bytes_sent(device: *mut abi::Device) -> u64 {
    // SAFETY: the device is open.
    unsafe { own(device) }.compiler.bytes_sent()
}
