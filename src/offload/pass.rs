//! One trip through a device, and the experts that it hands back to the host on the way.

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use super::table::{Table, checked};
use super::{Device, DeviceState, Pieces, abi, sublayers};
use crate::Result;

/// One sequence's consecutive rows in a pass.
pub struct Rows<'a> {
    pub state: &'a DeviceState,
    pub position: usize,
    pub rows: usize,
    pub wanted: usize,
}

pub struct DevicePass<'a> {
    /// Loaded sublayers, which for version 1 are one whole run; or none, for the head alone.
    pub sublayers: Range<usize>,
    pub residual: &'a mut [f32],
    pub layer_inputs: &'a [f32],
    /// If some of the sublayers are visitors, each sublayer's pieces for each part.
    pub visits: &'a [Pieces<'a>],
    /// Room for the logits, if the head is to follow.
    pub logits: Option<&'a mut [f32]>,
    pub experts: &'a mut dyn ExpertHost,
}

/// Runs the experts that a device has no weights for.
pub trait ExpertHost {
    /// The length of a row, and how many experts each row picks in `sublayer`.
    fn shape(&self, sublayer: usize) -> (usize, usize);

    /// For each pick that is not [`sublayers::NOT_ON_HOST`], writes that expert's output to the pick's row of `outputs`.
    fn run(&mut self, sublayer: usize, rows: &[f32], picks: &[u32], outputs: &mut [f32]);
}

/// It is valid for as long as `experts` is borrowed.
pub(super) fn host_for(experts: &mut &mut dyn ExpertHost) -> sublayers::Host {
    sublayers::Host { context: ptr::from_mut(experts).cast(), run_experts }
}

unsafe extern "C" fn run_experts(
    context: *mut c_void,
    sublayer: u32,
    residual: *const f32,
    rows: u32,
    picks: *const u32,
    outputs: *mut f32,
) -> abi::Status {
    let run = || {
        // SAFETY: the header has the plugin call this with the context from `host_for`, within the call that gave it.
        let experts = unsafe { &mut **context.cast::<&mut dyn ExpertHost>() };
        let (rows, (width, used)) = (rows as usize, experts.shape(sublayer as usize));
        // SAFETY: the header gives these lengths, and has the plugin leave the buffers alone meanwhile.
        let (residual, picks, outputs) = unsafe {
            let outputs = slice::from_raw_parts_mut(outputs, rows * used * width);
            (slice::from_raw_parts(residual, rows * width), slice::from_raw_parts(picks, rows * used), outputs)
        };
        experts.run(sublayer as usize, residual, picks, outputs);
    };
    catch_unwind(AssertUnwindSafe(run)).map_or(abi::FAILED, |()| abi::OK)
}

/// A pass's lists, kept so that decoding does not allocate.
#[derive(Default)]
pub(super) struct Lists {
    parts: Vec<abi::Part>,
    angles: Vec<*const f32>,
}

impl Device {
    /// `angles` has each of the model's ropes, for all rows. The head alone has no `parts`.
    pub fn forward<'a>(
        &self,
        pass: DevicePass<'_>,
        parts: impl Iterator<Item = Rows<'a>>,
        angles: impl Iterator<Item = &'a [f32]> + Clone,
    ) -> Result<()> {
        let DevicePass { sublayers, residual, layer_inputs, visits, logits, mut experts } = pass;
        let (handle, rows, head_alone) = (&mut *self.handle(), residual.len() / self.width, sublayers.is_empty());
        let lists = &mut handle.lists;
        lists.parts.clear();
        for Rows { state, position, rows, wanted } in parts {
            assert!(ptr::eq(&*state.device, self) && rows > 0 && wanted <= rows);
            let [position, rows, wanted] = [position, rows, wanted].map(|count| count as u32);
            lists.parts.push(abi::Part { state: state.state, position, rows, wanted });
        }
        lists.angles.clear();
        lists.angles.extend(angles.clone().map(<[f32]>::as_ptr));

        let total = |count: fn(&abi::Part) -> u32| {
            if head_alone { rows } else { lists.parts.iter().map(count).sum::<u32>() as usize }
        };
        assert!((1..=self.batch).contains(&rows) && total(|part| part.rows) == rows);
        assert!(residual.len() == rows * self.width && (!head_alone || logits.is_some()));
        let room = self.vocabulary.map(|vocabulary| vocabulary * total(|part| part.wanted));
        assert!(logits.as_ref().is_none_or(|logits| Some(logits.len()) == room));
        assert_eq!(self.loaded.range(sublayers.clone()).count(), sublayers.len());
        for (_, needs) in self.loaded.range(sublayers.clone()) {
            if let Some((rope, width)) = needs.rope {
                assert_eq!(angles.clone().nth(rope).map(<[f32]>::len), Some(rows * width), "the angles of rope {rope}");
            }
            assert!(needs.layer_inputs.is_none_or(|width| layer_inputs.len() == rows * width));
            assert!(!needs.visits || visits.len() == sublayers.len() * lists.parts.len());
        }

        let run = match self.table {
            _ if head_alone => abi::NO_RUN,
            Table::ByLayer(_) => self.runs.iter().position(|run| *run == sublayers).expect("a loaded run") as u32,
            Table::BySublayer(_) => 0,
        };
        let common = abi::Pass {
            parts: lists.parts.as_ptr(),
            residual: residual.as_mut_ptr(),
            angles: lists.angles.as_ptr(),
            logits: logits.map_or(ptr::null_mut(), <[f32]>::as_mut_ptr),
            part_count: lists.parts.len() as u32,
            rows: rows as u32,
            run,
        };
        let visits = Vec::from_iter(visits.iter().map(Pieces::described));
        let pass = sublayers::Pass {
            common,
            layer_inputs: if layer_inputs.is_empty() { ptr::null() } else { layer_inputs.as_ptr() },
            visits: if visits.is_empty() { ptr::null() } else { visits.as_ptr() },
            host: host_for(&mut experts),
            first: sublayers.start as u32,
            count: sublayers.len() as u32,
        };
        // SAFETY: the device is open and locked; the assertions tie the states to it, and the buffers to the counts.
        let ran = checked(|error| unsafe {
            match self.table {
                Table::ByLayer(table) => (table.forward)(handle.device, &pass.common, error),
                Table::BySublayer(table) => (table.forward)(handle.device, &pass, error),
            }
        });
        ran.map_err(|refusal| self.failed(refusal))
    }
}
