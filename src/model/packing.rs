//! Which weights are packed, where there is not room for all: at load, and for experts as they are used.

use widelane_plugin::popularity::Popularity;

use super::routing::Routing;
use crate::cpu::{Cpu, Matrix};
use crate::{Result, os};

/// Packs as much as `bytes` allow. Every token reads the dense matrices, so they come first. The rest of the room holds
/// the same share of each stack of experts.
pub fn pack_within(cpu: &mut Cpu, mut matrices: Vec<&mut Matrix>, mut bytes: u64) -> Result<()> {
    let size = |matrices: &[&mut Matrix], counts: fn(&Matrix) -> bool| -> u64 {
        matrices.iter().filter(|matrix| counts(matrix)).map(|matrix| matrix.packed_bytes() as u64).sum()
    };
    // Those that a device reads, or was timed against, are packed already.
    bytes = bytes.saturating_sub(size(&matrices, Matrix::is_packed));
    let mut take_room = |size: usize| bytes.checked_sub(size as u64).map(|left| bytes = left).is_some();
    matrices.retain(|matrix| !matrix.is_packed() && (matrix.is_routed() || take_room(matrix.packed_bytes())));
    if matrices.is_empty() {
        return Ok(());
    }
    let share_of_experts = bytes as f64 / size(&matrices, Matrix::is_routed).max(1) as f64;

    let bar = indicatif::ProgressBar::hidden();
    let started = std::time::Instant::now();
    bar.set_length(size(&matrices, |_| true));
    bar.set_style(
        indicatif::ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes}").expect("a valid template"),
    );
    let packed = cpu.pack(&mut matrices, share_of_experts, |bytes| {
        // A load from a warm page cache is over before a bar would help.
        if bar.is_hidden() && started.elapsed().as_secs() >= 1 {
            bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        bar.inc(bytes as u64);
    });
    bar.finish_and_clear();
    packed
}

/// Tells whether experts are coming from the disk. If they are not, asking for their pages only wastes time.
#[derive(Default)]
struct DiskWatch {
    reads: Option<u64>,
    quiet_passes: u32,
}

impl DiskWatch {
    /// One pass may find its experts in memory by chance.
    const PASSES_TO_SETTLE: u32 = 8;

    /// Takes the system's count of `reads` at each pass. Without one, the disk is taken to be in use.
    fn is_in_use(&mut self, reads: Option<u64>) -> bool {
        let is_quiet = reads.is_some() && reads == std::mem::replace(&mut self.reads, reads);
        self.quiet_passes = if is_quiet { self.quiet_passes.saturating_add(1) } else { 0 };
        self.quiet_passes < Self::PASSES_TO_SETTLE
    }
}

/// Keeps the most used of one mixture's experts packed.
pub struct ExpertCache {
    popularity: Popularity,
    disk: DiskWatch,
    /// These two are kept between passes so as not to allocate.
    picks: Vec<u32>,
    missing: Vec<usize>,
}

impl ExpertCache {
    pub fn new(experts: usize) -> Self {
        Self {
            popularity: Popularity::new(experts),
            disk: DiskWatch::default(),
            picks: Vec::new(),
            missing: Vec::new(),
        }
    }

    /// Asks for the pages of the picked experts that are not packed, and packs those that have come to be used more than
    /// some that are. The `matrices` must all have the same experts packed.
    pub fn prepare(&mut self, cpu: &mut Cpu, routing: &Routing, matrices: &[&Matrix]) {
        let Self { popularity, disk, picks, missing } = self;
        let is_packed = |expert: &usize| matrices[0].has_panels(*expert);
        missing.clear();
        missing.extend(routing.slots_by_expert().filter(|&(_, slots)| slots > 0).map(|(expert, _)| expert));
        missing.retain(|expert| !is_packed(expert));
        if disk.is_in_use(os::disk_reads()) {
            cpu.request_experts(matrices, missing);
        }

        picks.clear();
        picks.extend(routing.picks());
        popularity.observe(picks, routing.used());
        let packed = || (0..matrices[0].experts()).filter(is_packed);
        while let Some((newcomer, leaver)) = popularity.best_exchange(missing.iter().copied(), packed()) {
            matrices.iter().for_each(|matrix| cpu.replace_expert(matrix, leaver, newcomer));
            missing.retain(|&expert| expert != newcomer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Dispatch, Threads};
    use crate::gguf::Gguf;

    #[test]
    fn pages_are_asked_for_only_while_the_disk_is_read() {
        let mut watch = DiskWatch::default();
        let mut passes_that_ask = |reads| (0..20).filter(|_| watch.is_in_use(reads)).count();
        assert_eq!([Some(5), Some(5), Some(6), None].map(&mut passes_that_ask), [8, 0, 8, 20]);
        assert_eq!(os::disk_reads().is_some(), cfg!(any(target_os = "linux", target_os = "macos")));
    }

    #[test]
    fn the_most_used_experts_come_to_be_the_packed_ones() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/oracle/qwen3moe.gguf");
        let file = Gguf::open(path.as_ref()).unwrap();
        let mut dispatch = Dispatch::new(None, false, None).unwrap();
        let mut cpu = Cpu::new(Threads::exactly(2), dispatch.floats().0).unwrap();
        let mut matrices = ["gate", "up", "down"].map(|part| {
            let name = format!("blk.0.ffn_{part}_exps.weight");
            let tensor = file.tensors().iter().find(|tensor| tensor.name() == name).unwrap();
            Matrix::new(tensor.clone(), 0..tensor.dims()[1], &mut dispatch)
        });
        let experts = matrices[0].experts();
        let one: usize = matrices.iter().map(|matrix| matrix.packed_bytes() / experts).sum();
        pack_within(&mut cpu, matrices.iter_mut().collect(), 5 * one as u64 / 2).unwrap();

        let (mut cache, mut routing) = (ExpertCache::new(experts), Routing::default());
        let last = experts - 1;
        for (picks, tokens, packed) in [([2, last], 1, [0, 1]), ([2, last], 30, [2, last]), ([1, last], 300, [1, last])]
        {
            routing.adopt(&picks.map(|expert| expert as u32).repeat(tokens), experts, 2);
            cache.prepare(&mut cpu, &routing, &matrices.each_ref());
            for matrix in &matrices {
                assert_eq!(Vec::from_iter((0..experts).filter(|&expert| matrix.has_panels(expert))), packed);
            }
        }
    }
}
