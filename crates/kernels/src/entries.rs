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

/// Repeats `$body` with `$index` a constant: each of the literals, or those below a bound that is known at compile time.
/// Loops would be unrolled to the same code, but LLVM's time grows with the square of the loops in a function.
macro_rules! unroll {
    ($index:ident in [$($value:literal)*] $body:block) => {$({
        #[allow(non_upper_case_globals)]
        const $index: usize = $value;
        $body
    })*};
    ($index:ident in $values:tt below $bound:expr, $body:block) => {
        unroll!($index in $values { if const { $index < $bound } $body })
    };
}

/// For each of a group's blocks: unrolled where a format needs the index to be a constant, and a loop otherwise.
/// Unrolled, a matvec outgrows the cache of decoded instructions and runs at little over half the speed.
macro_rules! each_block {
    ($format:ident, $index:ident < $count:ident $body:block) => {
        if const { $format::BLOCKS_SHARE_BYTES } {
            unroll!($index in [0 1 2 3 4 5 6 7] $body);
        } else if const { $format::TWO_LEVELS && $format::HAS_MINS } {
            // The last four blocks' scales are stored in another way.
            for $index in 0..4 $body
            for $index in 4..8 $body
        } else {
            for $index in 0..$count $body
        }
    };
}

/// For each of a tile's registers of rows, of which there are at most 4.
macro_rules! each_vector {
    ($index:ident < $bound:ident $body:block) => { unroll!($index in [0 1 2 3] below $bound, $body) };
}

/// For each of a tile's tokens, of which there are at most 8.
macro_rules! each_token {
    ($index:ident < $bound:ident $body:block) => { unroll!($index in [0 1 2 3 4 5 6 7] below $bound, $body) };
}

/// One table row. The entry's symbol holds the type's name, by which `tools/loop_cycles.py` finds it.
macro_rules! matmul_row {
    ($(#[$features:meta])* $ty:ident, $phase:ident, $isa:expr, |$job:ident, $out:ident, $staging:pat_param| $body:expr) => {{
        use $crate::{MatmulKernel, PanelJob, PanelRow, Phase, Signature, Staging};
        #[allow(non_snake_case)]
        $(#[$features])*
        unsafe fn $ty($job: &PanelJob, $out: *mut PanelRow, $staging: &mut Staging) -> Signature {
            $body;
            Signature { isa: $isa, phase: Phase::$phase }
        }
        MatmulKernel { ty: widelane_quant::TensorType::$ty, phase: Phase::$phase, run: $ty }
    }};
}

/// Rows for every quantised type, from a function `$kernel::<Format, _, VECTORS>(token, job, out, staging)`.
macro_rules! integer_rows {
    ($(#[$features:meta])* $phase:ident, $kernel:path, $dot:ident, $vectors:literal) => {
        integer_rows!(@each [$(#[$features])*] $phase, $kernel, $dot, $vectors:
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS)
    };
    (@each $features:tt $phase:ident, $kernel:path, $dot:ident, $vectors:literal: $($ty:ident)*) => {
        &[$(integer_rows!(@one $features $phase, $kernel, $dot, $vectors, $ty)),*]
    };
    (@one [$(#[$features:meta])*] $phase:ident, $kernel:path, $dot:ident, $vectors:literal, $ty:ident) => {
        matmul_row!($(#[$features])* $ty, $phase, $dot::ISA, |job, out, staging| {
            use $kernel as kernel;
            kernel::<$crate::formats::$ty, _, $vectors>($dot(()), job, out, staging)
        })
    };
}

/// Rows for the float types, in both phases.
macro_rules! float_rows {
    ($(#[$features:meta])* $lanes:ident) => {
        &[
            float_rows!(@one $(#[$features])* $lanes, F32, Decode),
            float_rows!(@one $(#[$features])* $lanes, F16, Decode),
            float_rows!(@one $(#[$features])* $lanes, BF16, Decode),
            float_rows!(@one $(#[$features])* $lanes, F32, Prefill),
            float_rows!(@one $(#[$features])* $lanes, F16, Prefill),
            float_rows!(@one $(#[$features])* $lanes, BF16, Prefill),
        ]
    };
    (@one $(#[$features:meta])* $lanes:ident, $ty:ident, $phase:ident) => {
        matmul_row!($(#[$features])* $ty, $phase, $lanes::ISA, |job, out, _| {
            use $crate::float_matmul;
            let tokens = if Phase::$phase == Phase::Decode { 1 } else { job.tokens };
            float_matmul::multiply::<_, float_matmul::$ty>($lanes(()), job, tokens, out)
        })
    };
}

/// The [`Loops`](super::Loops) of a token type.
macro_rules! float_loops {
    ($(#[$features:meta])* $lanes:ident) => {{
        use $crate::isa::Isa;
        use $crate::attention::{self, BlockJob, Partials, Scores};
        use $crate::delta::{self, ConvolutionJob, RuleJob};
        use $crate::elementwise::{self, Activation, GroupPart, Pairing};
        float_loops!(@all [$(#[$features])*] $lanes:
            elementwise::quantize(values: &[f32], part: &mut GroupPart<'_>) -> (),
            elementwise::sum_of_squares(values: &[f32]) -> f32,
            elementwise::scale(values: &mut [f32], factor: f32, weights: Option<&[f32]>) -> (),
            elementwise::add_scaled(sums: &mut [f32], values: &[f32], factor: f32) -> (),
            elementwise::gate(activation: Activation, values: &mut [f32], gates: &[f32]) -> (),
            elementwise::rotate(pairing: Pairing, head: &mut [f32], angles: &[f32]) -> (),
            elementwise::finish_logits(logits: &mut [f32], cap: Option<f32>) -> (bool, Isa),
            attention::attend_block(job: &BlockJob<'_>, scores: &mut Scores, out: Partials<'_>) -> Isa,
            attention::merge_block(total: Partials<'_>, block: Partials<'_>, width: usize) -> (),
            delta::convolve(job: &ConvolutionJob<'_>, history: &mut [f32]) -> Isa,
            delta::delta_rule(job: &RuleJob, state: &mut [f32]) -> Isa
        )
    }};
    (@all $features:tt $lanes:ident: $($module:ident::$name:ident $args:tt -> $out:ty),*) => {
        $crate::Loops { $($name: float_loops!(@one $features $lanes, $module::$name $args -> $out)),* }
    };
    (@one [$(#[$features:meta])*] $lanes:ident, $module:ident::$name:ident($($arg:ident: $ty:ty),*) -> $out:ty) => {{
        $(#[$features])*
        unsafe fn $name($($arg: $ty),*) -> $out {
            $module::$name($lanes(()), $($arg),*)
        }
        $name
    }};
}

/// Implements [`Dot`](super::dot::Dot) for a [`QuadDot`](super::dot::QuadDot).
macro_rules! quad_dot {
    ($dot:ident, $isa:expr, $lanes:ident, tile_tokens: $whole:literal, with_halves: $halves:literal $(, $($item:item)*)?) => {
        impl $crate::dot::Dot for $dot {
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
                weights: &impl $crate::dot::Weights<Self>,
                tokens: *const $crate::group::Group,
                block: usize,
            ) -> [[<$lanes as Lanes>::Float; R]; T] {
                $crate::dot::quad_terms::<Self, F, R, T>(self, weights, tokens, block)
            }
        }
    };
}
