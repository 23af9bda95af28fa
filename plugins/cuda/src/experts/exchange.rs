//! What the device and the host hand each other of a mixture, through host memory that kernels reach directly.
//!
//! No kernel ever waits for the host. The host watches for a router's picks, and launches the rest of the pass once it
//! has written its outputs, so a crossing costs one launch.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::{Mixture, Side};
use crate::driver::Gpu;
use crate::memory::Pinned;
use crate::{Failure, Result, abi, sublayers};

const UNWRITTEN: u32 = u32::MAX;
/// Between this many looks at the picks, the driver is asked whether a kernel has failed.
const LOOKS_FOR_EACH_QUERY: usize = 2048;

#[derive(Default)]
pub struct Exchange {
    /// Each pick's expert, for every mixture of the pass.
    pub picks: Pinned,
    /// One mixture's rows of the residual, and the host's output for each pick.
    pub rows: Pinned,
    pub outputs: Pinned,
    for_host: Vec<u32>,
}

impl Exchange {
    /// For passes of up to `batch` rows of `width`.
    pub fn new<'a>(mixtures: impl Iterator<Item = &'a Mixture> + Clone, batch: usize, width: usize) -> Result<Self> {
        let used = mixtures.map(|mixture| mixture.used);
        let Some(most_used) = used.clone().max() else { return Ok(Self::default()) };
        Ok(Self {
            picks: Pinned::new(batch * used.sum::<usize>() * size_of::<u32>())?,
            rows: Pinned::new(batch * width * size_of::<f32>())?,
            outputs: Pinned::new(batch * most_used * width * size_of::<f32>())?,
            for_host: Vec::new(),
        })
    }

    pub fn begin_pass(&mut self, picks: usize) {
        if picks > 0 {
            bytemuck::cast_slice_mut(self.picks.contents())[..picks].fill(UNWRITTEN);
        }
    }

    /// Waits until a router that has been launched has written `range` of the picks.
    pub fn await_picks(&self, gpu: &Gpu, range: Range<usize>) -> Result<&[u32]> {
        assert!(range.end * size_of::<u32>() <= self.picks.bytes);
        let picks = self.picks.as_ptr::<u32>();
        for index in range.clone() {
            // SAFETY: within the buffer. The device writes whole words, which a volatile read sees.
            let is_written = || unsafe { picks.add(index).read_volatile() } != UNWRITTEN;
            while !(0..LOOKS_FOR_EACH_QUERY).any(|_| is_written()) {
                if gpu.main.is_idle()? && !is_written() {
                    return Err(Failure(abi::FAILED, "a router chose no experts".to_owned()));
                }
            }
        }
        fence(Ordering::Acquire);
        // SAFETY: the device has finished with this range, and only `begin_pass` writes it again.
        Ok(unsafe { std::slice::from_raw_parts(picks.add(range.start), range.len()) })
    }

    /// Has the host run those of the picks in `range` that are its own. Returns the seconds that it took.
    pub fn run_misses(
        &mut self,
        gpu: &Gpu,
        host: &sublayers::Host,
        sublayer: usize,
        mixture: &Mixture,
        range: Range<usize>,
    ) -> Result<f64> {
        let (mut for_host, picks) = (std::mem::take(&mut self.for_host), self.await_picks(gpu, range)?);
        let on_host = |(side, &expert)| if side == Side::Host { expert } else { sublayers::NOT_ON_HOST };
        for_host.clear();
        for_host.extend(mixture.sides(picks).zip(picks).map(on_host));
        self.for_host = for_host;
        let started = Instant::now();
        self.ask(host, sublayer, mixture)?;
        Ok(started.elapsed().as_secs_f64())
    }

    fn ask(&self, host: &sublayers::Host, sublayer: usize, mixture: &Mixture) -> Result<()> {
        if self.for_host.iter().all(|&expert| expert == sublayers::NOT_ON_HOST) {
            return Ok(());
        }
        let (rows, picks) = ((self.for_host.len() / mixture.used) as u32, self.for_host.as_ptr());
        // SAFETY: the host gave this function for the call that is running, and the buffers hold a whole batch. The device
        // has written the rows that have picks here, and reads the outputs only in a later launch.
        match unsafe {
            (host.run_experts)(host.context, sublayer as u32, self.rows.as_ptr(), rows, picks, self.outputs.as_ptr())
        } {
            abi::OK => Ok(()),
            _ => Err(Failure(abi::FAILED, "the host could not run its experts".to_owned())),
        }
    }

    /// Has the host run `rows` tokens that all pick these `experts`, which are at most as many as a token uses.
    pub fn rehearse(
        &mut self,
        host: &sublayers::Host,
        (sublayer, mixture): (usize, &Mixture),
        rows: usize,
        experts: &[u32],
    ) -> Result<()> {
        let expert = |pick: usize| experts.get(pick % mixture.used).copied().unwrap_or(sublayers::NOT_ON_HOST);
        self.for_host = (0..rows * mixture.used).map(expert).collect();
        self.ask(host, sublayer, mixture)
    }
}
