//! Compiles the kernels that a model needs with NVRTC, for the GPU that is there, and keeps them on disk.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use crate::driver::{Function, Gpu, Stream};
use crate::kernel::{Kernel, Launch};
use crate::nvrtc::Nvrtc;
use crate::{Failure, Result, abi, code_books};

macro_rules! sources {
    ($($file:literal)*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../kernels/", $file))),*)
    };
}

static TEMPLATES: LazyLock<String> = LazyLock::new(|| {
    code_books::source()
        + sources!(
            "common.cuh" "formats.cuh" "low_bits.cuh" "pack.cuh" "product.cuh" "matvec.cuh" "gemm.cuh" "rows.cuh"
            "experts.cuh" "attention.cuh" "delta.cuh" "stored.cuh"
        )
});
/// The CPU's bits need IEEE arithmetic with subnormals, and no fusing but what is written.
const OPTIONS: [&str; 6] =
    ["--std=c++17", "-default-device", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

pub struct Compiler {
    architecture: i32,
    nvrtc: Nvrtc,
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(architecture: i32, driver_major: i32, cache: Option<PathBuf>) -> Result<Self> {
        Ok(Self { architecture, nvrtc: Nvrtc::for_driver(driver_major)?, cache })
    }

    pub fn version(&self) -> (i32, i32) {
        self.nvrtc.version
    }

    fn cubin(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let source = TEMPLATES.clone() + &kernel.source();
        let key = Sha256::digest(format!("{source}{OPTIONS:?}{:?}{}", self.version(), self.architecture));
        let path = self.cache.as_ref().map(|folder| folder.join(format!("{}-{key:.16x}.cubin", kernel.name())));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let target = format!("--gpu-architecture=sm_{}", self.architecture);
        let cubin = self.nvrtc.compile(&source, &[&OPTIONS[..], &[&target]].concat()).map_err(|log| {
            Failure(abi::FAILED, format!("NVRTC cannot compile {} for sm_{}: {log}", kernel.name(), self.architecture))
        })?;
        if let Some((path, Err(error))) = path.as_deref().map(|path| (path, write_cached(path, &cubin))) {
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| {
                eprintln!("warning: cannot write {}, so kernels are compiled at each start: {error}", path.display())
            });
        }
        Ok(cubin)
    }

    /// In the order of `kernels`.
    fn cubins(&self, kernels: &[&Kernel]) -> Result<Vec<Vec<u8>>> {
        let share = kernels.len().div_ceil(std::thread::available_parallelism().map_or(1, Into::into)).max(1);
        std::thread::scope(|scope| {
            let compile = |some: &[&Kernel]| some.iter().map(|kernel| self.cubin(kernel)).collect::<Vec<_>>();
            let threads: Vec<_> = kernels.chunks(share).map(|some| scope.spawn(move || compile(some))).collect();
            threads.into_iter().flat_map(|thread| thread.join().expect("compiling does not panic")).collect()
        })
    }
}

/// A cached file is a cubin and then its SHA-256. One that is damaged is compiled again.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = std::fs::read(path).ok()?;
    let digest = cubin.split_off(cubin.len().checked_sub(Sha256::output_size())?);
    (Sha256::digest(&cubin)[..] == digest).then_some(cubin)
}

fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &Sha256::digest(cubin)].concat())?;
    file.persist(path).map(drop).map_err(Into::into)
}

/// The kernels that are on the device.
pub struct Library {
    pub compiler: Compiler,
    functions: HashMap<Kernel, Function>,
}

impl Library {
    pub fn new(compiler: Compiler) -> Self {
        Self { compiler, functions: HashMap::new() }
    }

    /// Loads those of `kernels` that are not yet there.
    pub fn provide<'a>(&mut self, gpu: &Gpu, kernels: impl IntoIterator<Item = &'a Kernel>) -> Result<()> {
        let missing: HashSet<&Kernel> =
            kernels.into_iter().filter(|kernel| !self.functions.contains_key(kernel)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let missing = Vec::from_iter(missing);
        for (&kernel, cubin) in missing.iter().zip(self.compiler.cubins(&missing)?) {
            self.functions.insert(kernel.clone(), gpu.load(&cubin, kernel)?);
        }
        Ok(())
    }

    /// The kernel must have been provided.
    pub fn launch(&self, stream: &Stream, launch: &Launch) -> Result<()> {
        stream.launch(&self.functions[&launch.kernel], launch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::Type;

    #[test]
    fn a_damaged_cubin_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel.cubin");
        write_cached(&path, b"code").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"code");
        let stored = std::fs::read(&path).unwrap();
        for damaged in [&stored[1..], &stored[..5], &[]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }

    #[test]
    #[ignore = "needs NVRTC; tools/compile-cuda-kernels installs it and runs this"]
    fn every_kernel_compiles() {
        let mut kernels = vec![Kernel::Normalize, Kernel::Activate, Kernel::Combine, Kernel::Route, Kernel::SortPicks];
        for (size, bytes) in [(16, 1), (512, 2)] {
            let of_cache = [Kernel::AttendToken, Kernel::StorePrompt, Kernel::AttendPrompt, Kernel::ConvertCache];
            kernels.extend(of_cache.map(|kernel| kernel(size, bytes)));
            let of_delta = [Kernel::Convolve, Kernel::DeltaRule, Kernel::ConvertRecurrent];
            kernels.extend(of_delta.map(|kernel| kernel(size.min(256), 4)));
            kernels.extend([Kernel::MergeHeads(size), Kernel::GateHeads(size.min(256))]);
        }
        // The oldest compiler builds for the oldest GPU, and the newest for the newest. Products take seconds each, so
        // the two share out the types.
        for (turn, (cuda, architecture)) in [(12, 80), (13, 90)].into_iter().enumerate() {
            let types = Vec::from_iter(Type::all().skip(turn).step_by(2));
            let mut products = vec![Kernel::GatedMatvec(types[0]), Kernel::Matvec(types.clone())];
            products.push(Kernel::Fetch([types[0], types[2], types[8]]));
            products.extend(types.into_iter().flat_map(|ty| [Kernel::Gemm(vec![ty]), Kernel::Pack(ty)]));
            let all = Vec::from_iter(kernels.iter().chain(&products));
            let compiler = Compiler::new(architecture, cuda, None).unwrap();
            assert_eq!(compiler.version(), (cuda, 0));
            let cubins = compiler.cubins(&all).unwrap_or_else(|Failure(_, log)| panic!("{log}"));
            assert_eq!(cubins.iter().filter(|cubin| cubin.starts_with(b"\x7fELF")).count(), all.len());
        }
    }
}
