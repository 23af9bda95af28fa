//! The kernels, each of which is a template in `plugins/cuda/kernels` with its parameters, and one launch of one.

use widelane_quant::TensorType;

use crate::arguments::*;
use crate::matrix::Type;
use crate::sublayer::Attention;

/// The most in a matvec's thread block.
pub const MATVEC_THREADS: usize = 512;

/// Sizes are those of a head, and then the bytes of a stored key's value, or a convolution's taps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Pack(Type),
    Fetch([Type; 3]),
    Matvec(Vec<Type>),
    GatedMatvec(Type),
    Gemm(Vec<Type>),
    Normalize,
    Activate,
    Combine,
    Route,
    SortPicks,
    AttendToken(usize, usize),
    StorePrompt(usize, usize),
    AttendPrompt(usize, usize),
    MergeHeads(usize),
    Convolve(usize, usize),
    DeltaRule(usize, usize),
    GateHeads(usize),
    ConvertCache(usize, usize),
    ConvertRecurrent(usize, usize),
}

/// The queries that a warp attends with at once, as far as its registers go.
pub fn queries_in_warp(head_size: usize) -> usize {
    match head_size {
        ..=128 => 8,
        129..=256 => 4,
        _ => 2,
    }
}

/// A warp for each query of a KV head, one for its key and one for its value, as far as a thread block goes.
pub fn warps_for_token(group: usize) -> usize {
    (group + 2).min(8)
}

/// A block of the cache, then queries and their weights: of one token, or of four warps' worth of a prompt.
pub fn attention_shared_bytes(attention: &Attention, kv_bytes: usize, by_token: bool) -> usize {
    let (size, group) = (attention.size, (attention.job.heads / attention.job.kv_heads) as usize);
    let floats = match by_token {
        true => (group + 1) * size + warps_for_token(group) * KV_BLOCK,
        false => 4 * queries_in_warp(size) * (size + KV_BLOCK),
    };
    attention.block_bytes(kv_bytes) + floats * size_of::<f32>()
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
        let types = |types: &[Type]| types.iter().map(|ty| ty.in_file().to_string()).collect();
        let sizes = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect();
        match *self {
            Self::Pack(ty) => define!("pack", types(&[ty]), Pack, 128),
            Self::Fetch(ref all) => define!("fetch", types(all), Fetch, 32),
            Self::Matvec(ref all) => define!("matvec", types(all), Product, MATVEC_THREADS),
            Self::GatedMatvec(ty) => define!("gated_matvec", types(&[ty]), Product, MATVEC_THREADS),
            Self::Gemm(ref all) => define!("gemm", types(all), Product, 256),
            Self::Normalize => define!("normalize", Vec::new(), Normalize, 1024),
            Self::Activate => define!("activate", Vec::new(), Activate, 256),
            Self::Combine => define!("combine", Vec::new(), Combine, 512),
            Self::Route => define!("route", Vec::new(), Route, 512),
            Self::SortPicks => define!("sort_picks", Vec::new(), Sort, 1024),
            Self::ConvertCache(size, bytes) => define!("convert_cache", sizes(&[size, bytes]), Convert, 256),
            Self::ConvertRecurrent(size, taps) => define!("convert_recurrent", sizes(&[size, taps]), Convert, 256),
            Self::AttendToken(size, bytes) => define!("attend_token", sizes(&[size, bytes]), Attend, 256),
            Self::StorePrompt(size, bytes) => define!("store_prompt", sizes(&[size, bytes]), Attend, 128),
            Self::AttendPrompt(size, bytes) => {
                define!("attend_prompt", sizes(&[size, bytes, queries_in_warp(size)]), Attend, 128)
            }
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
        matches!(self, Self::Gemm(_) | Self::AttendPrompt(..))
    }

    /// Whether it waits for the kernel before it by itself, so that it may start early.
    pub fn overlaps(&self) -> bool {
        !matches!(self, Self::Pack(_))
    }

    /// The entry point, to be compiled after the templates.
    pub fn source(&self) -> String {
        let Definition { template, parameters, argument: (argument, bytes), most_threads } = self.definition();
        let parameters = if parameters.is_empty() { String::new() } else { format!("<{}>", parameters.join(", ")) };
        // A row of 4-bit weights leaves enough registers for two thread blocks on a multiprocessor.
        let narrow = |ty: &Type| matches!(ty.in_file(), TensorType::Q4_K | TensorType::Q4_0);
        let blocks = match self {
            Self::Matvec(types) if types.iter().all(narrow) => ", 2",
            Self::GatedMatvec(ty) if narrow(ty) => ", 2",
            _ => "",
        };
        // The packer stands for all the kernels of its type.
        let tile = match self {
            Self::Pack(ty) => format!("Format{parameters}::TILE_BYTES == {}", ty.tile_bytes()),
            _ => "true".to_owned(),
        };
        format!(
            "static_assert(sizeof({argument}) == {bytes} && sizeof(Group) == {GROUP_BYTES} && {tile});\n\
             static_assert(sizeof(Pick) == {PICK_BYTES} && sizeof(Batch) == {BATCH_BYTES} && MOST_USED == {MOST_USED});\n\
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
