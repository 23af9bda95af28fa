//! A model's weights, and the one forward pass that every architecture goes through.

use std::sync::{Arc, OnceLock};

use super::architecture::Architecture;
use super::blocks::{Layer, Mixer, PerLayerEmbedding, Rope, normalize};
use super::loader::{Loader, Norm, Table};
use super::pass::{Memory, Part, Pass};
use super::placement::Placement;
use super::sequence::LayerState;
use crate::cpu::{Cpu, DeltaState, Dispatch, HeadLayout, KvCache, KvType, Matrix, PagePool, Write};
use crate::gguf::Gguf;
use crate::offload::{Device, DeviceState, Rows};
use crate::{Error, Result};

pub struct Network {
    pub architecture: Architecture,
    pub width: usize,
    pub trained_context: usize,
    pub embedding: Table,
    pub per_layer: Option<PerLayerEmbedding>,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
    pub head: Matrix,
    pub logit_cap: Option<f32>,
    pub placement: Placement,
}

impl Network {
    /// Checks the whole file and chooses kernels. Nothing is packed yet.
    pub fn describe(file: &Gguf, dispatch: &mut Dispatch) -> Result<Self> {
        let architecture = super::support::check(file)?;
        let mut loader = Loader::new(file, architecture, dispatch)?;
        let (width, blocks) = (loader.width, loader.size("block_count")?);
        let count = blocks.saturating_sub(loader.optional_size("nextn_predict_layers")?.unwrap_or(0));
        let sharing = loader.optional_size("attention.shared_kv_layers")?.unwrap_or(0);
        if count <= sharing {
            return Err(loader.bad_key("block_count", "leaves no layer but draft blocks and those that share a cache"));
        }
        let vocabulary = loader.any_tensor("token_embd")?.dims().get(1).copied().unwrap_or(1).max(1);
        let embedding = Table(loader.tensor("token_embd", &[width, vocabulary])?.clone());
        let (mut layers, mut ropes) = (Vec::new(), Vec::new());
        for index in 0..count {
            layers.push(Layer::load(&mut loader, &layers, index >= count - sharing, &mut ropes)?);
        }
        loader.skip("rope_freqs");
        let context = loader.optional::<u32>("context_length")?.filter(|&context| context > 0);
        let network = Self {
            architecture,
            width,
            trained_context: context.ok_or_else(|| loader.bad_key("context_length", "is missing or zero"))? as usize,
            embedding,
            per_layer: PerLayerEmbedding::load(&mut loader, count, vocabulary)?,
            ropes,
            layers,
            output_norm: loader.norm("output_norm", width)?,
            head: loader.matrix(if loader.has("output") { "output" } else { "token_embd" }, &[width, vocabulary])?,
            logit_cap: loader.positive("final_logit_softcapping")?,
            placement: Placement::default(),
        };
        loader.finish(count..blocks)?;
        Ok(network)
    }

    pub fn vocabulary(&self) -> usize {
        self.head.rows()
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        let first = self.per_layer.iter().map(|per_layer| &per_layer.projection);
        first.chain(self.layers.iter().flat_map(Layer::matrices)).chain([&self.head]).collect()
    }

    pub fn host_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| !self.placement.layers.contains_key(&layer.index))
    }

    pub fn host_matrices(&self) -> Vec<&Matrix> {
        let first = self.per_layer.iter().map(|per_layer| &per_layer.projection);
        let head = (!self.placement.head).then_some(&self.head);
        first.chain(self.host_layers().flat_map(Layer::matrices)).chain(head).collect()
    }

    pub fn host_matrices_mut(&mut self) -> Vec<&mut Matrix> {
        let first = self.per_layer.iter_mut().map(|per_layer| &mut per_layer.projection);
        let layers = self.layers.iter_mut().filter(|layer| !self.placement.layers.contains_key(&layer.index));
        let head = (!self.placement.head).then_some(&mut self.head);
        first.chain(layers.flat_map(Layer::matrices_mut)).chain(head).collect()
    }

    /// The file's bytes that one token is multiplied by.
    pub fn bytes_for_each_token(&self) -> usize {
        let used = self.layers.iter().find_map(|layer| layer.experts.as_ref()).map_or(1, |experts| experts.used);
        self.matrices().iter().map(|matrix| matrix.file_bytes() / matrix.experts() * used.min(matrix.experts())).sum()
    }

    /// The states of an empty sequence. Sequences can share these, since a state is copied when it is written.
    pub fn empty_states(&self, ty: KvType, pages: &Arc<PagePool>) -> Vec<LayerState> {
        let mut zeros: Option<Arc<DeltaState>> = None;
        let state = |layer: &Layer| match &layer.mixer {
            mixer if let Some(cost) = self.placement.layers.get(&layer.index) => {
                let values = if let Mixer::Delta(delta) = mixer { delta.shape.state_len() } else { 0 };
                LayerState::Device {
                    recurrent_bytes: values * size_of::<f32>(),
                    token_bytes: cost.token_bytes as usize,
                }
            }
            Mixer::Attention(attention) if attention.keys.is_some() => {
                let layout = HeadLayout { ty, size: attention.size };
                LayerState::Cache(KvCache::new(layout, attention.kv_heads, attention.window, Arc::clone(pages)))
            }
            Mixer::Attention(_) => LayerState::None,
            Mixer::Delta(delta) => {
                let len = delta.shape.state_len();
                zeros.take_if(|zeros| zeros.len() != len);
                LayerState::Recurrent(Arc::clone(zeros.get_or_insert_with(|| Arc::new(DeltaState::zeroed(len)))))
            }
        };
        self.layers.iter().map(state).collect()
    }

    /// Advances the batch's sequences, and writes the wanted rows of logits.
    pub fn forward(&self, pass: &mut Pass<'_, '_>, logits: &mut [f32]) -> Result<()> {
        self.embed(pass)?;
        let last_state = self.layers.iter().rposition(Layer::has_state);
        let Placement { device, runs, head, .. } = &self.placement;
        let mut next = 0;
        while let Some(layer) = self.layers.get(next) {
            if let Some((device, run)) = device.as_ref().zip(runs.iter().position(|run| run.start == next)) {
                next = runs[run].end;
                let last = last_state.is_some_and(|last| last < next);
                if *head && next == self.layers.len() && !logits.is_empty() {
                    forward_on(device, run, pass, last, Some(&mut *logits))?;
                    return self.finish(pass.cpu, logits);
                }
                forward_on(device, run, pass, last, None)?;
                if last {
                    pass.keep_wanted_rows();
                }
            } else {
                next += 1;
                layer.forward(pass, Some(layer.index) == last_state)?;
            }
            if pass.batch.rows() == 0 {
                return Ok(());
            }
        }
        pass.keep_wanted_rows();
        if logits.is_empty() {
            return Ok(());
        }
        self.apply_head(device.as_deref().filter(|_| *head), pass.cpu, pass.memory, logits)?;
        self.finish(pass.cpu, logits)
    }

    /// Turns each row of the residual into logits, on `device` or else on the host.
    pub fn apply_head(
        &self,
        device: Option<&Device>,
        cpu: &mut Cpu,
        memory: &mut Memory,
        logits: &mut [f32],
    ) -> Result<()> {
        if let Some(device) = device {
            cpu.enter("device_head");
            return device.forward(None, [].into_iter(), &mut memory.residual, [].into_iter(), Some(logits));
        }
        normalize(cpu, memory, &self.output_norm, [&self.head]);
        cpu.enter("head");
        cpu.project_into(&memory.input, Write::Replace, [Some((&self.head, logits))]);
        Ok(())
    }

    fn finish(&self, cpu: &mut Cpu, logits: &mut [f32]) -> Result<()> {
        // The threads have gone to sleep while a device worked, and waking them costs more than checking one row.
        let finite = if self.placement.head && self.logit_cap.is_none() && logits.len() == self.vocabulary() {
            logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
        } else {
            cpu.finish_logits(logits, self.logit_cap)
        };
        match &self.placement.device {
            _ if finite => Ok(()),
            Some(device) => Err(Error::Device(format!(
                "the logits are NaN or infinite, so the weights are damaged or {} is at fault; \
                 --offload none tells which",
                device.name
            ))),
            None => {
                let problem = "the model gave logits that are NaN or infinite, so its weights are damaged";
                Err(Error::BadModel(format!("{problem}; download or convert it again")))
            }
        }
    }

    fn embed(&self, pass: &mut Pass<'_, '_>) -> Result<()> {
        let Pass { cpu, memory, batch } = pass;
        let (floats, rows) = (cpu.floats(), batch.rows());
        cpu.enter("embedding");
        let failure = OnceLock::new();
        let look_up = |table: &Table, row: usize, out: &mut [f32]| {
            if let Err(error) = table.read_row(batch.token(row), out) {
                let _ = failure.set(error);
            }
        };
        cpu.map_rows(memory.residual.resized(rows * self.width), self.width, |row, out| {
            look_up(&self.embedding, row, out);
            if self.architecture.scaled_embeddings {
                floats.scale(out, (self.width as f32).sqrt());
            }
        });
        if let Some(per_layer) = &self.per_layer {
            let width = per_layer.projection.rows();
            cpu.map_rows(memory.per_layer.resized(rows * width), width, |row, out| look_up(&per_layer.table, row, out));
            per_layer.mix(cpu, memory);
        }
        memory.angles.resize_with(self.ropes.len(), Default::default);
        for (rope, angles) in self.ropes.iter().zip(&mut memory.angles) {
            angles.width = rope.width();
            let values = angles.values.resized(rows * rope.width());
            cpu.map_rows(values, rope.width(), |row, out| rope.angles(batch.position(row), out));
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// Takes the pass through one run of a device's layers. After the `last` layer with state, only wanted rows matter.
fn forward_on(
    device: &Arc<Device>,
    run: usize,
    pass: &mut Pass<'_, '_>,
    last: bool,
    logits: Option<&mut [f32]>,
) -> Result<()> {
    pass.cpu.enter("device");
    for step in pass.batch.steps.iter_mut().filter(|step| step.sequence.device.is_none()) {
        step.sequence.device = Some(DeviceState::empty(device)?);
    }
    let parts = pass.batch.steps.iter().zip(&*pass.batch.parts).filter_map(|(step, &Part { run, wanted, .. })| {
        let state = step.sequence.device.as_ref().filter(|_| run.tokens > 0)?;
        let wanted = if last { wanted } else { run.tokens };
        Some(Rows { state, position: run.first_position, rows: run.tokens, wanted })
    });
    let Memory { residual, angles, .. } = &mut *pass.memory;
    device.forward(Some(run), parts, residual, angles.iter().map(|angles| &angles.values[..]), logits)
}
