//! Reads the host's description of a sublayer: declines what there are no kernels for, and lays out the rest.

use std::mem::take;
use std::{ptr, slice};

use crate::arguments::{Attend, DELTA_CHUNK, MOST_USED, Norm, Recur, Rule};
use crate::driver::Address;
use crate::kernel::{attention_shared_bytes, matvec_shared_bytes};
use crate::matrix::{ALIGNMENT, Matrix, PANEL_ROWS};
use crate::sublayer::{Attention, Body, Delta, Experts, Ffn, Head, Home, LayerInput, Limits, Place, Sublayer};
use crate::{Failure, Result, abi, sublayers};

const LARGEST_HEAD: u32 = 512;
/// A thread of the delta rule keeps a quarter of a column in its registers.
const LARGEST_DELTA_HEAD: u32 = 256;
/// Sorting keeps 20 bytes of shared memory for each.
const MOST_EXPERTS: u32 = 2048;
/// A grid has at most 65,535 thread blocks along y, and a matvec's makes 16 rows of up to four matrices.
const MOST_ROWS: u32 = 1_000_000;
/// For a kernel's static shared memory.
const SHARED_SLACK: usize = 1024;

/// Every method needs the description's pointers to be as the header says, for as long as the reader lives.
pub struct Reader<'a> {
    limits: &'a Limits,
    vectors_at: Address,
    /// Those of the sublayer that is being read.
    finishes: &'a [sublayers::Finish],
    /// Norms, biases and taps, each with its address.
    pub vectors: Vec<(Address, &'a [f32])>,
    pub vector_bytes: usize,
    /// All but routed experts.
    pub matrices: Vec<Matrix>,
    pub matrix_bytes: usize,
}

fn require(condition: bool, reason: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(Failure(abi::DECLINED, reason())) }
}

fn require_head(size: u32, largest: u32) -> Result<()> {
    require(size <= largest && size.is_multiple_of(16), || format!("heads of {size} values are over {largest}"))
}

impl<'a> Reader<'a> {
    /// A first reading, with any address that is not 0, tells how much memory the second needs at `vectors_at`.
    pub fn new(limits: &'a Limits, vectors_at: Address) -> Self {
        Self {
            limits,
            vectors_at,
            finishes: &[],
            vectors: Vec::new(),
            vector_bytes: 0,
            matrices: Vec::new(),
            matrix_bytes: 0,
        }
    }

    fn require_shared(&self, bytes: usize, what: impl FnOnce() -> String) -> Result<()> {
        require(bytes + SHARED_SLACK <= self.limits.shared_bytes, || format!("{} is too large for this GPU", what()))
    }

    /// Null stays null.
    unsafe fn floats(&mut self, values: *const f32, count: u32) -> Address {
        if values.is_null() {
            return 0;
        }
        // SAFETY: each caller gives the length that the header does.
        let (address, values) =
            (self.vectors_at + self.vector_bytes as u64, unsafe { slice::from_raw_parts(values, count as usize) });
        self.vector_bytes += size_of_val(values).next_multiple_of(ALIGNMENT);
        self.vectors.push((address, values));
        address
    }

    unsafe fn row_norm(&mut self, norm: &abi::Norm) -> Norm {
        Norm {
            // SAFETY: such a norm has a weight for each value of the residual.
            weights: unsafe { self.floats(norm.weights, self.limits.width as u32) },
            epsilon: norm.epsilon,
            padding: 0,
        }
    }

    fn matrix(&mut self, described: &abi::Matrix) -> Result<Matrix> {
        self.first_of_stack(described, 1)
    }

    fn first_of_stack(&mut self, described: &abi::Matrix, experts: u32) -> Result<Matrix> {
        let mut matrix = Matrix { tiles: self.matrix_bytes as u64, ..Matrix::of(described)? };
        let what = || format!("a matrix of {} by {}", matrix.depth, matrix.rows);
        require(described.rows <= MOST_ROWS, || format!("{} is too tall", what()))?;
        self.require_shared(
            matvec_shared_bytes(matrix.depth, if matrix.depth == self.limits.width { 4 } else { 1 }),
            what,
        )?;
        if let Some(finish) = self.finishes.iter().find(|finish| finish.matrix_id == matrix.id) {
            let biases = experts * (matrix.panels() * PANEL_ROWS) as u32;
            // SAFETY: the finishes are those that `sublayer` was given, and each length is the one that the header gives.
            (matrix.scales, matrix.bias) =
                unsafe { (self.floats(finish.scales, experts), self.floats(finish.bias, biases)) };
        }
        self.matrix_bytes += matrix.bytes();
        self.matrices.push(matrix);
        Ok(matrix)
    }

    /// Those that have rows.
    fn matrices(&mut self, described: &[abi::Matrix]) -> Result<Vec<Matrix>> {
        described.iter().filter(|matrix| matrix.rows > 0).map(|matrix| self.matrix(matrix)).collect()
    }

    /// # Safety
    /// See the type.
    pub unsafe fn head(&mut self, head: &abi::Head) -> Result<Head> {
        // SAFETY: by the caller's promise.
        Ok(Head { norm: unsafe { self.row_norm(&head.norm) }, matrix: self.matrix(&head.matrix)? })
    }

    /// The result has no home yet, and its matrices no place.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn sublayer(&mut self, described: &sublayers::Sublayer) -> Result<Sublayer> {
        let sublayers::Sublayer { body, kind, index, norm, output_norm, output_scale, residual_scale } = *described;
        self.require_shared(2 * self.limits.width * size_of::<f32>(), || "a row of the residual".to_owned())?;
        // SAFETY: by the caller's promise, `body` points at the structure that `kind` names.
        unsafe {
            let plain = sublayers::Extended {
                body,
                kind,
                finishes: self.finishes.as_ptr(),
                finish_count: 0,
                sinks: ptr::null(),
                routing: ptr::null(),
                narrowing: ptr::null(),
            };
            let sublayers::Extended { body, kind, finishes, finish_count, sinks, routing, narrowing } =
                if kind == sublayers::BODY_EXTENDED { *body.cast() } else { plain };
            self.finishes = slice::from_raw_parts(finishes, finish_count as usize);
            let body = match kind {
                sublayers::BODY_ATTENTION => Body::Attention(self.attention(&*body.cast(), sinks)?),
                sublayers::BODY_DELTA => Body::Delta(self.delta(&*body.cast())?),
                sublayers::BODY_FFN => Body::Ffn(self.ffn(&*body.cast(), 1)?),
                sublayers::BODY_EXPERTS => Body::Experts(Box::new(self.experts(
                    &*body.cast(),
                    routing.as_ref(),
                    narrowing.cast::<[_; 2]>().as_ref(),
                )?)),
                sublayers::BODY_LAYER_INPUT => Body::LayerInput(self.layer_input(&*body.cast())?),
                _ => return Err(Failure(abi::DECLINED, "it is older than this kind of sublayer".to_owned())),
            };
            Ok(Sublayer {
                index: index as usize,
                place: Place::Resident,
                norm: self.row_norm(&norm),
                body,
                output_norm: self.row_norm(&output_norm),
                output_scale,
                residual_scale,
                home: Home::default(),
                matrices_at: 0,
            })
        }
    }

    unsafe fn attention(&mut self, described: &sublayers::Attention, sinks: *const f32) -> Result<Attention> {
        let sublayers::Attention { common: it, cache_of, value_epsilon } = *described;
        require_head(it.head_size, LARGEST_HEAD)?;
        // SAFETY: each length is the one that the header gives.
        let job = unsafe {
            Attend {
                query_bias: self.floats(it.query_bias, it.query.rows),
                key_bias: self.floats(it.key_bias, it.key.rows),
                value_bias: self.floats(it.value_bias, it.key.rows),
                query_norm: self.floats(it.query_norm.weights, it.head_size),
                key_norm: self.floats(it.key_norm.weights, it.head_size),
                sinks: self.floats(sinks, it.heads),
                heads: it.heads,
                kv_heads: it.kv_heads,
                rotated: it.rotated,
                adjacent_pairs: (it.pairing == abi::PAIR_ADJACENT).into(),
                gated: it.gated,
                keys_at: if it.key.rows > 0 { it.query.rows } else { 0 },
                values_at: it.query.rows + it.value.rows,
                window: it.window,
                query_epsilon: it.query_norm.epsilon,
                key_epsilon: it.key_norm.epsilon,
                scale: it.scale,
                value_epsilon,
                ..Attend::default()
            }
        };
        let attention = Attention {
            inputs: self.matrices(&[it.query, it.key, it.value])?,
            output: self.matrix(&it.output)?,
            job,
            size: it.head_size as usize,
            rope: it.rope as usize,
            cache_of: (cache_of != sublayers::OWN_CACHE).then_some(cache_of as usize),
        };
        let group = it.heads / it.kv_heads;
        let shared = [true, false].map(|by_token| attention_shared_bytes(&attention, self.limits.kv_bytes, by_token));
        self.require_shared(shared[0].max(shared[1]), || {
            format!("a group of {group} heads of {} values", it.head_size)
        })?;
        Ok(attention)
    }

    unsafe fn delta(&mut self, it: &abi::Delta) -> Result<Delta> {
        require(it.taps as usize <= DELTA_CHUNK + 1, || format!("{} taps are over {}", it.taps, DELTA_CHUNK + 1))?;
        require_head(it.head_size, LARGEST_DELTA_HEAD)?;
        // SAFETY: each length is the one that the header gives.
        let job = unsafe {
            Recur {
                taps: self.floats(it.convolution, it.taps * it.qkv.rows),
                decay_rates: self.floats(it.decay_rates, it.value_heads),
                decay_biases: self.floats(it.decay_biases, it.value_heads),
                norm: self.floats(it.norm.weights, it.head_size),
                key_heads: it.key_heads,
                value_heads: it.value_heads,
                epsilon: it.norm.epsilon,
                ..Recur::default()
            }
        };
        let (inputs, output) = (self.matrices(&[it.qkv, it.gate, it.alpha, it.beta])?, self.matrix(&it.output)?);
        Ok(Delta { inputs, output, job, size: it.head_size as usize, taps: it.taps as usize })
    }

    fn ffn(&mut self, it: &sublayers::Ffn, experts: u32) -> Result<Ffn> {
        require(it.activation <= sublayers::SQUARED_RELU, || "it is older than this FFN's activation".to_owned())?;
        let inputs = [&it.gate, &it.up].into_iter().filter(|matrix| matrix.rows > 0);
        let inputs = inputs.map(|matrix| self.first_of_stack(matrix, experts)).collect::<Result<_>>()?;
        Ok(Ffn { inputs, down: self.first_of_stack(&it.down, experts)?, activation: it.activation })
    }

    unsafe fn rule(&mut self, routing: Option<&sublayers::Routing>, experts: u32) -> Rule {
        let Some(&sublayers::Routing { preferences, sigmoid, normalised, groups, groups_used, scale }) = routing else {
            return Rule { normalised: 1, scale: 1.0, ..Rule::default() };
        };
        // SAFETY: there is a preference for each expert, or none.
        let preferences = unsafe { self.floats(preferences, experts) };
        Rule { preferences, sigmoid, normalised, groups, groups_used, scale, padding: 0 }
    }

    unsafe fn experts(
        &mut self,
        it: &sublayers::Experts,
        routing: Option<&sublayers::Routing>,
        narrowing: Option<&[abi::Matrix; 2]>,
    ) -> Result<Experts> {
        require(it.count <= MOST_EXPERTS && it.used as usize <= MOST_USED, || {
            format!("it routes to at most {MOST_USED} of at most {MOST_EXPERTS} experts")
        })?;
        // These are read first, so that their offsets count from one expert's weights. They are kept apart from the rest.
        let (routed, expert_bytes) = (self.ffn(&it.routed, it.count)?, take(&mut self.matrix_bytes));
        self.matrices.clear();
        let norms = [it.router_norm, it.routed_input_norm, it.routed_output_norm, it.shared_output_norm];
        let adds_plainly = it.shared_gate.is_null() && norms.iter().all(|norm| norm.weights.is_null());
        require(narrowing.is_none() || adds_plainly && routed.down.rows <= self.limits.width, || {
            "its narrowed experts have no norms, no gate on the shared one, and at most the residual's width".to_owned()
        })?;
        let narrowing = narrowing.map(|[before, after]| Ok([self.matrix(before)?, self.matrix(after)?])).transpose()?;
        // SAFETY: the pointers are null or valid, and each length is the one that the header gives.
        unsafe {
            let mut own_norm = |norm| Some(self.row_norm(norm)).filter(|norm| norm.weights != 0);
            Ok(Experts {
                router_norm: own_norm(&it.router_norm),
                routed_input_norm: own_norm(&it.routed_input_norm),
                routed_output_norm: self.row_norm(&it.routed_output_norm),
                shared_output_norm: self.row_norm(&it.shared_output_norm),
                router: self.matrix(&it.router)?,
                routed,
                narrowing,
                expert_bytes,
                rule: self.rule(routing, it.count),
                first: 0,
                fetching: None,
                scales: self.floats(it.scales, it.count),
                shared: it.shared.as_ref().map(|shared| self.ffn(shared, 1)).transpose()?,
                shared_gate: it.shared_gate.as_ref().map(|gate| self.matrix(gate)).transpose()?,
                count: it.count as usize,
                used: it.used as usize,
            })
        }
    }

    fn layer_input(&mut self, it: &sublayers::LayerInput) -> Result<LayerInput> {
        let (gate, projection) = (self.matrix(&it.gate)?, self.matrix(&it.projection)?);
        Ok(LayerInput { gate, projection, first: it.first as usize, row_length: it.row_length as usize })
    }
}
