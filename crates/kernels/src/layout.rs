//! How weights and the KV cache lie in memory.
//!
//! A matrix is cut into panels of 32 rows. For each of the file's blocks along the depth, a panel holds the 32 rows'
//! blocks interleaved field by field: the field at byte `o` of row `r`'s block is at `32 * o + r * size`, where `size`
//! is 4 for a word of codes and 2 for an f16. So a lane of a register is a row, a panel is read front to back, and a
//! weight takes the bits that it takes in the file.
//!
//! Within those bits, a type may have its codes rearranged, so that each block of 32 values has words of its own and
//! one short loop unpacks them all. Its record in [`formats`](crate::formats) says how.

pub const PANEL_ROWS: usize = 32;
/// Values under one activation scale. The arithmetic fixes this and [`GROUP`]; a file's blocks have their own length.
pub const BLOCK: usize = 32;
/// Values whose terms are summed before they join the total.
pub const GROUP: usize = 256;
pub const GROUP_BLOCKS: usize = GROUP / BLOCK;
/// Positions whose attention is worked out before it is merged.
pub const KV_BLOCK: usize = 64;
pub const CACHE_LINE: usize = 64;
/// The largest offsets that weights' codes carry: in types that scale whole blocks, and in those that scale halves.
pub const BLOCK_OFFSET: i32 = 128;
pub const HALF_OFFSET: i32 = 32;
/// The offset of every type that 16-bit sums take in quarters of a block.
pub const QUARTER_OFFSET: i32 = 64;

/// How keys and values are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum KvType {
    /// Half precision.
    #[default]
    F16,
    /// Eight bits, with a scale for each head at each position.
    Q8,
}

/// One KV head's block of 64 positions: two panels of keys (a row is a position), then panels of values (a row is a
/// channel), then for `Q8` the 64 keys' and the 64 values' f32 scales.
///
/// In a latent cache the value is the start of the key, so the keys are held once, in the form that values have.
#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    pub ty: KvType,
    /// The length of a key.
    pub size: usize,
    /// For a latent cache, the length of a value: whole panels, and shorter than the key.
    pub latent: Option<usize>,
}

impl HeadLayout {
    #[inline]
    pub fn plain(ty: KvType, size: usize) -> Self {
        Self { ty, size, latent: None }
    }

    #[inline]
    pub fn element_bytes(self) -> usize {
        if self.ty == KvType::F16 { 2 } else { 1 }
    }

    #[inline]
    pub fn value_size(self) -> usize {
        self.latent.unwrap_or(self.size)
    }

    /// The length of a value, rounded up to whole panels.
    #[inline]
    pub fn padded_size(self) -> usize {
        self.value_size().next_multiple_of(PANEL_ROWS)
    }

    #[inline]
    pub fn values_offset(self) -> usize {
        if self.latent.is_some() { 0 } else { KV_BLOCK * self.size * self.element_bytes() }
    }

    #[inline]
    pub fn scales_offset(self) -> usize {
        self.values_offset() + KV_BLOCK * self.size.next_multiple_of(PANEL_ROWS) * self.element_bytes()
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.scales_offset() + if self.ty == KvType::Q8 { 2 * KV_BLOCK * size_of::<f32>() } else { 0 }
    }
}
