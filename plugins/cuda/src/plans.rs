//! The plans that have been made, their graphs, and the count of what they have run.

use std::collections::HashMap;

use crate::abi;
use crate::driver::Graph;
use crate::kernel::{Kernel, Launch};
use crate::plan::{Shape, Step};

/// Beyond this many, the one that was used longest ago goes.
const MOST_PLANS: usize = 128;

pub struct Plan {
    pub steps: Vec<Step>,
    /// For each step, its launches as a graph, once it has been recorded.
    pub graphs: Vec<Option<Graph>>,
    /// Passes that have not yet been added to the usage.
    passes: u64,
    last_used: u64,
}

impl Plan {
    pub fn new(steps: Vec<Step>) -> Self {
        Self { graphs: steps.iter().map(|_| None).collect(), steps, passes: 0, last_used: 0 }
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.steps.iter().flat_map(|step| if let Step::Launches(launches) = step { &launches[..] } else { &[] })
    }
}

/// The kernel and its calls, by matrix and phase.
type Usage = HashMap<(u32, u32), (Kernel, u64)>;

#[derive(Default)]
pub struct Plans {
    plans: HashMap<Shape, Plan>,
    clock: u64,
    usage: Usage,
}

impl Plans {
    pub fn has(&self, shape: &Shape) -> bool {
        self.plans.contains_key(shape)
    }

    pub fn insert(&mut self, shape: Shape, plan: Plan) {
        if self.plans.len() >= MOST_PLANS {
            let oldest = self.plans.values().map(|plan| plan.last_used).min();
            for (shape, mut plan) in self.plans.extract_if(|_, plan| Some(plan.last_used) == oldest) {
                count_passes(&shape, &mut plan, &mut self.usage);
            }
        }
        self.plans.insert(shape, plan);
    }

    /// The plan for a pass that is about to run.
    pub fn start(&mut self, shape: &Shape) -> &mut Plan {
        let plan = self.plans.get_mut(shape).expect("the plan was provided");
        self.clock += 1;
        (plan.passes, plan.last_used) = (plan.passes + 1, self.clock);
        plan
    }

    /// For when an address that they hold has changed.
    pub fn forget(&mut self) {
        self.plans.drain().for_each(|(shape, mut plan)| count_passes(&shape, &mut plan, &mut self.usage));
    }

    pub fn take_usage(&mut self, matrix_id: u32, phase: u32) -> abi::Usage {
        self.plans.iter_mut().for_each(|(shape, plan)| count_passes(shape, plan, &mut self.usage));
        self.usage.remove(&(matrix_id, phase)).map_or_else(abi::Usage::default, |(kernel, calls)| abi::Usage {
            kernel: kernel.name().as_str().into(),
            note: abi::Text::default(),
            calls,
        })
    }
}

fn count_passes(shape: &Shape, plan: &mut Plan, usage: &mut Usage) {
    let (phase, passes) = (if shape.rows == 1 { abi::DECODE } else { abi::PREFILL }, std::mem::take(&mut plan.passes));
    for launch in plan.launches().filter(|_| passes > 0) {
        for &id in &launch.matrices {
            let earlier = usage.get(&(id, phase)).map_or(0, |(_, calls)| *calls);
            usage.insert((id, phase), (launch.kernel.clone(), earlier + passes));
        }
    }
}
