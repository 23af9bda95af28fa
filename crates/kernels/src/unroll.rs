//! Macros that unroll the loops of a register tile.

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
        if const { matches!($format::BLOCKS, $crate::formats::Blocks::ShareBytes) } {
            unroll!($index in [0 1 2 3 4 5 6 7] $body);
        } else if const { matches!($format::BLOCKS, $crate::formats::Blocks::TwoKinds) } {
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
