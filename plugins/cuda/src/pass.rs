//! Runs one pass: readies the states, sends the upload, takes the plan's steps, and fetches the results.

use std::ops::Range;
use std::slice;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use crate::arguments::{KV_BLOCK, Part};
use crate::device::Device;
use crate::driver::Address;
use crate::experts::{Exchange, Rates};
use crate::load::FEWEST_SLOTS;
use crate::mover::Mover;
use crate::plan::{FEW_ROWS, Shape, Step, Upload};
use crate::state::State;
use crate::stored::{Converter, Direction};
use crate::streaming::Streaming;
use crate::sublayer::{Body, Place, Sublayer};
use crate::{Result, abi, sublayers};

/// About what one multiprocessor makes of the tensor cores over a whole layer.
const MULTIPLY_ADDS_A_SECOND: f64 = 0.3e12;
/// What streamed experts get of the link's rate, beside the outputs that the host hands back.
const SHARE_OF_LINK: f64 = 0.9;

/// The host's description of a pass, as slices.
struct Pass<'a> {
    described: &'a sublayers::Pass,
    shape: Shape,
    parts: &'a [abi::Part],
    /// The rows that need a result.
    wanted: Vec<u32>,
    /// For each part, room for the state of whichever visitor is running; or none.
    visitors: Vec<State>,
}

fn positions(part: &abi::Part) -> Range<usize> {
    part.position as usize..(part.position + part.rows) as usize
}

impl<'a> Pass<'a> {
    /// The pointers must be as the header describes.
    unsafe fn new(described: &'a sublayers::Pass) -> Self {
        let (common, head_alone) = (&described.common, described.common.run == abi::NO_RUN);
        let parts = match head_alone {
            true => &[],
            // SAFETY: by the caller's promise.
            false => unsafe { slice::from_raw_parts(common.parts, common.part_count as usize) },
        };
        let mut wanted = Vec::from_iter(0..if head_alone { common.rows } else { 0 });
        let mut end = 0;
        for part in parts {
            end += part.rows;
            wanted.extend(end - part.wanted..end);
        }
        let rows = common.rows as usize;
        let slots = |part: &abi::Part| (part.position as usize / KV_BLOCK + 1).next_power_of_two().max(FEWEST_SLOTS);
        let shape = Shape {
            sublayers: if head_alone {
                0..0
            } else {
                described.first as usize..(described.first + described.count) as usize
            },
            rows,
            parts: parts.len(),
            longest: parts.iter().map(|part| part.rows as usize).max().unwrap_or(0),
            slots: if rows == parts.len() && rows <= FEW_ROWS { parts.iter().map(slots).max().unwrap_or(0) } else { 0 },
            wanted: if common.logits.is_null() { 0 } else { wanted.len() },
        };
        Self { described, shape, parts, wanted, visitors: Vec::new() }
    }

    /// For each class of pages and each part: the part, with its table as an offset among all the tables; and those tables.
    /// The offset is from where block 0 would be listed, which for a window is before the table's start.
    fn page_tables(&self, resident_classes: usize) -> (Vec<Part>, Vec<Address>) {
        let (mut listed, mut tables) = (Vec::new(), Vec::new());
        for class in 0..=resident_classes {
            let mut first_row = 0;
            for (index, &abi::Part { state, position, rows, .. }) in self.parts.iter().enumerate() {
                let (state, class) = if class < resident_classes {
                    // SAFETY: `new` was promised that the states are live.
                    (Some(unsafe { &*state.cast::<State>() }), class)
                } else {
                    (self.visitors.get(index), 0)
                };
                let pages = state.map(|state| &state.pages[class]);
                let table = (tables.len().wrapping_sub(pages.map_or(0, |pages| pages.first)))
                    .wrapping_mul(size_of::<Address>());
                tables.extend(pages.into_iter().flat_map(|pages| pages.addresses()));
                let recurrent = state.map_or(0, State::recurrent);
                listed.push(Part { pages: table as u64, recurrent, first_row, rows, position, padding: 0 });
                first_row += rows;
            }
        }
        (listed, tables)
    }

    /// Copies what each part's rows see of a visitor's state to the device, or what they have added back to the host.
    fn move_state(&self, converter: &Converter<'_>, sublayer: &Sublayer, direction: Direction) -> Result<()> {
        let first_visit = (sublayer.index - self.shape.sublayers.start) * self.parts.len();
        for (index, (part, state)) in self.parts.iter().zip(&self.visitors).enumerate() {
            let Range { start, end } = positions(part);
            let span = if direction == Direction::ToDevice { (0, start) } else { (start / KV_BLOCK, end) };
            // SAFETY: `new` was promised an entry for each visitor and part.
            unsafe {
                converter.copy(sublayer, state, span, &*self.described.visits.add(first_visit + index), direction)
            }?;
        }
        Ok(())
    }
}

impl Device {
    /// # Safety
    /// The pass's pointers must be as the header describes.
    pub unsafe fn forward(&mut self, described: &sublayers::Pass) -> Result<()> {
        // SAFETY: by the caller's promise, here and for the two slices below.
        let mut pass = unsafe { Pass::new(described) };
        let (common, width) = (&described.common, self.limits.width);
        // SAFETY: see above.
        let residual = unsafe { slice::from_raw_parts_mut(common.residual, pass.shape.rows * width) };
        let logits = match self.head.as_ref().filter(|_| pass.shape.wanted > 0) {
            // SAFETY: see above.
            Some((head, _)) => unsafe {
                slice::from_raw_parts_mut(common.logits, pass.shape.wanted * head.matrix.rows)
            },
            None => &mut [],
        };

        self.prepare_states(&mut pass)?;
        let (parts, tables) = pass.page_tables(self.pools.classes.len());
        let upload = self.with_room(|device| device.provide_plan(&pass.shape, tables.len()))?;
        // Experts move only from here on, since making room may have emptied part of the cache.
        self.choose_streamed(&pass);
        let ran = self
            .streaming
            .begin_pass(pass.shape.sublayers.clone(), &mut self.mover, &self.library)
            .and_then(|()| self.send_upload(&pass, &upload, residual, &parts, &tables))
            .and_then(|()| self.take_steps(&pass, &upload, logits));
        // Even after a failure, nothing may still be reading the staged upload.
        ran.and(self.gpu.main.finish())?;

        if (1..=FEW_ROWS).contains(&pass.shape.wanted) {
            logits.copy_from_slice(&cast_slice(self.host_logits.contents())[..logits.len()]);
        } else if let (0, Some(&first)) = (pass.shape.wanted, pass.wanted.first()) {
            let start = first as usize * width;
            self.gpu.main.download(
                cast_slice_mut(&mut residual[start..]),
                self.upload.start + (start * size_of::<f32>()) as u64,
            )?;
        }
        Ok(())
    }

    fn prepare_states(&mut self, pass: &mut Pass<'_>) -> Result<()> {
        let has_visitors = self.sublayers.range(pass.shape.sublayers.clone()).any(|(_, it)| it.place == Place::Visitor);
        for part in pass.parts {
            // SAFETY: `Pass::new` was promised that the states are live, and that no two parts have the same one.
            let state = unsafe { &mut *part.state.cast::<State>() };
            self.with_room(|device| state.prepare(&device.gpu, &device.pools, positions(part)))?;
            if has_visitors {
                let mut room = State::default();
                self.with_room(|device| room.prepare(&device.gpu, &device.visitor_pools, 0..positions(part).end))?;
                pass.visitors.push(room);
            }
        }
        Ok(())
    }

    /// Has each mixture of the pass set its table, with as many experts streamed as the measured rates make worthwhile.
    fn choose_streamed(&mut self, pass: &Pass<'_>) {
        let rows = pass.shape.rows;
        let positions_seen: usize = pass.parts.iter().map(positions).map(|at| at.len() * (at.start + at.end) / 2).sum();
        let device_rate = self.limits.processors as f64 * MULTIPLY_ADDS_A_SECOND;
        for index in pass.shape.sublayers.clone() {
            if let Some(Body::Experts(experts)) =
                self.sublayers.get(&index).filter(|it| it.place == Place::Resident).map(|it| &it.body)
            {
                self.traffic.held_picks += (rows * experts.used) as u64;
            }
            let Some((guest, mixture)) =
                self.streaming.guests.get(&index).and_then(|guest| Some((guest, guest.mixture.as_ref()?)))
            else {
                continue;
            };
            let (buffer, buffer_bytes) = self.streaming.room(guest);
            let streamed = if rows > FEW_ROWS && mixture.sources.is_some() {
                let to_send = mixture.panel_bytes() as f64 / (SHARE_OF_LINK * self.link_bytes_per_second);
                let rates = Rates { to_send, ..self.rates };
                let busy = (rows * guest.multiply_adds + positions_seen * guest.multiply_adds_for_position) as f64
                    / device_rate;
                let picks = (rows * mixture.used) as f64 / mixture.count as f64;
                let worthwhile = rates.worth_streaming(mixture.count - mixture.held(), picks, busy);
                self.forced
                    .streamed
                    .unwrap_or(worthwhile)
                    .min((buffer_bytes - guest.matrix_bytes) / mixture.expert_bytes)
            } else {
                0
            };
            let room = buffer + guest.matrix_bytes as u64;
            self.streaming.mixture_mut(index).begin_pass(streamed, room);
        }
    }

    fn send_upload(
        &mut self,
        pass: &Pass<'_>,
        upload: &Upload,
        residual: &[f32],
        parts: &[Part],
        tables: &[Address],
    ) -> Result<()> {
        let staged = self.host_upload.contents();
        let mut stage = |at: usize, bytes: &[u8]| staged[at..][..bytes.len()].copy_from_slice(bytes);
        let rows_at = |start: *const f32, length: usize| {
            // SAFETY: `Pass::new` was promised that each such table has a row for each row of the pass.
            cast_slice(unsafe { slice::from_raw_parts(start, pass.shape.rows * length) })
        };
        stage(0, cast_slice(residual));
        for (&rope, &(at, length)) in &upload.angles {
            // SAFETY: likewise, that there is a table for each rope.
            stage(at, rows_at(unsafe { *pass.described.common.angles.add(rope) }, length));
        }
        if let Some((at, length)) = upload.layer_inputs {
            stage(at, rows_at(pass.described.layer_inputs, length));
        }
        for (&sublayer, mixture) in &upload.mixtures {
            stage(mixture.table, cast_slice(&self.streaming.mixture_mut(sublayer).table));
        }
        stage(upload.wanted, cast_slice(&pass.wanted[..pass.shape.wanted]));
        for (index, &part) in parts.iter().enumerate() {
            let pages = (self.upload.start + upload.pages as u64).wrapping_add(part.pages);
            stage(upload.parts + index * size_of::<Part>(), bytes_of(&Part { pages, ..part }));
        }
        stage(upload.pages, cast_slice(tables));
        self.exchange.begin_pass(upload.host_picks);
        if !upload.mixtures.is_empty() {
            self.admitted.await_on(&self.gpu)?;
        }
        self.gpu.main.upload(self.upload.start, &staged[..upload.pages + size_of_val(tables)])
    }

    fn take_steps(&mut self, pass: &Pass<'_>, upload: &Upload, logits: &mut [f32]) -> Result<()> {
        let Self {
            plans,
            gpu,
            library,
            limits,
            state_staging,
            sublayers,
            streaming,
            mover,
            exchange,
            admitted,
            traffic,
            rates,
            ..
        } = self;
        let converter = Converter { gpu, library, limits, staging: state_staging };
        let (plan, few) = (plans.start(&pass.shape), pass.shape.rows <= FEW_ROWS);
        let vocabulary = logits.len() / pass.shape.wanted.max(1);
        let picks_of = |sublayer: usize, used: usize| {
            let first = upload.mixtures[&sublayer].first_pick;
            first..first + pass.shape.rows * used
        };
        // Mixtures whose picks have not been learnt from. That is done while the device has other work.
        let mut unobserved: Vec<usize> = Vec::new();
        let mut learn = |unobserved: &mut Vec<usize>,
                         streaming: &mut Streaming,
                         exchange: &Exchange,
                         mover: &mut Mover|
         -> Result<()> {
            for sublayer in unobserved.drain(..) {
                let mixture = streaming.mixture_mut(sublayer);
                let picks = exchange.await_picks(gpu, picks_of(sublayer, mixture.used))?;
                mixture.observe(picks, traffic);
                if few && mixture.admit(picks, mover, library)? {
                    mover.mark(admitted)?;
                }
            }
            Ok(())
        };

        for (step, graph) in plan.steps.iter().zip(&mut plan.graphs) {
            match step {
                Step::Launches(launches) => {
                    let launch_all = || launches.iter().try_for_each(|launch| library.launch(&gpu.main, launch));
                    match graph {
                        Some(graph) => gpu.main.replay(graph)?,
                        None if few => gpu.main.replay(graph.insert(gpu.main.capture(launch_all)?))?,
                        None => launch_all()?,
                    }
                }
                Step::FetchLogits(from, rows) => {
                    gpu.main
                        .download(cast_slice_mut(&mut logits[rows.start * vocabulary..rows.end * vocabulary]), *from)?;
                }
                &Step::AwaitWeights(sublayer) => streaming.await_weights(gpu, sublayer)?,
                &Step::ReleaseWeights(sublayer) => streaming.release_weights(gpu, sublayer, mover, library)?,
                Step::FetchState(sublayer) => pass.move_state(&converter, &sublayers[sublayer], Direction::ToDevice)?,
                Step::ReturnState(sublayer) => pass.move_state(&converter, &sublayers[sublayer], Direction::ToHost)?,
                &Step::RunOnHost(sublayer) => {
                    let on_host = streaming.mixture_mut(sublayer).table.iter().filter(|&&place| place == 0).count();
                    if on_host > 0 {
                        learn(&mut unobserved, streaming, exchange, mover)?;
                    }
                    let mixture = streaming.mixture_mut(sublayer);
                    let (host, picks) = (&pass.described.host, picks_of(sublayer, mixture.used));
                    let for_each = picks.len() as f64 / mixture.count as f64;
                    let seconds =
                        if on_host > 0 { exchange.run_misses(gpu, host, sublayer, mixture, picks)? } else { 0.0 };
                    if !few {
                        rates.observe_host(on_host, for_each, seconds);
                    }
                    unobserved.push(sublayer);
                }
            }
        }
        learn(&mut unobserved, streaming, exchange, mover)
    }
}
