//! The vector operations that the loops are written in.

use crate::{Isa, Prefetching};

/// A register of 32-bit lanes. A value of the implementing type is proof that the CPU has the instructions.
///
/// Every float operation is one correctly rounded IEEE operation, so all implementations give the same bits.
///
/// # Safety
/// For each `unsafe` method, `COUNT` elements must be readable or writable at the pointer. Any alignment will do.
pub trait Lanes: Copy {
    const ISA: Isa;
    const PREFETCHING: Prefetching;
    /// Lanes in a register; divides 16.
    const COUNT: usize;
    /// The longest table that [`permute_pairs`](Self::permute_pairs) takes.
    const MOST_PERMUTED: usize = 0;
    type Int: Copy;
    type Float: Copy;

    unsafe fn read(self, at: *const u8) -> Self::Int;
    unsafe fn write(self, at: *mut u8, value: Self::Int);
    unsafe fn read_i8(self, at: *const u8) -> Self::Int;
    unsafe fn read_u16(self, at: *const u8) -> Self::Int;
    unsafe fn read_f16(self, at: *const u8) -> Self::Float;
    /// Writes the low byte of each lane.
    unsafe fn write_i8(self, at: *mut i8, value: Self::Int);

    fn int(self, value: i32) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn max_int(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, a: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, a: Self::Int, bits: usize) -> Self::Int;
    fn shift_right_signed(self, a: Self::Int, bits: usize) -> Self::Int;
    /// Replaces each byte, which must be below 16, by its entry in the table.
    fn look_up(self, table: &[u8; 16], indices: Self::Int) -> Self::Int;
    fn largest_int(self, a: Self::Int) -> i32;

    fn float(self, value: f32) -> Self::Float;
    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// Either operand if one is NaN.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `then` where `a < b`, else `otherwise` (so also for NaN).
    fn if_less(self, a: Self::Float, b: Self::Float, then: Self::Float, otherwise: Self::Float) -> Self::Float;
    fn convert(self, a: Self::Int) -> Self::Float;
    fn bits(self, a: Self::Float) -> Self::Int;
    fn with_bits(self, a: Self::Int) -> Self::Float;
    fn largest(self, a: Self::Float) -> f32;
    /// Adds the upper half of the lanes to the lower half until one is left.
    fn sum(self, a: Self::Float) -> f32;
    /// Returns `a`, which the compiler must have computed by this point, rather than keep its operands for later.
    fn settle(self, a: Self::Float) -> Self::Float;

    /// The entries for the low and for the high halves of a word for each lane. Each half must be below `N`.
    ///
    /// AVX2 takes these plain loads too: on Zen 3 they are faster than `vpgatherdd`.
    #[inline(always)]
    unsafe fn gather_pairs<const N: usize>(self, table: &[u32; N], pairs: *const u32) -> [Self::Int; 2] {
        let mut words = [[0_u32; 16]; 2];
        for lane in 0..Self::COUNT {
            // A plain read would become one for each half, and loads are what this waits for.
            let pair = pairs.add(lane).read_volatile() as usize;
            (words[0][lane], words[1][lane]) = (*table.get_unchecked(pair & 0xffff), *table.get_unchecked(pair >> 16));
        }
        [self.read(words[0].as_ptr().cast()), self.read(words[1].as_ptr().cast())]
    }

    /// Replaces each 16-bit half of each lane, which must be below `N`, by its entry in the table.
    unsafe fn permute_pairs<const N: usize>(self, _table: &[u16; N], _indices: Self::Int) -> Self::Int {
        unreachable!("only tables of up to `MOST_PERMUTED` entries are permuted")
    }

    #[inline(always)]
    unsafe fn read_f32(self, at: *const f32) -> Self::Float {
        self.with_bits(self.read(at.cast()))
    }

    #[inline(always)]
    unsafe fn write_f32(self, at: *mut f32, value: Self::Float) {
        self.write(at.cast(), self.bits(value));
    }

    /// The first `COUNT` values.
    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Float {
        // SAFETY: slicing has checked the length.
        unsafe { self.read_f32(values[..Self::COUNT].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, values: &mut [f32], value: Self::Float) {
        // SAFETY: slicing has checked the length.
        unsafe { self.write_f32(values[..Self::COUNT].as_mut_ptr(), value) }
    }
}

/// Floats are reduced through this many partial sums, value `i` going to sum `i % 32`: a GPU warp's width.
pub const PARTIAL_SUMS: usize = 32;

/// Folds 32 partial sums, held in the first `32 / COUNT` registers, by repeated halving.
#[inline(always)]
pub fn fold_partial_sums<L: Lanes>(lanes: L, mut sums: [L::Float; PARTIAL_SUMS]) -> f32 {
    unroll!(half in [16 8 4 2 1] {
        let registers = half / L::COUNT;
        for i in 0..registers {
            sums[i] = lanes.add(sums[i], sums[i + registers]);
        }
    });
    lanes.sum(sums[0])
}

/// Makes the compiler forget what memory holds. It then reloads from L1, where it would otherwise keep more values
/// alive than there are registers.
#[inline(always)]
pub fn forget_memory() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}
