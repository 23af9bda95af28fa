//! A mixture of experts, with an optional FFN that every token takes beside them.

use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::ffn::{Ffn, FfnSpec};
use super::{Body, Output, Routed, Site};
use crate::Result;
use crate::cpu::{Activation, Cpu, Forms, Matrix, Write, sigmoid};
use crate::model::keys::Keys;
use crate::model::lending::{Declined, Lending, LentBody};
use crate::model::loader::{Loader, Norm, copy_row};
use crate::model::packing::ExpertCache;
use crate::model::pass::{Memory, Pass};
use crate::model::router::{Router, RouterSpec, Shares};
use crate::model::routing::RoutedWork;
use crate::offload::sublayers;

pub struct ExpertsSpec {
    pub router: RouterSpec,
    pub routed: FfnSpec,
    /// The width to which the input of the routed experts is narrowed, and from which their sum is widened again.
    pub narrowed: Option<usize>,
    pub shared: Option<FfnSpec>,
    /// A matrix of one row, whose sigmoid weighs the shared FFN.
    pub shared_gate: Option<&'static str>,
    pub branch_norms: Option<BranchNormsSpec>,
}

/// Where the routed experts and the shared FFN are normalised apart. The sublayer's norm then serves the shared FFN alone.
pub struct BranchNormsSpec {
    /// Its weights are divided by the root of the width.
    pub router: &'static str,
    pub routed_input: &'static str,
    pub routed_output: &'static str,
    pub shared_output: &'static str,
}

impl ExpertsSpec {
    /// Routed experts and nothing else.
    pub fn read(keys: Keys<'_>, activation: Activation) -> Result<Self> {
        let (router, routed) = (RouterSpec::plain(keys)?, FfnSpec::routed(keys, activation)?);
        Ok(Self { router, routed, narrowed: None, shared: None, shared_gate: None, branch_norms: None })
    }

    pub(super) fn load(self, loader: &mut Loader<'_>) -> Result<Experts> {
        let Self { router, routed, narrowed, shared, shared_gate, branch_norms } = self;
        let (width, count) = (loader.width, router.count);
        let mut narrowing = |narrow: usize| -> Result<[Matrix; 2]> {
            Ok([loader.linear("ffn_latent_down", &[width, narrow])?, loader.linear("ffn_latent_up", &[narrow, width])?])
        };
        Ok(Experts {
            narrowing: narrowed.map(&mut narrowing).transpose()?,
            scorer: loader.linear("ffn_gate_inp", &[width, count])?,
            routed: routed.load(loader, narrowed.unwrap_or(width), count)?,
            cache: Mutex::new(ExpertCache::new(count)),
            router: router.load(loader)?,
            shared: shared.map(|shared| shared.load(loader, width, 1)).transpose()?,
            shared_gate: shared_gate.map(|name| loader.matrix(name, &[width, 1])).transpose()?,
            branch_norms: branch_norms.map(|norms| norms.load(loader)).transpose()?,
        })
    }
}

impl BranchNormsSpec {
    fn load(self, loader: &mut Loader<'_>) -> Result<BranchNorms> {
        let width = loader.width;
        let mut router = loader.norm(self.router, width)?;
        router.weights.iter_mut().for_each(|weight| *weight /= (width as f32).sqrt());
        Ok(BranchNorms {
            router,
            routed_input: loader.norm(self.routed_input, width)?,
            routed_output: loader.norm(self.routed_output, width)?,
            shared_output: loader.norm(self.shared_output, width)?,
        })
    }
}

pub struct Experts {
    scorer: Matrix,
    router: Router,
    /// The matrices before the routed experts and after their sum.
    narrowing: Option<[Matrix; 2]>,
    routed: Ffn,
    /// For when there is no room to pack all of `routed`.
    cache: Mutex<ExpertCache>,
    shared: Option<Ffn>,
    shared_gate: Option<Matrix>,
    branch_norms: Option<BranchNorms>,
}

struct BranchNorms {
    router: Norm,
    routed_input: Norm,
    routed_output: Norm,
    shared_output: Norm,
}

impl Experts {
    /// Leaves the output in `memory.branch`, and each token's gate in `memory.narrow[0]`.
    fn run_shared(&self, cpu: &mut Cpu, memory: &mut Memory, shared: &Ffn) {
        let Memory { width, input, hidden, branch, narrow: [gates, _], .. } = memory;
        cpu.enter("ffn_gate_up");
        cpu.project(input, Write::Replace, [(self.shared_gate.as_ref(), gates)]);
        shared.expand(cpu, input, hidden);
        cpu.enter("ffn_down");
        cpu.project(hidden, Write::Replace, [(Some(&shared.down), &mut *branch)]);
        if let Some(norms) = &self.branch_norms {
            let floats = cpu.floats();
            cpu.map_rows(branch, *width, |_, row| norms.shared_output.apply(floats, row));
        }
    }

    /// Chooses the experts. Their narrowed input, if they have one, is left in `memory.wide`.
    fn route(&self, cpu: &mut Cpu, memory: &mut Memory) {
        if let Some(norms) = &self.branch_norms {
            memory.set_input(cpu, Some(&norms.router), Matrix::forms([&self.scorer]));
        }
        cpu.enter("router");
        let products = [(Some(&self.scorer), &mut memory.routing.scores), (self.narrower(), &mut memory.wide)];
        cpu.project(&memory.input, Write::Replace, products);
        memory.routing.choose(cpu, &self.router);
    }

    fn narrower(&self) -> Option<&Matrix> {
        self.narrowing.as_ref().map(|[narrower, _]| narrower)
    }

    /// Adds each token's experts, best first, and then the shared FFN, into `memory.mixed`.
    fn sum(&self, cpu: &mut Cpu, memory: &mut Memory) {
        let Memory { width, residual, hidden, branch, mixed, routing, narrow: [gates, _], .. } = memory;
        let (floats, width) = (cpu.floats(), *width);
        let add_routed = |token: usize, sum: &mut [f32]| {
            sum.fill(0.0);
            routing.outputs_of(token, sum.len()).for_each(|(output, weight)| floats.add_scaled(sum, output, weight));
        };
        cpu.enter("experts_sum");
        if let Some([_, widener]) = &self.narrowing {
            cpu.fill(hidden.reset(widener.depth(), residual.len() / width, Matrix::forms([widener])), add_routed);
            cpu.project(hidden, Write::Replace, [(Some(widener), &mut *mixed)]);
        }
        cpu.map_rows(mixed.resized(residual.len()), width, |token, sum| {
            if self.narrowing.is_none() {
                add_routed(token, sum);
            }
            if let Some(norms) = &self.branch_norms {
                norms.routed_output.apply(floats, sum);
            }
            if self.shared.is_some() {
                let weight = if self.shared_gate.is_some() { sigmoid(gates[token]) } else { 1.0 };
                floats.add_scaled(sum, &branch[token * width..][..width], weight);
            }
        });
    }
}

impl Body for Experts {
    fn matrices(&self) -> Vec<&Matrix> {
        let shared = self.shared_gate.iter().chain(self.shared.iter().flat_map(Ffn::matrices));
        shared.chain([&self.scorer]).chain(self.narrowing.iter().flatten()).chain(self.routed.matrices()).collect()
    }

    fn matrices_mut(&mut self) -> Vec<&mut Matrix> {
        let shared = self.shared_gate.iter_mut().chain(self.shared.iter_mut().flat_map(Ffn::matrices_mut));
        let narrowing = self.narrowing.iter_mut().flatten();
        shared.chain([&mut self.scorer]).chain(narrowing).chain(self.routed.matrices_mut()).collect()
    }

    fn input_forms(&self) -> Forms {
        let routing = self.branch_norms.is_none().then_some(&self.scorer).into_iter().chain(self.narrower());
        Matrix::forms(self.shared.iter().flat_map(Ffn::inputs).chain(&self.shared_gate).chain(routing))
    }

    fn emit(&self, pass: &mut Pass<'_, '_>, site: Site<'_>) -> Output<'_> {
        let (cpu, memory) = (&mut *pass.cpu, &mut *pass.memory);
        if let Some(shared) = &self.shared {
            self.run_shared(cpu, memory, shared);
        }
        self.route(cpu, memory);
        let Memory { residual, wide, input, hidden, routing, .. } = memory;
        let rows = if self.narrowing.is_some() { wide } else { residual };
        self.run(&mut RoutedWork { cpu, input, hidden, routing }, rows, site.norm);
        self.sum(cpu, memory);
        Output::Rows
    }

    fn lend<'a>(&'a self, lending: &mut Lending<'a>) -> Result<LentBody, Declined> {
        let Self { scorer, router, narrowing, routed, cache: _, shared, shared_gate, branch_norms } = self;
        lending.extras.narrowing = narrowing.as_ref().map(|both| both.each_ref().map(|matrix| lending.matrix(matrix)));
        let Router { spec, preferences, scales } = router;
        let RouterSpec { count, used, shares, normalised, scale, groups, groups_used } = *spec;
        lending.extras.routing = (!router.ranks_by_score()).then(|| sublayers::Routing {
            preferences: lending.floats(preferences.as_deref()),
            sigmoid: (shares == Shares::Sigmoid).into(),
            normalised: normalised.into(),
            groups: groups as u32,
            groups_used: groups_used as u32,
            scale,
        });
        let [router_norm, routed_input_norm, routed_output_norm, shared_output_norm] = match branch_norms {
            Some(BranchNorms { router, routed_input, routed_output, shared_output }) => {
                [router, routed_input, routed_output, shared_output].map(|norm| lending.norm(Some(norm)))
            }
            None => [lending.norm(None); 4],
        };
        let stride = |matrix: &Matrix| (matrix.tensor().bytes().len() / matrix.experts()) as u64;
        let mut strides = routed.inputs().map(stride).rev();
        let shared = shared.as_ref().map(|shared| shared.describe(lending)).transpose()?;
        let shared_gate = shared_gate.as_ref().map(|gate| lending.matrix(gate));
        let experts = sublayers::Experts {
            router: lending.matrix(scorer),
            routed: routed.describe(lending)?,
            up_stride: strides.next().unwrap_or(0),
            gate_stride: strides.next().unwrap_or(0),
            down_stride: stride(&routed.down),
            scales: lending.floats(scales.as_deref()),
            shared: shared.map_or(ptr::null(), |shared| lending.lender.keep(shared)),
            shared_gate: shared_gate.map_or(ptr::null(), |gate| lending.lender.keep(gate)),
            router_norm,
            routed_input_norm,
            routed_output_norm,
            shared_output_norm,
            count: count as u32,
            used: used as u32,
        };
        Ok(lending.body(sublayers::BODY_EXPERTS, experts))
    }

    fn routed(&self) -> Option<&dyn Routed> {
        Some(self)
    }
}

impl Routed for Experts {
    fn count_and_used(&self) -> (usize, usize) {
        (self.router.spec.count, self.router.spec.used)
    }

    fn width(&self) -> usize {
        self.routed.down.rows()
    }

    fn matrix_count(&self) -> usize {
        self.routed.matrices().len()
    }

    /// The input is made again, with a row for each slot, since the kernels want an expert's tokens side by side.
    fn run(&self, work: &mut RoutedWork<'_>, rows: &[f32], norm: Option<&Norm>) {
        let RoutedWork { cpu, input, hidden, routing } = work;
        let norm = self.branch_norms.as_ref().map(|norms| &norms.routed_input).or(norm);
        let (floats, norm) = (cpu.floats(), norm.filter(|_| self.narrowing.is_none()));
        if !self.routed.down.is_packed() {
            cpu.enter("experts_fetch");
            let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
            self.routed.with_matrices(|matrices| cache.prepare(cpu, routing, matrices));
        }
        cpu.enter("experts_gate_up");
        input.reset_by_expert(self.routed.down.rows(), routing.slots_by_expert(), self.routed.input_forms());
        cpu.fill(input, |slot, out| copy_row(floats, rows, routing.token_of(slot), norm, out));
        self.routed.expand(cpu, input, hidden);
        cpu.enter("experts_down");
        cpu.project(hidden, Write::Replace, [(Some(&self.routed.down), &mut routing.outputs)]);
    }
}
