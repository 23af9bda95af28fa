//! Chooses a kernel from the table for each tensor type and phase, and remembers why.

pub mod host;
pub mod loop_trials;
mod timing_cache;
pub mod trials;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::dispatch::loop_trials::{loop_results, try_operation};
use crate::dispatch::timing_cache::TimingCache;
use crate::dispatch::trials::{KernelTrial, find_kernel};
use crate::drivers::floats::Floats;
use crate::{Host, Isa};
use widelane_base::gguf::TensorType;
use widelane_base::{Error, Result};
use widelane_kernels::{Job, MatmulFn, Phase, Signature, withheld_isa};

/// A narrower GEMM must take less than this share of a wider one's time to be chosen.
const PREFILL_TIE: f64 = 0.95;
/// A matvec is timed in cache but will wait for memory, and the prefetches that slow it in one speed it in the other.
const DECODE_TIE: f64 = 0.6;
/// Enough tokens for every GEMM to stage its weights, and to have a partial tile after its full ones.
const STAGED_TOKENS: usize = 59;
/// A whole number of every GEMM's tiles, which have 2, 3, 4, 6, 8 or 16 tokens.
const TIMED_TOKENS: usize = 96;
/// Kernels to treat as absent, such as `Q4_K:prefill:avx2,Q6_K:decode:avx2`. It shows what the report would catch.
const WITHOUT_VARIABLE: &str = "WIDELANE_WITHOUT_KERNELS";

/// The float loops that the report follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Attention,
    Convolution,
    DeltaRule,
    Elementwise,
    Indexer,
    LatentAttention,
    StateScan,
}

impl Operation {
    pub const ALL: [Self; 7] = [
        Self::Attention,
        Self::Convolution,
        Self::DeltaRule,
        Self::Elementwise,
        Self::Indexer,
        Self::LatentAttention,
        Self::StateScan,
    ];

    pub fn name(self) -> &'static str {
        ["attention", "convolution", "delta_rule", "elementwise", "indexer", "latent_attention", "state_scan"]
            [self as usize]
    }
}

/// A candidate's speed on a panel in cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The candidate.
    pub isa: Isa,
    /// Billions of multiply-adds a second, on one thread.
    pub gmacs: f64,
}

/// Which instruction set was chosen for a job, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The one chosen.
    pub isa: Isa,
    /// The widest that the host allows for the job. It follows from the CPU's features, not from the table.
    pub widest: Isa,
    /// Why they differ, or what else a user should know; empty if there is nothing to say.
    pub reason: String,
    /// Whether `isa` is the widest, or narrower on purpose.
    pub explained: bool,
    /// Empty unless several candidates were timed.
    pub timings: Vec<Timing>,
}

pub struct Dispatch {
    host: Host,
    /// What the CPU has and the operating system refuses.
    withheld: Option<Isa>,
    /// The widest that may be used, if the user named one.
    limit: Option<Isa>,
    /// `None` takes the widest kernel with no timing.
    timings: Option<TimingCache>,
    without: Vec<String>,
    matmuls: BTreeMap<(TensorType, Phase), (MatmulFn, Choice)>,
    floats: OnceLock<(Floats, Choice)>,
}

impl Dispatch {
    /// With `timed`, and no `limit`, candidates are timed once and the results kept under `cache_dir`.
    pub fn new(limit: Option<Isa>, timed: bool, cache_dir: Option<PathBuf>) -> Result<Self> {
        let host = Host::detect();
        if let Some(isa) = limit.filter(|isa| !host.isas.contains(isa)) {
            let known: Vec<String> = host.isas.iter().map(Isa::to_string).collect();
            let (missing, known) = (isa.missing_features().join(", "), known.join(", "));
            return Err(Error::Unsupported(format!(
                "this CPU cannot run {isa}: it lacks {missing}; it can run {known}"
            )));
        }
        let timings = (timed && limit.is_none()).then(|| TimingCache::open(cache_dir, &host));
        let without = std::env::var(WITHOUT_VARIABLE).unwrap_or_default().split(',').map(str::to_owned).collect();
        Ok(Self {
            host,
            withheld: withheld_isa(),
            limit,
            timings,
            without,
            matmuls: BTreeMap::new(),
            floats: OnceLock::new(),
        })
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub(crate) fn matmul(&mut self, ty: TensorType, phase: Phase) -> MatmulFn {
        self.entry(ty, phase).0
    }

    pub fn choice(&mut self, ty: TensorType, phase: Phase) -> Choice {
        self.entry(ty, phase).1.clone()
    }

    /// Runs the chosen kernel on a small input, and returns what it says of itself.
    pub fn try_out(&mut self, ty: TensorType, phase: Phase) -> Signature {
        let tokens = if phase == Phase::Decode { 1 } else { STAGED_TOKENS };
        trial(ty, tokens, 1).switch_to(self.matmul(ty, phase)).call()
    }

    /// Runs the chosen loops of `operation` once, on a small input of the phase's shape, and returns what they say of
    /// themselves.
    pub fn try_operation(&self, operation: Operation, phase: Phase) -> Isa {
        try_operation(self.floats().0, operation, phase).isa
    }

    fn entry(&mut self, ty: TensorType, phase: Phase) -> &(MatmulFn, Choice) {
        if !self.matmuls.contains_key(&(ty, phase)) {
            let chosen = self.choose_matmul(ty, phase);
            self.matmuls.insert((ty, phase), chosen);
        }
        &self.matmuls[&(ty, phase)]
    }

    /// The host's instruction sets that add something to a job, widest first.
    fn suited(&self, job: Job) -> Vec<Isa> {
        self.host.isas.iter().copied().rev().filter(|&isa| adds_to(isa, job)).collect()
    }

    fn allows(&self, isa: Isa) -> bool {
        self.limit.is_none_or(|limit| isa <= limit)
    }

    fn choose_matmul(&mut self, ty: TensorType, phase: Phase) -> (MatmulFn, Choice) {
        let job = Job::of_matmul(ty, phase);
        let suited = self.suited(job);
        let scalar = find_kernel(ty, phase, Isa::Scalar).expect("every matrix type has a scalar kernel");
        let mut checks = small_trials(ty, phase);
        let mut results_of = |kernel| -> Vec<Vec<u32>> {
            checks.iter_mut().map(|check| check.switch_to(kernel).run().to_vec()).collect()
        };
        let expected = results_of(scalar);

        let (mut candidates, mut faults) = (Vec::new(), Vec::new());
        for &isa in suited.iter().filter(|&&isa| isa != Isa::Scalar && self.allows(isa)) {
            match find_kernel(ty, phase, isa).filter(|_| !self.without.contains(&format!("{ty}:{phase}:{isa}"))) {
                None => faults.push(format!("the table has no {isa} kernel")),
                Some(kernel) if results_of(kernel) == expected => candidates.push((isa, kernel)),
                Some(_) => faults.push(format!("the {isa} kernel failed its check against scalar")),
            }
        }
        let timings = match &mut self.timings {
            Some(cache) if candidates.len() > 1 => {
                let isas: Vec<Isa> = candidates.iter().map(|&(isa, _)| isa).collect();
                cache.get_or_measure(&format!("{ty} {phase}"), &isas, || time(ty, phase, &candidates))
            }
            _ => Vec::new(),
        };
        let (isa, kernel) =
            candidates.get(widest_of_the_fastest(phase, &timings)).copied().unwrap_or((Isa::Scalar, scalar));
        let mut choice = self.explain(&format!("{ty} {phase}"), isa, suited[0], &faults, timings);
        if let Some(withheld) = self.withheld.filter(|&isa| adds_to(isa, job) && choice.reason.is_empty()) {
            choice.reason = format!("this CPU has {withheld}, but the operating system does not allow its use");
        }
        (kernel, choice)
    }

    /// The widest float loops that give scalar's bits.
    pub fn floats(&self) -> (Floats, Choice) {
        self.floats.get_or_init(|| self.choose_floats()).clone()
    }

    fn choose_floats(&self) -> (Floats, Choice) {
        let of = |isa: Isa| Floats::of(isa.kernels()?);
        let scalar = of(Isa::Scalar).expect("the scalar loops run anywhere");
        let (suited, expected) = (self.suited(Job::Floats), loop_results(scalar));
        let mut faults = Vec::new();
        let mut chosen = (Isa::Scalar, scalar);
        for &isa in suited.iter().filter(|&&isa| self.allows(isa)) {
            match of(isa) {
                None => faults.push(format!("the table has no {isa} loops")),
                Some(floats) if loop_results(floats) == expected => {
                    chosen = (isa, floats);
                    break;
                }
                Some(_) => faults.push(format!("the {isa} loops failed their check against scalar")),
            }
        }
        (chosen.1, self.explain("attention and the float loops", chosen.0, suited[0], &faults, Vec::new()))
    }

    fn explain(&self, job: &str, isa: Isa, widest: Isa, faults: &[String], timings: Vec<Timing>) -> Choice {
        let reason = if !faults.is_empty() {
            tracing::warn!("{job} runs on {isa}: {}", faults.join("; "));
            faults.join("; ")
        } else if let Some(limit) = self.limit.filter(|_| isa != widest) {
            format!("--isa {limit}")
        } else if isa != widest {
            format!("timed faster than {widest}")
        } else if cfg!(target_arch = "x86_64") && widest == Isa::Scalar {
            format!("slow: this CPU lacks {}", Isa::Avx2.missing_features().join(", "))
        } else {
            String::new()
        };
        Choice { isa, widest, reason, explained: faults.is_empty(), timings }
    }
}

fn adds_to(isa: Isa, job: Job) -> bool {
    isa.kernels().is_some_and(|set| set.jobs.contains(&job))
}

fn trial(ty: TensorType, tokens: usize, groups: usize) -> KernelTrial {
    KernelTrial::new(ty, Isa::Scalar, tokens, groups).expect("every matrix type has a scalar kernel")
}

fn small_trials(ty: TensorType, phase: Phase) -> Vec<KernelTrial> {
    // Each tile that takes weights packed; then full and partial tiles that take them staged.
    let batches: &[usize] = if phase == Phase::Decode { &[1] } else { &[2, 3, 4, STAGED_TOKENS] };
    batches.iter().map(|&tokens| trial(ty, tokens, 1)).collect()
}

/// The index of the first timing, the widest being first, that ties with the best.
fn widest_of_the_fastest(phase: Phase, timings: &[Timing]) -> usize {
    let tie = if phase == Phase::Decode { DECODE_TIE } else { PREFILL_TIE };
    let best = timings.iter().map(|timing| timing.gmacs).fold(0.0, f64::max);
    timings.iter().position(|timing| timing.gmacs >= tie * best).unwrap_or(0)
}

/// Alternates the candidates for about 1 ms each, and keeps each one's best run.
fn time(ty: TensorType, phase: Phase, candidates: &[(Isa, MatmulFn)]) -> Vec<Timing> {
    let mut trial = trial(ty, if phase == Phase::Decode { 1 } else { TIMED_TOKENS }, 2);
    let mut best = vec![Duration::MAX; candidates.len()];
    for _ in 0..4 {
        for (best, &(_, kernel)) in best.iter_mut().zip(candidates) {
            let turn = Instant::now();
            while *best == Duration::MAX || turn.elapsed() < Duration::from_micros(250) {
                let started = Instant::now();
                std::hint::black_box(trial.switch_to(kernel).run());
                *best = started.elapsed().min(*best);
            }
        }
    }
    let gmacs = |time: Duration| trial.multiply_adds() as f64 / time.as_nanos().max(1) as f64;
    candidates.iter().zip(best).map(|(&(isa, _), time)| Timing { isa, gmacs: gmacs(time) }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_wins_a_tie_and_loses_a_clear_defeat() {
        let timings = |rates: [f64; 3]| rates.map(|gmacs| Timing { isa: Isa::Scalar, gmacs });
        let pick = |rates| widest_of_the_fastest(Phase::Prefill, &timings(rates));
        assert_eq!(pick([100.0, 103.0, 60.0]), 0);
        assert_eq!(pick([100.0, 120.0, 122.0]), 1);
        assert_eq!(pick([100.0, 90.0, 122.0]), 2);
        assert_eq!(widest_of_the_fastest(Phase::Decode, &timings([100.0, 120.0, 122.0])), 0);
        assert_eq!(widest_of_the_fastest(Phase::Decode, &timings([50.0, 120.0, 122.0])), 1);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn each_job_goes_to_the_widest_set_that_adds_to_it() {
        use Isa::*;
        let widest = |isas: &[Isa]| {
            let mut dispatch = Dispatch::new(None, false, None).unwrap();
            dispatch.host.isas = isas.to_vec();
            [Job::Gemm, Job::Matvec, Job::Floats].map(|job| dispatch.suited(job)[0])
        };
        assert_eq!(widest(&[Scalar, Avx2, AvxVnni]), [AvxVnni, AvxVnni, Avx2]);
        assert_eq!(widest(&[Scalar, Avx2, Avx512]), [Avx512; 3]);
        assert_eq!(widest(&[Scalar, Avx2, Avx512, Avx512Vnni]), [Avx512Vnni, Avx512Vnni, Avx512]);
        assert_eq!(widest(&[Scalar, Avx2, AvxVnni, Avx512, Avx512Vnni, Amx]), [Amx, Avx512Vnni, Avx512]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_refused_instruction_set_is_named_where_it_would_have_run() {
        let mut dispatch = Dispatch::new(None, false, None).unwrap();
        dispatch.host.isas.retain(|&isa| isa != Isa::Amx);
        dispatch.withheld = Some(Isa::Amx);
        let [gemm, matvec] = Phase::ALL.map(|phase| dispatch.choice(TensorType::Q4_K, phase));
        assert!(gemm.explained && gemm.reason.contains("has amx, but the operating system"), "{gemm:?}");
        assert!(!matvec.reason.contains("amx"), "{matvec:?}");
    }

    #[test]
    fn instruction_sets_keep_their_numbers_and_are_ordered_by_width() {
        use Isa::*;
        let released = [Scalar, Avx2, AvxVnni, Avx512Vnni, Neon, Dotprod, I8mm];
        assert_eq!(released.map(|isa| isa as usize), [0, 1, 2, 3, 4, 5, 6]);
        assert!(released.is_sorted() && [AvxVnni, Avx512, Avx512Vnni, Amx].is_sorted());
        assert!(widelane_kernels::TABLE.is_sorted_by_key(|set| set.isa));
    }
}
