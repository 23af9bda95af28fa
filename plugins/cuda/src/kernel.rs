//! The kernels, each of which is a template in `plugins/cuda/kernels` with its parameters, and one launch of one.

use crate::arguments::{Activate, Attend, GROUP, GROUP_BYTES, Normalize, Pack, Product, Recur, TILE_ROWS};

/// The most in a matvec's thread block.
pub const MATVEC_THREADS: usize = 512;

/// A tensor type that has kernels, under ggml's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(non_camel_case_types)]
pub enum Type {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    BF16 = 30,
}

impl Type {
    pub const ALL: [Self; 9] =
        [Self::Q4_K, Self::Q5_K, Self::Q6_K, Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::F16, Self::BF16, Self::F32];

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The same bits a weight as in the file.
    pub fn tile_bytes(self) -> usize {
        let group = match self {
            Self::Q4_0 | Self::Q4_K => 144,
            Self::Q5_0 | Self::Q5_K => 176,
            Self::Q6_K => 210,
            Self::Q8_0 => 272,
            Self::F16 | Self::BF16 => 512,
            Self::F32 => 1024,
        };
        TILE_ROWS * group
    }
}

/// Sizes are those of a head, and then a convolution's taps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Pack(Type),
    Matvec(Vec<Type>),
    GatedMatvec(Type),
    Gemm(Vec<Type>),
    Normalize,
    Activate,
    AttendToken(usize),
    StorePrompt(usize),
    AttendPrompt(usize),
    MergeHeads(usize),
    Convolve(usize, usize),
    DeltaRule(usize, usize),
    GateHeads(usize),
}

/// The queries that a warp attends with at once, as far as its registers go.
pub fn queries_in_warp(head_size: usize) -> usize {
    if head_size > 128 { 4 } else { 8 }
}

/// The shared memory of a matvec's thread block that makes `tiles` times 16 rows.
pub fn matvec_shared_bytes(depth: usize, tiles: usize) -> usize {
    depth.div_ceil(GROUP) * (GROUP_BYTES + tiles * TILE_ROWS * 16)
}

struct Definition {
    template: &'static str,
    parameters: Vec<String>,
    argument: (&'static str, usize),
    most_threads: usize,
}

impl Kernel {
    fn definition(&self) -> Definition {
        macro_rules! define {
            ($template:literal, $parameters:expr, $argument:ident, $threads:expr) => {
                Definition {
                    template: $template,
                    parameters: $parameters,
                    argument: (stringify!($argument), size_of::<$argument>()),
                    most_threads: $threads,
                }
            };
        }
        let types = |types: &[Type]| types.iter().map(|ty| format!("{ty:?}")).collect();
        let sizes = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect();
        match *self {
            Self::Pack(ty) => define!("pack", types(&[ty]), Pack, 128),
            Self::Matvec(ref all) => define!("matvec", types(all), Product, MATVEC_THREADS),
            Self::GatedMatvec(ty) => define!("gated_matvec", types(&[ty]), Product, MATVEC_THREADS),
            Self::Gemm(ref all) => define!("gemm", types(all), Product, 256),
            Self::Normalize => define!("normalize", Vec::new(), Normalize, 1024),
            Self::Activate => define!("activate", Vec::new(), Activate, 256),
            Self::AttendToken(size) => define!("attend_token", sizes(&[size]), Attend, 256),
            Self::StorePrompt(size) => define!("store_prompt", sizes(&[size]), Attend, 128),
            Self::AttendPrompt(size) => define!("attend_prompt", sizes(&[size, queries_in_warp(size)]), Attend, 128),
            Self::MergeHeads(size) => define!("merge_heads", sizes(&[size]), Attend, 128),
            Self::Convolve(size, taps) => define!("convolve", sizes(&[size, taps]), Recur, 32),
            Self::DeltaRule(size, taps) => define!("delta_rule", sizes(&[size, taps]), Recur, 64),
            Self::GateHeads(size) => define!("gate_heads", sizes(&[size]), Recur, 128),
        }
    }

    /// The symbol, which the report and profilers show, such as `q4_k_q6_k_matvec_cuda`.
    pub fn name(&self) -> String {
        let Definition { template, parameters, .. } = self.definition();
        let words = parameters.iter().map(|parameter| parameter.to_lowercase());
        let (sizes, types): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        [types, vec![template.to_owned()], sizes, vec!["cuda".to_owned()]].concat().join("_")
    }

    /// Whether it is bound by the shared memory that it can get, rather than by the time to start.
    pub fn wants_shared_memory(&self) -> bool {
        matches!(self, Self::Gemm(_) | Self::AttendPrompt(_))
    }

    /// The entry point, to be compiled after the templates.
    pub fn source(&self) -> String {
        let Definition { template, parameters, argument: (argument, bytes), most_threads } = self.definition();
        let parameters = if parameters.is_empty() { String::new() } else { format!("<{}>", parameters.join(", ")) };
        // A row of 4-bit weights leaves enough registers for two thread blocks on a multiprocessor.
        let narrow = |ty: &Type| matches!(ty, Type::Q4_K | Type::Q4_0);
        let blocks = match self {
            Self::Matvec(types) if types.iter().all(narrow) => ", 2",
            Self::GatedMatvec(ty) if narrow(ty) => ", 2",
            _ => "",
        };
        format!(
            "static_assert(sizeof({argument}) == {bytes} && sizeof(Group) == {GROUP_BYTES});\n\
             extern \"C\" __global__ void __launch_bounds__({most_threads}{blocks})\n\
             {}(const __grid_constant__ {argument} job) {{ {template}{parameters}(job); }}\n",
            self.name()
        )
    }
}

pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub block: [usize; 3],
    pub shared_bytes: usize,
    pub argument: Vec<u8>,
    /// The ids of the matrices that it multiplies by.
    pub matrices: Vec<u32>,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: [usize; 3], threads: usize, argument: &impl bytemuck::Pod) -> Self {
        let argument = bytemuck::bytes_of(argument).to_vec();
        Self { kernel, grid, block: [threads, 1, 1], shared_bytes: 0, argument, matrices: Vec::new() }
    }

    pub fn sharing(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }
}
