//! What sublayers and the head cost, and putting them on the device.

use crate::arguments::KV_BLOCK;
use crate::device::{Device, with_slack};
use crate::experts::{Exchange, Mixture};
use crate::kernel::Kernel;
use crate::matrix::{ALIGNMENT, Matrix};
use crate::memory::{GRANULE, Locked, Memory, Pinned, footprint};
use crate::mover::Source;
use crate::plan::{FEW_ROWS, Places, Planner, Shape, Upload};
use crate::pool::with_waste;
use crate::reader::Reader;
use crate::stored::{conversion_of, staging_bytes};
use crate::streaming::Guest;
use crate::sublayer::{Body, Head, Home, Place, Sublayer};
use crate::{Failure, Result, abi, sublayers};

/// Slots come in powers of two from this one on, so that a graph serves many positions.
pub const FEWEST_SLOTS: usize = 4;
/// The address for a reading that only measures.
const NOWHERE: u64 = ALIGNMENT as u64;
/// More than any device has, and small enough to add up.
const NEVER_FITS: usize = 1 << 50;

/// The memory of a sublayer or of the head, and the matrices that its description names.
struct Allocation {
    memory: Memory,
    matrices_at: u64,
    matrices: Vec<Matrix>,
    matrix_bytes: usize,
}

impl Device {
    fn shape(sublayers: std::ops::Range<usize>, rows: usize, slots: usize) -> Shape {
        match sublayers.is_empty() {
            true => Shape { sublayers, rows, parts: 0, longest: 0, slots: 0, wanted: rows },
            false => Shape { sublayers, rows, parts: 1, longest: rows, slots, wanted: 0 },
        }
    }

    /// The buffers that a whole batch needs for one sublayer, or for the head.
    fn working_bytes(&self, sublayer: Option<&Sublayer>, head: Option<&Head>) -> usize {
        let shape = Self::shape(0..sublayer.iter().len(), self.limits.batch, 0);
        let upload = Upload::new(&self.limits, sublayer.into_iter(), 0, &shape);
        let mut planner = Planner::new(&self.limits, &shape, &upload, Places::default());
        sublayer.inspect(|sublayer| planner.sublayer(sublayer));
        head.inspect(|head| planner.head(head));
        // Other sublayers add their angles and inputs to the upload, which a second copy of it allows for.
        footprint(planner.scratch_bytes) + footprint(with_slack(2 * upload.pages)) + 4 * GRANULE
    }

    /// # Safety
    /// The sublayer's pointers must be as the header describes.
    pub unsafe fn check_sublayer(&self, described: &sublayers::Sublayer) -> Result<sublayers::Cost> {
        let mut reader = Reader::new(&self.limits, NOWHERE);
        // SAFETY: by the caller's promise.
        let sublayer = unsafe { reader.sublayer(described) }?;
        let (mut fixed, mut token, mut experts) = (footprint(reader.vector_bytes + reader.matrix_bytes), 0, 0);
        match &sublayer.body {
            Body::Attention(attention) if sublayer.has_state() => {
                let page = with_waste(attention.page_bytes(self.limits.kv_bytes));
                // A sequence's last page is partly empty, and so is a window's first.
                match attention.window() {
                    Some(window) => fixed += page * ((window + self.limits.batch).div_ceil(KV_BLOCK) + 2),
                    None => (fixed, token) = (fixed + page, page.div_ceil(KV_BLOCK)),
                }
            }
            Body::Delta(delta) => fixed += delta.state_bytes(),
            Body::Experts(_) if self.forced.cached.is_some() => experts = NEVER_FITS,
            Body::Experts(own) => experts = footprint(own.count * own.expert_bytes),
            Body::Attention(_) | Body::Ffn(_) | Body::LayerInput(_) => {}
        }
        let working = self.working_bytes(Some(&sublayer), None) + staging_bytes(&sublayer, &self.limits);
        let common = abi::Cost { fixed_bytes: fixed as u64, token_bytes: token as u64, working_bytes: working as u64 };
        Ok(sublayers::Cost { common, expert_bytes: experts as u64 })
    }

    /// # Safety
    /// The head's pointers must be as the header describes.
    pub unsafe fn check_head(&self, described: &abi::Head) -> Result<abi::Cost> {
        let mut reader = Reader::new(&self.limits, NOWHERE);
        // SAFETY: by the caller's promise.
        let head = unsafe { reader.head(described) }?;
        let (fixed, working) =
            (footprint(reader.vector_bytes + reader.matrix_bytes), self.working_bytes(None, Some(&head)));
        Ok(abi::Cost { fixed_bytes: fixed as u64, token_bytes: 0, working_bytes: working as u64 })
    }

    /// Reads a description into one allocation: its vectors, which are sent, and then room for any matrices that `stay`.
    fn allocate<T>(&self, stay: bool, read: impl Fn(&mut Reader<'_>) -> Result<T>) -> Result<(T, Allocation)> {
        let mut sizes = Reader::new(&self.limits, NOWHERE);
        read(&mut sizes)?;
        let memory = self.gpu.allocate(sizes.vector_bytes + if stay { sizes.matrix_bytes } else { 0 })?;
        let mut reader = Reader::new(&self.limits, memory.start);
        let outcome = read(&mut reader)?;
        for &(address, values) in &reader.vectors {
            self.gpu.main.upload(address, bytemuck::cast_slice(values))?;
        }
        let Reader { matrices, matrix_bytes, vector_bytes, .. } = reader;
        Ok((outcome, Allocation { matrices_at: memory.start + vector_bytes as u64, memory, matrices, matrix_bytes }))
    }

    /// Sends weights whose panels the host may free when the load's call returns.
    fn send_now(&mut self, sources: &[Source], places: &[(usize, u64)]) -> Result<()> {
        let sent = sources.iter().try_for_each(|&source| self.mover.send(&self.library, source, places));
        sent.and(self.mover.finish()).and(self.gpu.main.finish())
    }

    fn provide_packers(&mut self, sources: &[Source]) -> Result<()> {
        self.library.provide(&self.gpu, &Vec::from_iter(sources.iter().map(|source| Kernel::Pack(source.matrix.ty))))
    }

    /// # Safety
    /// The pointers must be as the header describes.
    pub unsafe fn load_sublayer(
        &mut self,
        described: &sublayers::Sublayer,
        lodging: &sublayers::Lodging,
    ) -> Result<()> {
        let place = match lodging.place {
            sublayers::RESIDENT => Place::Resident,
            sublayers::SHARED => Place::Shared,
            _ => Place::Visitor,
        };
        // SAFETY: by the caller's promise.
        let (sublayer, Allocation { memory, matrices_at, matrices, matrix_bytes }) =
            self.allocate(place != Place::Visitor, |reader| unsafe { reader.sublayer(described) })?;
        let mut sublayer = Sublayer { place, matrices_at, ..sublayer };
        self.weights.push(memory);
        let source = |matrix: Matrix| Source {
            matrix,
            // SAFETY: the lodging has an entry for each of the sublayer's matrices.
            panels: unsafe { *lodging.panels.add((matrix.id - lodging.first_id) as usize) }.cast(),
        };
        let sources = Vec::from_iter(matrices.into_iter().map(source));
        self.provide_packers(&sources)?;
        if lodging.kept_bytes > 0 {
            // SAFETY: the host keeps this range until the device is closed.
            self.lock(unsafe { Locked::new(lodging.kept, lodging.kept_bytes as usize) });
        }

        let mut guest = Guest::default();
        match place {
            Place::Visitor => (guest.matrices, guest.matrix_bytes) = (sources, matrix_bytes),
            Place::Resident | Place::Shared => self.send_now(&sources, &[(0, matrices_at)])?,
        }
        if let Body::Experts(experts) = &mut sublayer.body {
            let routed = Vec::from_iter(experts.routed.matrices().into_iter().map(source));
            self.provide_packers(&routed)?;
            if place == Place::Resident {
                let memory = self.gpu.allocate(experts.count * experts.expert_bytes)?;
                experts.first = memory.start;
                self.weights.push(memory);
                self.send_now(
                    &routed,
                    &Vec::from_iter((0..experts.count).zip((experts.first..).step_by(experts.expert_bytes))),
                )?;
            } else {
                guest.mixture =
                    Some(Mixture::new(experts, routed.iter().all(|source| !source.panels.is_null()).then_some(routed)));
            }
        }
        if place == Place::Visitor || guest.mixture.is_some() {
            guest.buffer = self.streaming.guests.len() % 2;
            self.streaming.guests.insert(sublayer.index, guest);
        }
        sublayer.home = self.make_home(&sublayer)?;
        self.sublayers.insert(sublayer.index, sublayer);
        self.gpu.main.finish()
    }

    /// Without the lock, copies still work, through the driver's own buffers.
    fn lock(&mut self, locked: Result<Locked>) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        match locked {
            Ok(locked) => self.locked.push(locked),
            Err(Failure(_, why)) => {
                ONCE.call_once(|| eprintln!("warning: cannot pin the host's weights, so streaming them is slow: {why}"))
            }
        }
    }

    /// Makes room for the sublayer's state in the pools' pieces. Visitors run one at a time, so they share their room.
    fn make_home(&mut self, sublayer: &Sublayer) -> Result<Home> {
        let visits = sublayer.place == Place::Visitor;
        let pools = if visits { &mut self.visitor_pools } else { &mut self.pools };
        let (class, pool, bytes) = match &sublayer.body {
            Body::Attention(attention) if let Some(owner) = attention.cache_of => {
                let owner = self.sublayers.get(&owner).filter(|owner| !visits && owner.place != Place::Visitor);
                return owner
                    .map(|owner| owner.home)
                    .ok_or_else(|| Failure(abi::FAILED, "a shared cache is not on the device".into()));
            }
            Body::Attention(attention) => {
                let class = pools.class_for(attention.window().filter(|_| !visits));
                (class, &mut pools.classes[class].pages, attention.page_bytes(self.limits.kv_bytes))
            }
            Body::Delta(delta) => (0, &mut pools.recurrent, delta.state_bytes()),
            Body::Ffn(_) | Body::Experts(_) | Body::LayerInput(_) => return Ok(Home::default()),
        };
        let offset = if visits { 0 } else { pool.bytes };
        pool.bytes = pool.bytes.max(offset + bytes);
        Ok(Home { class, offset })
    }

    /// # Safety
    /// The pointers must be as the header describes.
    pub unsafe fn load_head(&mut self, described: &abi::Head, panels: *const u8) -> Result<()> {
        // SAFETY: by the caller's promise.
        let (mut head, allocation) = self.allocate(true, |reader| unsafe { reader.head(described) })?;
        head.matrix.tiles = allocation.matrices_at;
        let sources = [Source { matrix: head.matrix, panels }];
        self.provide_packers(&sources)?;
        self.send_now(&sources, &[(0, 0)])?;
        self.plans.forget();
        self.host_logits = Pinned::new(FEW_ROWS.min(self.limits.batch) * head.matrix.rows * size_of::<f32>())?;
        self.head = Some((head, allocation.memory));
        self.rehearse(0..0)
    }

    pub fn unload_head(&mut self) {
        self.plans.forget();
        (self.head, self.host_logits) = (None, Pinned::default());
    }

    /// Plans the largest pass and the smallest, so that a lack of memory or a failure to compile shows at load.
    fn rehearse(&mut self, sublayers: std::ops::Range<usize>) -> Result<()> {
        let mut passes = [(self.limits.batch, 0), (1, FEWEST_SLOTS)].into_iter();
        passes
            .try_for_each(|(rows, slots)| self.provide_plan(&Self::shape(sublayers.clone(), rows, slots), 0).map(drop))
    }

    pub fn finish_load(&mut self, context: usize, host: &sublayers::Host) -> Result<()> {
        self.plans.forget();
        let conversions = self.sublayers.values().filter_map(|sublayer| conversion_of(sublayer, &self.limits));
        self.library.provide(&self.gpu, &Vec::from_iter(conversions.map(|(kernel, _)| kernel)))?;
        let staging = self.sublayers.values().map(|sublayer| staging_bytes(sublayer, &self.limits)).max();
        self.state_staging = self.gpu.zeroed(staging.unwrap_or(0))?;
        self.exchange = Exchange::new(self.streaming.mixtures(), self.limits.batch, self.limits.width)?;
        self.count_work();
        self.rehearse(0..self.sublayers.keys().last().map_or(0, |last| last + 1))?;
        if !self.streaming.guests.is_empty() {
            self.share_with_host(context, host)?;
        }
        self.bytes_loaded = Some(self.mover.bytes_moved);
        Ok(())
    }
}
