//! `widelane bench --profile`: what limits each phase, and the table that shows it.

use widelane::KvType;
use widelane::report::{Limits, Phase, Profile, ProfileRow};

use crate::output::{Outcome, print, print_table};

/// A cost that takes this share of a phase's time is worth acting on.
const LARGE_SHARE: f64 = 0.3;
/// A phase that reaches this share of one of the host's limits has little left to gain.
const NEAR_LIMIT: f64 = 0.6;

/// The steps of one phase.
struct Steps<'a> {
    phase: Phase,
    rows: Vec<&'a ProfileRow>,
}

impl<'a> Steps<'a> {
    /// The phases that were run.
    fn of(profile: &'a Profile) -> impl Iterator<Item = Self> {
        let steps = |phase| Self { phase, rows: profile.rows().iter().filter(|row| row.phase == phase).collect() };
        [Phase::Prefill, Phase::Decode].into_iter().map(steps).filter(|steps| !steps.rows.is_empty())
    }

    /// The sum of `part` over the steps, for each second of the phase.
    fn per_second(&self, part: impl Fn(&ProfileRow) -> f64) -> f64 {
        self.rows.iter().map(|row| part(row)).sum::<f64>() / self.rows.iter().map(|row| row.seconds).sum::<f64>()
    }

    /// The share of the time that went to roles whose names start so.
    fn share_of(&self, role: &str) -> f64 {
        self.per_second(|row| if row.role.starts_with(role) { row.seconds } else { 0.0 })
    }

    fn verdict(&self, limits: Limits, kv: KvType) -> String {
        let of_memory = self.per_second(|row| row.bytes as f64) / 1e9 / limits.read_gb_s;
        let of_arithmetic = self.per_second(|row| row.multiply_adds as f64) / 1e9 / limits.gemm_gmacs;
        let shorter = match (kv, self.phase) {
            (KvType::F16, Phase::Decode) => "a shorter conversation or --kv q8 would help",
            _ => "a shorter conversation would help",
        };
        let costs = [
            (self.share_of("device"), "on the device", "`widelane dispatch-report` shows what runs there"),
            (self.per_second(|row| row.wait_seconds), "waiting for other threads", "close other programs, or lower -t"),
            (self.share_of("attention"), "in attention", shorter),
        ];
        let (phase, percent) = (self.phase, |share: f64| format!("{:.0}%", 100.0 * share));
        if let Some((share, cost, remedy)) = costs.into_iter().find(|&(share, ..)| share >= LARGE_SHARE) {
            format!("{phase} spends {} of its time {cost}; {remedy}", percent(share))
        } else if of_memory >= NEAR_LIMIT.max(of_arithmetic) {
            format!(
                "{phase} is limited by memory, at {} of its speed; a smaller type or model would be faster",
                percent(of_memory)
            )
        } else if of_arithmetic >= NEAR_LIMIT {
            let reached = percent(of_arithmetic);
            format!(
                "{phase} is limited by arithmetic, at {reached} of the peak; more cores or a smaller model would be faster"
            )
        } else {
            let (memory, arithmetic) = (percent(of_memory), percent(of_arithmetic));
            format!(
                "{phase} reaches {memory} of the memory's speed and {arithmetic} of the arithmetic's peak, as small \
                 models do; for a large one, run `widelane dispatch-report`"
            )
        }
    }
}

/// A sentence for each phase.
pub fn verdicts(profile: &Profile, limits: Limits, kv: KvType) -> Vec<String> {
    Steps::of(profile).map(|steps| steps.verdict(limits, kv)).collect()
}

pub fn print_rows(profile: &Profile, limits: Limits) -> Outcome {
    let seconds =
        |phase: Phase| profile.rows().iter().filter(|row| row.phase == phase).map(|row| row.seconds).sum::<f64>();
    let rows = profile.rows().iter().map(|row| {
        let rate = |work: u64| if work > 0 { format!("{:.1}", work as f64 / row.seconds / 1e9) } else { String::new() };
        [
            row.phase.to_string(),
            row.role.to_owned(),
            row.batch.to_string(),
            row.calls.to_string(),
            format!("{:.1}", 1e3 * row.seconds),
            format!("{:.1}%", 100.0 * row.seconds / seconds(row.phase)),
            rate(row.bytes),
            rate(row.multiply_adds),
            format!("{:.1}", 1e3 * row.wait_seconds),
        ]
    });
    print("\n")?;
    print_table(["phase", "role", "batch", "calls", "ms", "share", "GB/s", "G mul-add/s", "wait ms"], rows)?;
    let (read, gemm) = (limits.read_gb_s, limits.gemm_gmacs);
    print(&format!(
        "\nlimits: {read:.1} GB/s from memory; {gemm:.0} G multiply-adds a second for a Q4_K GEMM in cache\n"
    ))?;
    Steps::of(profile).try_for_each(|steps| {
        let (phase, serial) = (steps.phase, 100.0 * steps.per_second(|row| row.serial_seconds));
        let waiting = 100.0 * steps.per_second(|row| row.wait_seconds);
        print(&format!("{phase}: {serial:.1}% of the time is serial, and {waiting:.1}% is spent at barriers\n"))
    })
}
