//! What a dispatch report comes to, and its reasons, each given once with a number to which the table's rows refer.

use std::fmt;

use widelane::report::{DispatchReport, KernelRow};

/// The words by which a report says that weights are repacked at each use, and what a user can do about it.
pub const LACK_OF_MEMORY: &str = "lack of memory";
pub const MEMORY_REMEDY: &str = "Free some memory, or choose a smaller file or --context";

pub struct Verdict {
    pub sentence: String,
    /// The distinct reasons of the rows, and then the faults that no row explains.
    notes: Vec<String>,
}

fn reasons(row: &KernelRow) -> impl Iterator<Item = &str> {
    row.reason.split("; ").filter(|reason| !reason.is_empty())
}

fn distinct<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = Vec::new();
    for text in texts {
        if !seen.contains(&text) {
            seen.push(text);
        }
    }
    seen
}

impl Verdict {
    pub fn of(report: &DispatchReport) -> Self {
        let rows = || report.tensors.iter().chain(&report.operations);
        let mut notes = distinct(rows().flat_map(reasons));
        let noted = |words: &str| notes.iter().position(|note| note.contains(words)).map(|index| index + 1);
        let used_plugin = report.plugins.iter().find(|plugin| plugin.status == "used");

        let sentence = if let Some(number) = noted(LACK_OF_MEMORY) {
            format!("slow, see [{number}]. {MEMORY_REMEDY}")
        } else if let Some(number) = noted("token by token") {
            format!("prompts are slow, see [{number}]. Raise --batch")
        } else if !report.faults.is_empty() {
            "a job misses its fastest path, as the notes say. That is a fault of widelane or a plugin: please report it"
                .into()
        } else if let Some(number) = noted("slow: this CPU") {
            format!("slow, see [{number}]. In a virtual machine, choose the host's own type of CPU")
        } else if let Some(number) = noted("--isa") {
            format!("held back by [{number}]. Leave that flag out for the fastest kernels")
        } else if let Some(number) = noted("does not allow") {
            format!("held back by [{number}]. A newer Linux may allow it")
        } else {
            let on_cpu = distinct(rows().filter(|row| row.device == "cpu").map(|row| row.isa.as_str()));
            let places = used_plugin.map(|plugin| plugin.name.as_str()).into_iter().chain(on_cpu);
            format!(
                "good. Every job has the best kernel for this host ({}); nothing needs changing",
                Vec::from_iter(places).join(", ")
            )
        };
        let is_explained = |fault: &str| {
            let alike = |words| fault.contains(words) && noted(words).is_some();
            alike(LACK_OF_MEMORY) || notes.iter().any(|note| fault.contains(note))
        };
        let unexplained: Vec<&str> =
            report.faults.iter().map(String::as_str).filter(|fault| !is_explained(fault)).collect();
        notes.extend(unexplained);
        Self { sentence, notes: notes.into_iter().map(str::to_owned).collect() }
    }

    /// The numbers of the notes that apply to `row`, such as `[1][3]`.
    pub fn marks(&self, row: &KernelRow) -> String {
        let applying = (1..).zip(&self.notes).filter(|(_, note)| reasons(row).any(|reason| reason == *note));
        applying.map(|(number, _)| format!("[{number}]")).collect()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "verdict: {}", self.sentence)?;
        (1..).zip(&self.notes).try_for_each(|(number, note)| writeln!(out, "[{number}] {note}"))
    }
}
