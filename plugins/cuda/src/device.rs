//! A GPU with one model's weights, and the memory that its passes use.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::compile::{Compiler, Library};
use crate::driver::{Address, Gpu};
use crate::experts::{Exchange, Mixture, Rates};
use crate::forced::Forced;
use crate::memory::{Locked, Memory, Pinned};
use crate::mover::{Arrival, Mover};
use crate::plan::{Places, Planner, Shape, Upload};
use crate::plans::{Plan, Plans};
use crate::pool::UNTAKEN_BYTES;
use crate::state::{Pools, State};
use crate::stored::{Converter, Direction};
use crate::streaming::Streaming;
use crate::sublayer::{Body, Head, Limits, Sublayer};
use crate::{Failure, Result, abi, sublayers};

pub struct Device {
    pub limits: Limits,
    pub sublayers: BTreeMap<usize, Sublayer>,
    pub head: Option<(Head, Memory)>,
    /// They hold the addresses of the buffers below.
    pub plans: Plans,
    pub upload: Memory,
    pub scratch: Memory,
    pub host_upload: Pinned,
    pub host_logits: Pinned,
    pub exchange: Exchange,

    pub pools: Pools,
    /// For the state of whichever visitor is running.
    pub visitor_pools: Pools,
    /// What states pass through on their way to and from the host's form.
    pub state_staging: Memory,

    pub mover: Mover,
    /// Marks the experts that were last copied into the cache.
    pub admitted: Arrival,
    pub streaming: Streaming,
    pub link_bytes_per_second: f64,
    /// The host's side of them; each mixture has its own time to send.
    pub rates: Rates,
    pub forced: Forced,
    pub traffic: sublayers::Traffic,
    /// What the mover had moved when the load was finished.
    pub bytes_loaded: Option<u64>,

    /// The loaded sublayers' weights, and the host's panels that are read after the load.
    pub weights: Vec<Memory>,
    pub locked: Vec<Locked>,
    pub library: Library,
    /// Last, so that its context outlives all the above.
    pub gpu: Gpu,
}

impl Device {
    pub fn open(name: Option<&str>, cache: Option<PathBuf>, options: &sublayers::Options) -> Result<Self> {
        let name = name.unwrap_or("0");
        let ordinal = name.trim_start_matches("cuda:").parse();
        let unknown = |_| Failure(abi::UNAVAILABLE, format!("--offload-device must be a GPU's number, not {name}"));
        let gpu = Gpu::open(ordinal.map_err(unknown)?, Some(options.memory_limit as usize).filter(|&limit| limit > 0))?;
        if options.panel_layout != sublayers::PANEL_LAYOUT {
            return Err(Failure(
                abi::UNAVAILABLE,
                "the program packs weights in another way; build both from one source".into(),
            ));
        }
        let library = Library::new(Compiler::new(gpu.architecture, gpu.version / 1000, cache)?);
        let mover = Mover::new(&gpu).map_err(|failure| gpu.explain_limit(failure))?;
        Ok(Self {
            limits: Limits {
                width: options.common.width as usize,
                batch: options.common.batch as usize,
                kv_bytes: if options.common.kv_type == abi::KV_Q8 { 1 } else { 2 },
                shared_bytes: gpu.shared_bytes,
                processors: gpu.processors,
            },
            sublayers: BTreeMap::new(),
            head: None,
            plans: Plans::default(),
            upload: Memory::default(),
            scratch: Memory::default(),
            host_upload: Pinned::default(),
            host_logits: Pinned::default(),
            exchange: Exchange::default(),
            pools: Pools::default(),
            visitor_pools: Pools::default(),
            state_staging: Memory::default(),
            link_bytes_per_second: mover.measure_link()?,
            mover,
            admitted: Arrival::new()?,
            streaming: Streaming::default(),
            rates: Rates::default(),
            forced: Forced::from_environment()?,
            traffic: sublayers::Traffic::default(),
            bytes_loaded: None,
            weights: Vec::new(),
            locked: Vec::new(),
            library,
            gpu,
        })
    }

    pub fn info(&self) -> sublayers::DeviceInfo {
        let (gpu, (major, minor)) = (&self.gpu, self.library.compiler.version());
        let common = abi::DeviceInfo {
            name: format!("cuda:{}", gpu.ordinal).as_str().into(),
            description: format!("{}, sm_{}, NVRTC {major}.{minor}", gpu.name, gpu.architecture).as_str().into(),
            free_bytes: gpu.account.left().saturating_sub(UNTAKEN_BYTES) as u64,
            exact: 1,
            longest_context: 0,
        };
        sublayers::DeviceInfo { common, link_bytes_per_second: self.link_bytes_per_second as u64 }
    }

    pub fn traffic(&self) -> sublayers::Traffic {
        let resident = self.sublayers.values().filter(|sublayer| sublayer.hosted_experts().is_none());
        let resident: usize =
            resident.map(|it| if let Body::Experts(experts) = &it.body { experts.count } else { 0 }).sum();
        sublayers::Traffic {
            bytes_streamed: self.traffic.bytes_streamed
                + self.bytes_loaded.map_or(0, |loaded| self.mover.bytes_moved - loaded),
            held_experts: (resident + self.streaming.mixtures().map(Mixture::held).sum::<usize>()) as u64,
            experts: (resident + self.streaming.mixtures().map(|mixture| mixture.count).sum::<usize>()) as u64,
            peak_bytes: self.gpu.peak_bytes() as u64,
            ..self.traffic
        }
    }

    /// The classes of pages that a pass lists: those of resident states, and then the visitors'.
    pub fn classes(&self) -> usize {
        self.pools.classes.len() + 1
    }

    /// Repeats `work` for as long as it lacks memory and something that is only kept for speed can give way.
    pub fn with_room<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            match work(self) {
                Err(Failure(abi::NO_MEMORY, _)) if self.give_way()? => {}
                outcome => return outcome,
            }
        }
    }

    /// Frees spare pieces of state, or else part of the largest cache of experts. Says whether it freed anything.
    fn give_way(&mut self) -> Result<bool> {
        self.mover.finish().and(self.gpu.main.finish())?;
        if self.pools.free_spares() | self.visitor_pools.free_spares() {
            return Ok(true);
        }
        let mixtures = self.streaming.guests.values_mut().filter_map(|guest| guest.mixture.as_mut());
        Ok(mixtures
            .filter(|mixture| mixture.held() > 0)
            .max_by_key(|mixture| mixture.held())
            .map(Mixture::give_way)
            .is_some())
    }

    /// Makes sure of a plan for `shape`, and of room for it with this many entries in its page tables.
    pub fn provide_plan(&mut self, shape: &Shape, pages: usize) -> Result<Upload> {
        let sublayers = self.sublayers.range(shape.sublayers.clone()).map(|(_, sublayer)| sublayer);
        let upload = Upload::new(&self.limits, sublayers.clone(), self.classes(), shape);
        let bytes = upload.pages + pages * size_of::<Address>();
        if bytes > self.upload.bytes {
            self.plans.forget();
            self.upload = Memory::default();
            let bytes = with_slack(bytes);
            (self.upload, self.host_upload) = (self.gpu.zeroed(bytes)?, Pinned::new(bytes)?);
        }
        while !self.plans.has(shape) {
            let places = Places {
                upload: self.upload.start,
                scratch: self.scratch.start,
                host_logits: self.host_logits.address,
                host_picks: self.exchange.picks.address,
                host_rows: self.exchange.rows.address,
                host_outputs: self.exchange.outputs.address,
            };
            let mut planner = Planner::new(&self.limits, shape, &upload, places);
            sublayers.clone().for_each(|sublayer| planner.sublayer(sublayer));
            self.head.iter().for_each(|(head, _)| planner.head(head));
            let Planner { steps, scratch_bytes, .. } = planner;
            if scratch_bytes > self.scratch.bytes {
                self.plans.forget();
                self.scratch = Memory::default();
                self.scratch = self.gpu.zeroed(scratch_bytes)?;
                continue;
            }
            let plan = Plan::new(steps);
            self.library.provide(&self.gpu, plan.launches().map(|launch| &launch.kernel))?;
            self.plans.insert(shape.clone(), plan);
        }
        Ok(upload)
    }

    pub fn converter(&self) -> Converter<'_> {
        Converter { gpu: &self.gpu, library: &self.library, limits: &self.limits, staging: &self.state_staging }
    }

    /// # Safety
    /// The pieces must be as the header describes.
    pub unsafe fn export_state(
        &self,
        state: &State,
        sublayer: usize,
        tokens: usize,
        pieces: &sublayers::Pieces,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.converter().copy(&self.sublayers[&sublayer], state, (0, tokens), pieces, Direction::ToHost) }
    }

    /// # Safety
    /// The pieces must be as the header describes.
    pub unsafe fn import_state(
        &mut self,
        state: &mut State,
        sublayer: usize,
        tokens: usize,
        pieces: &sublayers::Pieces,
    ) -> Result<()> {
        let blocks = pieces.first as usize..(pieces.first + pieces.count) as usize;
        self.with_room(|Self { sublayers, gpu, pools, .. }| match &sublayers[&sublayer] {
            Sublayer { body: Body::Attention(_), home, .. } => state.hold(gpu, pools, home.class, blocks.clone()),
            _ => state.prepare_recurrent(gpu, pools),
        })?;
        // SAFETY: by the caller's promise.
        unsafe { self.converter().copy(&self.sublayers[&sublayer], state, (0, tokens), pieces, Direction::ToDevice) }?;
        self.gpu.main.finish()
    }
}

/// The upload's buffer has room to grow, since moving it costs every plan.
pub fn with_slack(upload_bytes: usize) -> usize {
    upload_bytes + upload_bytes / 4 + (64 << 10)
}

impl Drop for Device {
    /// Copies may still be reading the host's panels.
    fn drop(&mut self) {
        let _ = self.mover.finish();
    }
}
