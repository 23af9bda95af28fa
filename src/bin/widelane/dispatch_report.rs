//! `widelane dispatch-report`

pub mod verdict;

use serde_json::json;
use widelane::report::{DispatchReport, KernelRow};

use self::verdict::Verdict;
use crate::model_flags::{ModelArgument, ModelFlags};
use crate::output::{Failure, Outcome, print, print_json, print_table};

#[derive(clap::Args)]
#[command(after_help = "\
With no model, it shows the table for this host.

Examples:
  widelane dispatch-report
  widelane dispatch-report model.gguf --strict")]
pub struct Args {
    #[command(flatten)]
    named: ModelArgument,
    /// Print JSON, with a row for each matrix and phase
    #[arg(long)]
    json: bool,
    /// Exit with status 3 on an unexplained narrower kernel, a prompt read token by token, or weights repacked at each use
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn main(args: Args) -> Outcome {
    let flags = args.model.with(&args.named);
    let report = match flags.names_model() {
        true => flags.load()?.dispatch_report()?,
        false => DispatchReport::for_host(&flags.options())?,
    };
    let verdict = Verdict::of(&report);
    let printed = if args.json {
        let mut object = json!(report);
        object["verdict"] = json!(verdict.sentence);
        print_json(&object)
    } else {
        print_summary(&report, &verdict)
    };
    if args.strict && !report.faults.is_empty() {
        return Err(Failure::Strict(report.faults.join("; ")));
    }
    printed
}

fn print_summary(report: &DispatchReport, verdict: &Verdict) -> Outcome {
    print(&format!("{verdict}\n"))?;
    let (host, threads) = (&report.host, report.threads);
    print(&format!("cpu       {}\nfeatures  {}\n", host.cpu, host.features.join(" ")))?;
    print(&format!("threads   {} for prefill, {} for decode\n", threads.prefill, threads.decode))?;
    for plugin in &report.plugins {
        let details = plugin.device.iter().chain([&plugin.reason]).map(String::as_str).collect::<Vec<_>>().join(" ");
        print(&format!("plugin    {} ({}), {}: {}\n", plugin.name, plugin.path, plugin.status, details.trim_end()))?;
        for (phase, traffic) in [("prefill", plugin.prefill), ("decode", plugin.decode)] {
            traffic.map_or(Ok(()), |traffic| print(&format!("          {phase}: {traffic}\n")))?;
        }
    }
    print("\n")?;

    let mut kinds: Vec<KernelRow> = Vec::new();
    for row in &report.tensors {
        let key = |row: &KernelRow| (row.phase, row.device.clone(), row.kernel.clone(), row.reason.clone());
        match kinds.iter_mut().find(|kind| kind.ty == row.ty && key(kind) == key(row)) {
            Some(kind) => (kind.bytes, kind.calls) = (kind.bytes + row.bytes, kind.calls + row.calls),
            None => kinds.push(KernelRow::clone(row)),
        }
    }
    kinds.sort_by_key(|kind| (kind.phase, std::cmp::Reverse(kind.bytes)));
    let line = |name: &String, row: &KernelRow| {
        let total: usize = kinds.iter().filter(|kind| kind.phase == row.phase).map(|kind| kind.bytes).sum();
        let share = (row.bytes > 0).then(|| format!("{:.1}%", 100.0 * row.bytes as f64 / total as f64));
        let timings = row.timings.iter().map(|timing| format!("{} {:.0}", timing.isa, timing.gmacs));
        let [device, kernel, widest] = [&row.device, &row.kernel, &row.widest_isa].map(String::clone);
        [
            name.clone(),
            row.phase.to_string(),
            share.unwrap_or_default(),
            device,
            kernel,
            row.calls.to_string(),
            widest,
            verdict.marks(row),
            Vec::from_iter(timings).join(", "),
        ]
    };
    let rows =
        kinds.iter().map(|kind| line(&kind.ty, kind)).chain(report.operations.iter().map(|row| line(&row.name, row)));
    print_table(["job", "phase", "bytes", "device", "kernel", "calls", "widest", "notes", "timed, G mul-add/s"], rows)
}
