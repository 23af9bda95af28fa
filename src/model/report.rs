//! What really ran, and how fast. Kernels are named by what they said of themselves when they were called.

use serde::Serialize;

pub use super::MemoryNeed;
use super::{LoadOptions, Logits, Model, Runner, Sequence, Step};
use crate::Result;
use crate::cpu::{Choice, Dispatch, Isa, MATRIX_TYPES, Matrix, Operation, Signature};
pub use crate::cpu::{Host, Limits, Phase, Profile, ProfileRow, Threads, Timing};
use crate::gguf::TensorType;
use crate::offload::{Device, Place, Survey, abi};
pub use crate::offload::{PluginRow, Traffic};

/// Enough for a full register tile and a partial one.
const PROMPT_TOKENS: usize = 19;
const DECODED_TOKENS: usize = 2;
/// The width that a device is opened for when there is no model.
const PROBED_WIDTH: usize = 256;

/// The kernel of one job in one phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelRow {
    /// A tensor, a tensor type, or one of the float loops.
    pub name: String,
    /// The tensor's type.
    #[serde(rename = "type")]
    pub ty: String,
    /// The tensor's dimensions, row length first.
    pub shape: Vec<usize>,
    /// Its size in the file.
    pub bytes: usize,
    /// Whether a prompt was being read, or an answer written.
    pub phase: Phase,
    /// `cpu`, or a plugin's device.
    pub device: String,
    /// The kernel's name, such as `q4_k_gemm_avx2`.
    pub kernel: String,
    /// Its instruction set.
    pub isa: String,
    /// The widest that the host allows.
    pub widest_isa: String,
    /// Why they differ, or what else a user should know; empty if there is nothing to say.
    pub reason: String,
    /// The products that the kernel said it had made.
    pub calls: u64,
    /// The candidates' speeds, where several were timed.
    pub timings: Vec<Timing>,
}

/// Which kernel each job took.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DispatchReport {
    /// The CPU.
    pub host: Host,
    /// The threads in use.
    pub threads: Threads,
    /// A row for each matrix and phase, or two if both a device and the CPU ran it; with no model, for each tensor type and phase.
    pub tensors: Vec<KernelRow>,
    /// Attention, the delta rule and the other float loops.
    pub operations: Vec<KernelRow>,
    /// Each plugin that was found.
    pub plugins: Vec<PluginRow>,
    /// What a strict check fails on: unexplained narrower kernels, a prompt that was read token by token, and weights
    /// that are repacked at each use.
    pub faults: Vec<String>,
}

pub(super) fn kernel_name(ty: TensorType, phase: Phase, isa: Isa) -> String {
    format!("{ty}_{}_{isa}", if phase == Phase::Prefill { "gemm" } else { "matvec" }).to_lowercase()
}

fn shape_of(matrix: &Matrix) -> Vec<usize> {
    [matrix.depth(), matrix.rows()].into_iter().chain(Some(matrix.experts()).filter(|&experts| experts > 1)).collect()
}

fn add_note(reason: &mut String, note: &str) {
    *reason += if reason.is_empty() || note.is_empty() { "" } else { "; " };
    *reason += note;
}

impl DispatchReport {
    /// Runs this host's kernel for every tensor type, and each float loop, on a small input.
    pub fn for_host(options: &LoadOptions) -> Result<Self> {
        options.check()?;
        let mut dispatch = Dispatch::new(options.isa, options.time_kernels, crate::os::cache_dir())?;
        let mut report = Self::empty(&dispatch, options.threads.map_or_else(Threads::detect, Threads::exactly));
        let (_, loops) = dispatch.floats();
        for phase in Phase::ALL {
            for ty in MATRIX_TYPES {
                let ran = dispatch.try_out(ty, phase);
                let row = report.matrix_row(ty, phase, Some((ran, 1)), dispatch.choice(ty, ran.phase));
                report.tensors.push(row);
            }
            for operation in Operation::ALL {
                report.add_operation(operation, phase, (dispatch.try_operation(operation, phase), 1), &loops);
            }
        }
        let mut survey = Survey::default();
        survey.choose(&options.offload, |plugin, row| {
            row.note_opened(&Device::open(plugin, &options.opening(PROBED_WIDTH))?);
            Ok(())
        })?;
        report.plugins = survey.rows;
        Ok(report)
    }

    fn empty(dispatch: &Dispatch, threads: Threads) -> Self {
        Self {
            host: dispatch.host().clone(),
            threads,
            tensors: Vec::new(),
            operations: Vec::new(),
            plugins: Vec::new(),
            faults: Vec::new(),
        }
    }

    fn fault(&mut self, fault: String) {
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }

    fn row(
        &mut self,
        name: String,
        phase: Phase,
        kernel: String,
        (isa, calls): (Isa, u64),
        choice: &Choice,
    ) -> KernelRow {
        let mut reason = choice.reason.clone();
        if isa != choice.isa {
            reason = format!("the table's {} entry is the {isa} kernel", choice.isa);
        }
        if isa != choice.isa || !choice.explained {
            self.fault(format!("{name} {phase} ran on {isa}, and the host allows {}: {reason}", choice.widest));
        }
        KernelRow {
            ty: name.clone(),
            name,
            shape: Vec::new(),
            bytes: 0,
            phase,
            device: "cpu".to_owned(),
            kernel,
            isa: isa.to_string(),
            widest_isa: choice.widest.to_string(),
            reason,
            calls,
            timings: choice.timings.clone(),
        }
    }

    fn matrix_row(&mut self, ty: TensorType, phase: Phase, ran: Option<(Signature, u64)>, choice: Choice) -> KernelRow {
        let (ran, calls) = ran.unwrap_or((Signature { isa: choice.isa, phase }, 0));
        let mut row = self.row(ty.to_string(), phase, kernel_name(ty, ran.phase, ran.isa), (ran.isa, calls), &choice);
        let mut note = |note: &str| add_note(&mut row.reason, note);
        if calls == 0 {
            note("never called");
            self.fault(format!("a {ty} matrix was never multiplied in {phase}"));
        } else if ran.phase != phase && phase == Phase::Prefill {
            note("the prompt was read token by token");
            self.fault("the prompt was read token by token, by matvec; raise --batch".to_owned());
        }
        row
    }

    /// `why_here` says why a plugin did not take the matrix. If a device ran it too, the host's row is for what was left.
    fn add_matrix(&mut self, matrix: &Matrix, phase: Phase, dispatch: &mut Dispatch, why_here: &str, device_ran: bool) {
        // An expert that only one of a prompt's tokens chose rightly takes the matvec, so the phase's own shape leads.
        let ran = matrix.take_calls().max_by_key(|&(ran, calls)| (ran.phase == phase, calls));
        if device_ran && ran.is_none() {
            return;
        }
        let (tensor, own_phase) = (matrix.tensor(), ran.map_or(phase, |(ran, _)| ran.phase));
        let choice = dispatch.choice(tensor.ty(), own_phase);
        let mut row = KernelRow {
            phase,
            ..self.matrix_row(tensor.ty(), if device_ran { own_phase } else { phase }, ran, choice)
        };
        if !matrix.is_packed() {
            let which = match matrix.packed_experts() {
                0 => String::new(),
                packed => format!("all but the {packed} most used of {} experts are ", matrix.experts()),
            };
            add_note(&mut row.reason, &format!("slow: {which}read from the file at each use, for lack of memory"));
            self.fault("some weights are repacked from the file at each use, for lack of memory".to_owned());
        }
        add_note(&mut row.reason, why_here);
        self.tensors.push(KernelRow {
            name: tensor.name().to_owned(),
            shape: shape_of(matrix),
            bytes: matrix.file_bytes(),
            ..row
        });
    }

    fn add_device_matrix(
        &mut self,
        matrix: &Matrix,
        phase: Phase,
        device: &Device,
        usage: &abi::Usage,
        why_there: &str,
    ) {
        let (tensor, mut reason) = (matrix.tensor(), usage.note.to_string());
        add_note(&mut reason, why_there);
        if usage.calls == 0 {
            add_note(&mut reason, "never called");
            self.fault(format!("a {} matrix on {} was never multiplied in {phase}", tensor.ty(), device.name));
        }
        self.tensors.push(KernelRow {
            name: tensor.name().to_owned(),
            ty: tensor.ty().to_string(),
            shape: shape_of(matrix),
            bytes: matrix.file_bytes(),
            phase,
            device: device.name.clone(),
            kernel: usage.kernel.to_string(),
            isa: device.plugin.clone(),
            widest_isa: device.plugin.clone(),
            reason,
            calls: usage.calls,
            timings: Vec::new(),
        });
    }

    fn add_operation(&mut self, operation: Operation, phase: Phase, ran: (Isa, u64), choice: &Choice) {
        let row = self.row(operation.name().to_owned(), phase, format!("{}_{}", operation.name(), ran.0), ran, choice);
        self.operations.push(KernelRow { ty: TensorType::F32.to_string(), ..row });
    }
}

impl Model {
    /// Reads a short prompt and decodes a few tokens, and reports the kernels that ran. Passes that other threads
    /// make meanwhile are counted too.
    pub fn dispatch_report(&self) -> Result<DispatchReport> {
        // Earlier passes' calls are collected and thrown away.
        for phase in Phase::ALL {
            self.collect_calls(None, phase);
        }
        // More tokens than experts make sure that some expert gets two.
        let experts = self.network.matrices().iter().map(|matrix| matrix.experts()).max().unwrap_or(1);
        let used = self.network.experts_used().unwrap_or(1);
        let streamed = self.placement.streams_from.unwrap_or(0).min(self.options.batch);
        let length = PROMPT_TOKENS.max(experts / used + 1).max(streamed).min(self.context);
        let tokens: Vec<u32> = (0..length).map(|index| (index * 37 % self.vocabulary()) as u32).collect();

        let run = |sequence: &mut Sequence, tokens: &[u32]| match self.looks_ahead {
            true => self.forward_hidden(&mut [Step::new(&mut self.sequence(), tokens, Logits::All)], &mut Vec::new()),
            false => self.forward(&mut [Step::new(sequence, tokens, Logits::All)], &mut Vec::new()),
        };
        run(&mut self.sequence(), &tokens)?;
        let (report, mut sequence) = (self.collect_calls(None, Phase::Prefill), self.sequence());
        tokens.chunks(1).take(DECODED_TOKENS).try_for_each(|token| run(&mut sequence, token))?;
        Ok(self.collect_calls(Some(report), Phase::Decode))
    }

    /// Adds the calls made since the last collection, as those of `phase`.
    fn collect_calls(&self, report: Option<DispatchReport>, phase: Phase) -> DispatchReport {
        let Runner { cpu, dispatch, .. } = &mut *self.runner();
        let mut report = report.unwrap_or_else(|| DispatchReport::empty(dispatch, cpu.threads()));
        let placement = &self.placement;
        for (id, (owner, matrix)) in self.network.matrices_by_owner().enumerate() {
            let (reason, place) = (placement.reason(owner), placement.place_of(owner));
            let device = placement.device.as_deref().filter(|_| place.is_some());
            let usage = device.map(|device| (device, device.take_usage(id, phase)));
            let usage = usage.filter(|(_, usage)| usage.calls > 0 || place == Some(Place::Resident));
            if let Some((device, usage)) = &usage {
                let reason = if place == Some(Place::Visitor) { "streamed from the host" } else { reason };
                report.add_device_matrix(matrix, phase, device, usage, reason);
            }
            if place != Some(Place::Resident) {
                report.add_matrix(matrix, phase, dispatch, reason, usage.is_some());
            }
        }
        if report.plugins.is_empty() {
            report.plugins.clone_from(&placement.survey.rows);
        }
        if let Some((row, device)) =
            report.plugins.iter_mut().find(|row| row.status == "used").zip(placement.device.as_ref())
        {
            *(if phase == Phase::Prefill { &mut row.prefill } else { &mut row.decode }) = device.take_traffic();
            row.weight_bytes_since_load = device.weight_bytes_sent().saturating_sub(row.weight_bytes_loaded);
            if row.weight_bytes_since_load > 0 {
                report.fault(format!("{} was sent weights again after the model was loaded", device.name));
            }
        }
        for operation in Operation::ALL {
            let mut calls = Vec::from_iter(cpu.take_calls(operation));
            // The prompt is too short for this one, which is therefore called by itself.
            if calls.is_empty() && self.network.sublayers().any(|it| it.body.late_operation() == Some(operation)) {
                calls.push((dispatch.try_operation(operation, phase), 1));
            }
            calls.into_iter().for_each(|ran| report.add_operation(operation, phase, ran, &self.loops));
        }
        report
    }
}
