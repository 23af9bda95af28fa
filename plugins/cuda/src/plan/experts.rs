//! Plans a mixture of experts. The device's picks and the shared expert are started before the host is asked for its
//! picks, so that the two sides work at once.

use super::products::Routes;
use super::{FEW_ROWS, Output, Planner, Step};
use crate::arguments::{BATCH_BYTES, Combine, Input, Norm, PICK_BYTES, Route, Sort};
use crate::driver::Address;
use crate::kernel::{Kernel, Launch};
use crate::sublayer::{Experts, Ffn, Place, Sublayer};

impl Planner<'_> {
    pub(super) fn experts(&mut self, sublayer: &Sublayer, experts: &Experts) -> Output {
        let (rows, few) = (self.shape.rows, self.shape.rows <= FEW_ROWS);
        let mut readers =
            Vec::from_iter(experts.shared.iter().flat_map(|shared| shared.inputs.clone()).chain(experts.shared_gate));
        readers.extend(experts.router_norm.is_none().then_some(experts.router));
        readers.extend(experts.narrowing.map(|[narrower, _]| narrower));
        let reads_common = few && experts.routed_input_norm.is_none() && experts.narrowing.is_none();
        readers.extend(experts.routed.inputs.iter().filter(|_| reads_common));
        let common =
            if readers.is_empty() { Input::default() } else { self.normalize(sublayer.norm, &readers, rows, 0) };

        let (source, norm) = match experts.narrowing {
            Some([narrower, _]) => (self.multiply(&[narrower], common, None).0, Norm::default()),
            None => (self.residual(), experts.routed_input_norm.unwrap_or(sublayer.norm)),
        };
        let route = self.route(sublayer, experts, common, source);
        let (input, routes) = if few {
            let input =
                if reads_common { common } else { self.normalize_from(source, norm, &experts.routed.inputs, rows, 0) };
            (
                input,
                Routes::Picks {
                    picks: route.picks,
                    experts: route.experts_of_picks,
                    for_input: experts.used,
                    are_new: true,
                },
            )
        } else {
            let (sort, routes) = self.sort(experts, &route);
            (
                self.normalize_from(source, norm, &experts.routed.inputs, rows * experts.used, sort.tokens_of_slots),
                routes,
            )
        };
        // Nothing is streamed for few rows, and leaving these steps out makes one graph of the launches around them.
        let may_stream = sublayer.place == Place::Shared && !few;
        self.steps.extend(may_stream.then_some(Step::AwaitWeights(sublayer.index)));
        let outputs = self.feed_forward(&experts.routed, input, Some(routes));
        self.steps.extend(may_stream.then_some(Step::ReleaseWeights(sublayer.index)));

        let branch = experts.shared.as_ref().map_or(0, |shared| self.feed_forward(shared, common, None));
        let branch_gates = experts.shared_gate.map_or(0, |gate| self.multiply(&[gate], common, None).0);
        self.steps.extend(sublayer.hosted_experts().map(|_| Step::RunOnHost(sublayer.index)));
        let (host_outputs, used) = (self.places.host_outputs, experts.used as u32);
        let picked = Combine { picks: route.picks, outputs, host_outputs, used, ..Combine::default() };
        let Some([_, widener]) = experts.narrowing else {
            let (picks_norm, branch_norm) = (experts.routed_output_norm, experts.shared_output_norm);
            return Output::Sum(Combine { branch, branch_gates, picks_norm, branch_norm, ..picked });
        };
        let sum = self.input_of(&[widener], rows);
        self.combine(&Combine { next: sum, width: sum.width, ..picked });
        if experts.shared.is_none() {
            return Output::Product(widener, sum);
        }
        self.multiply_into(&[widener], sum, (branch, widener.rows), true, None);
        Output::Sum(Combine { branch, ..Combine::default() })
    }

    /// Returns where the outputs are.
    fn feed_forward(&mut self, ffn: &Ffn, input: Input, routes: Option<Routes>) -> u64 {
        let hidden = self.expand(ffn, input, routes);
        self.multiply(&[ffn.down], hidden, routes.map(Routes::onward)).0
    }

    /// `source` has the rows that the host is given, with which to run its picks.
    fn route(&mut self, sublayer: &Sublayer, experts: &Experts, common: Input, source: Address) -> Route {
        let (rows, picks) = (self.shape.rows, self.shape.rows * experts.used);
        let input = experts.router_norm.map_or(common, |norm| self.normalize(norm, &[experts.router], rows, 0));
        let mixture = self.upload.mixtures.get(&sublayer.index);
        let fetching = experts.fetching.filter(|_| rows == 1);
        let job = Route {
            scores: self.multiply(&[experts.router], input, None).0,
            scales: experts.scales,
            rule: experts.rule,
            table: mixture.map_or(0, |mixture| self.uploaded(mixture.table)),
            first: experts.first,
            expert_bytes: experts.expert_bytes as u64,
            picks: self.scratch::<u8>(picks * PICK_BYTES),
            experts_of_picks: self.scratch::<u32>(picks),
            residual: source,
            host_rows: self.places.host_rows,
            host_picks: mixture
                .map_or(0, |mixture| self.places.host_picks + (mixture.first_pick * size_of::<u32>()) as u64),
            room: fetching.map_or(0, |fetching| fetching.room),
            fetched_experts: self.scratch::<u32>(experts.used),
            fetched_misses: fetching.map_or(0, |fetching| fetching.misses),
            experts: experts.count as u32,
            used: experts.used as u32,
            width: experts.routed.down.rows as u32,
        };
        let threads = experts.count.next_multiple_of(32).clamp(128, 512);
        self.push(
            Launch::new(Kernel::Route, [rows, 1, 1], threads, &job).sharing(2 * experts.count * size_of::<f32>()),
        );
        fetching.inspect(|fetching| self.push(fetching.launch(experts, job.fetched_experts)));
        job
    }

    fn sort(&mut self, experts: &Experts, route: &Route) -> (Sort, Routes) {
        let picks = self.shape.rows * experts.used;
        let token_warps = if picks > 24 * experts.count { 2 } else { 1 };
        // Each expert that is picked has at most one batch that is not full.
        let most_batches = picks / (32 * token_warps) + experts.count.min(picks);
        let job = Sort {
            picks: route.picks,
            experts_of_picks: route.experts_of_picks,
            tokens_of_slots: self.scratch::<u32>(picks),
            batches: self.scratch::<u8>(most_batches * BATCH_BYTES),
            experts_of_batches: self.scratch::<u32>(most_batches),
            experts: route.experts,
            used: route.used,
            count: picks as u32,
            batch_slots: 32 * token_warps as u32,
            most_batches: most_batches as u32,
            padding: 0,
        };
        self.push(Launch::new(Kernel::SortPicks, [1, 1, 1], 1024, &job).sharing(20 * experts.count));
        (
            job,
            Routes::Batches { batches: job.batches, experts: job.experts_of_batches, count: most_batches, token_warps },
        )
    }
}
