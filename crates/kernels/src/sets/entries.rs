//! Macros that stamp out an instruction set's `#[target_feature]` entries and their rows of the kernel table.

/// Implements methods of a token type whose bodies are intrinsics that touch no memory but their arguments.
macro_rules! lane_ops {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> $out {
            // SAFETY: the token `self` is made only inside entries that run on a CPU with its instructions.
            unsafe { $body }
        }
    )*};
}

/// Implements methods of a token type that read or write through a pointer, under their trait's contract.
macro_rules! memory_ops {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)*) => {
        $(#[inline(always)] unsafe fn $name(self, $($arg: $ty),*) -> $out $body)*
    };
}

/// Declares a module's `KERNELS`. The one list of `features` both compiles the entries and decides which hosts run them.
///
/// `matvec` and `gemm` each name a function `kernel::<Format, _, VECTORS>(dot, job, out, staging)`, the token type of
/// its dot product, and the registers of rows in its tiles. `floats` names the lanes of the float kernels.
macro_rules! kernel_set {
    (
        isa: $isa:ident,
        features: $features:tt,
        lanes: $lanes:ident,
        jobs: [$($job:ident),*],
        $(matvec: $matvec:ident($matvec_dot:ident, $matvec_vectors:literal),)?
        gemm: $gemm:ident($gemm_dot:ident, $gemm_vectors:literal),
        $(floats: $floats:ident,)?
    ) => {
        pub static KERNELS: $crate::KernelSet = $crate::KernelSet {
            isa: $crate::Isa::$isa,
            features: &$features,
            jobs: &[$($crate::Job::$job),*],
            prefetching: <$lanes as $crate::loops::lanes::Lanes>::PREFETCHING,
            set_up_thread: None,
            matmuls: &[
                $(with_matrix_types!(integer_rows!(MATVEC $features Decode $matvec $matvec_dot $matvec_vectors)),)?
                with_matrix_types!(integer_rows!(GEMM $features Prefill $gemm $gemm_dot $gemm_vectors)),
                $(with_matrix_types!(float_rows!($features $floats)),)?
            ],
            loops: kernel_set!(@optional $(float_loops!($features $floats))?),
        };
    };
    (@optional) => { None };
    (@optional $value:expr) => { Some($value) };
}

/// One table row. The entry's symbol holds the type's name, by which `tools/loop_cycles.py` finds it.
macro_rules! matmul_row {
    ([$($feature:literal),*] $ty:ident, $phase:ident, $isa:expr, |$job:ident, $out:ident, $staging:pat_param| $body:expr) => {{
        use $crate::{MatmulKernel, PanelJob, PanelRow, Phase, Signature, Staging};
        #[allow(non_snake_case)]
        $(#[target_feature(enable = $feature)])*
        unsafe fn $ty($job: &PanelJob, $out: *mut PanelRow, $staging: &mut Staging) -> Signature {
            $body;
            Signature { isa: $isa, phase: Phase::$phase }
        }
        MatmulKernel { ty: widelane_quant::TensorType::$ty, phase: Phase::$phase, run: $ty }
    }};
}

/// A row for each quantised type. `$label` goes into the entries' symbols.
macro_rules! integer_rows {
    ($label:ident $features:tt $phase:ident $kernel:ident $dot:ident $vectors:literal $floats:tt [$($ty:ident)*]) => {{
        const $label: &[$crate::MatmulKernel] = &[$(
            matmul_row!($features $ty, $phase, $dot::ISA, |job, out, staging| {
                $kernel::<$crate::formats::$ty, _, $vectors>($dot(()), job, out, staging)
            })
        ),*];
        $label
    }};
}

/// A row for each float type in each phase.
macro_rules! float_rows {
    ($features:tt $lanes:ident [$($ty:ident)*] $quantised:tt) => {{
        const FLOAT: &[$crate::MatmulKernel] = &[
            $(float_rows!(@one $features $lanes $ty Decode),)*
            $(float_rows!(@one $features $lanes $ty Prefill),)*
        ];
        FLOAT
    }};
    (@one $features:tt $lanes:ident $ty:ident $phase:ident) => {
        matmul_row!($features $ty, $phase, <$lanes as $crate::loops::lanes::Lanes>::ISA, |job, out, _| {
            let tokens = if Phase::$phase == Phase::Decode { 1 } else { job.tokens };
            $crate::loops::float_matmul::multiply::<_, $crate::formats::$ty>($lanes(()), job, tokens, out)
        })
    };
}

/// The [`Loops`](super::Loops) of a token type.
macro_rules! float_loops {
    ($features:tt $lanes:ident) => {{
        use $crate::Isa;
        use $crate::loops::attention::{self, BlockJob, Partials, Scores};
        use $crate::loops::convolution::{self, ConvolutionJob};
        use $crate::loops::elementwise::{self, Activation, GroupPart, Pairing};
        use $crate::loops::indexer;
        use $crate::loops::recurrence::{self, RuleJob};
        float_loops!(@all $features $lanes:
            elementwise::quantize(values: &[f32], part: &mut GroupPart<'_>) -> (),
            elementwise::sum_of_squares(values: &[f32]) -> f32,
            elementwise::scale(values: &mut [f32], factor: f32, weights: Option<&[f32]>) -> (),
            elementwise::add_scaled(sums: &mut [f32], values: &[f32], factor: f32) -> (),
            elementwise::gate(activation: Activation, values: &mut [f32], gates: &[f32]) -> (),
            elementwise::activate(activation: Activation, values: &mut [f32]) -> (),
            elementwise::centre(values: &mut [f32]) -> (),
            elementwise::rotate(pairing: Pairing, head: &mut [f32], angles: &[f32]) -> (),
            elementwise::finish_logits(logits: &mut [f32], cap: Option<f32>) -> (bool, Isa),
            attention::attend_block(job: &BlockJob<'_>, scores: &mut Scores, out: Partials<'_>) -> Isa,
            attention::merge_block(total: Partials<'_>, block: Partials<'_>, width: usize) -> (),
            indexer::score_panel(panel: &[f32], queries: &[f32], products: &mut [$crate::PanelRow]) -> Isa,
            convolution::convolve(job: &ConvolutionJob<'_>, history: &mut [f32]) -> Isa,
            recurrence::delta_rule(job: &RuleJob, state: &mut [f32]) -> Isa,
            recurrence::state_scan(job: &RuleJob, skip: f32, state: &mut [f32]) -> Isa
        )
    }};
    (@all $features:tt $lanes:ident: $($module:ident::$name:ident $args:tt -> $out:ty),*) => {
        $crate::Loops { $($name: float_loops!(@one $features $lanes, $module::$name $args -> $out)),* }
    };
    (@one [$($feature:literal),*] $lanes:ident, $module:ident::$name:ident($($arg:ident: $ty:ty),*) -> $out:ty) => {{
        $(#[target_feature(enable = $feature)])*
        unsafe fn $name($($arg: $ty),*) -> $out {
            $module::$name($lanes(()), $($arg),*)
        }
        $name
    }};
}

/// Implements [`Dot`](crate::loops::dot::Dot) for a [`QuadDot`](crate::loops::dot::QuadDot).
macro_rules! quad_dot {
    ($dot:ident, $isa:expr, $lanes:ident, tile_tokens: $whole:literal, with_halves: $halves:literal $(, $($item:item)*)?) => {
        impl $crate::loops::dot::Dot for $dot {
            const ISA: Isa = $isa;
            const TILE_TOKENS: [usize; 2] = [$whole, $halves];
            type Lanes = $lanes;

            #[inline(always)]
            fn lanes(self) -> $lanes {
                $lanes(())
            }

            $($($item)*)?

            #[inline(always)]
            unsafe fn terms<F: Format, const R: usize, const T: usize>(
                self,
                weights: &impl $crate::loops::dot::Weights<Self>,
                tokens: *const $crate::group::Group,
                block: usize,
            ) -> [[<$lanes as Lanes>::Float; R]; T] {
                $crate::loops::dot::quad_terms::<Self, F, R, T>(self, weights, tokens, block)
            }
        }
    };
}

/// The names of those features that the standard library's macro `$detect` finds.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! detected {
    ($detect:ident: $($feature:tt)*) => {
        [$(($feature, std::arch::$detect!($feature))),*]
            .into_iter()
            .filter_map(|(name, present)| present.then_some(name))
            .collect()
    };
}
