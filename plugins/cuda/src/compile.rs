//! Compiles the kernels that a model needs with NVRTC, for the GPU that is there, and keeps them on disk.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};

use crate::driver::{Function, Gpu};
use crate::kernel::{Kernel, Launch};
use crate::{Failure, Result, abi};

macro_rules! sources {
    ($($file:literal)*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../kernels/", $file))),*)
    };
}

const TEMPLATES: &str =
    sources!("common.cuh" "formats.cuh" "matvec.cuh" "gemm.cuh" "rows.cuh" "attention.cuh" "delta.cuh");
/// The CPU's bits need IEEE arithmetic with subnormals, and no fusing but what is written.
const OPTIONS: [&str; 6] =
    ["--std=c++17", "-default-device", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

pub struct Compiler {
    architecture: i32,
    pub version: (i32, i32),
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(architecture: i32, cache: Option<PathBuf>) -> Result<Self> {
        let mut version = (0, 0);
        // SAFETY: the first call only tries to load the library; the second needs it, and writes to two locals.
        if !unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut version.0, &mut version.1).result().is_ok() } {
            let remedy = "install the CUDA toolkit, or `pip install nvidia-cuda-nvrtc` and add \
                          its lib folder to LD_LIBRARY_PATH";
            return Err(Failure(
                abi::UNAVAILABLE,
                format!("NVRTC (libnvrtc), which compiles the kernels, is missing; {remedy}"),
            ));
        }
        Ok(Self { architecture, version, cache })
    }

    fn cubin(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        let source = format!("{TEMPLATES}{}", kernel.source());
        let key = Sha256::digest(format!("{source}{OPTIONS:?}{:?}{}", self.version, self.architecture));
        let path = self.cache.as_ref().map(|folder| folder.join(format!("{}-{key:.16x}.cubin", kernel.name())));
        if let Some(cubin) = path.as_deref().and_then(read_cached) {
            return Ok(cubin);
        }
        let cubin = self.compile(source).map_err(|log| {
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

    fn compile(&self, source: String) -> Result<Vec<u8>, String> {
        let source = CString::new(source).map_err(|error| error.to_string())?;
        let target = format!("--gpu-architecture=sm_{}", self.architecture);
        let program = result::create_program(&source, None).map_err(|error| error.to_string())?;
        // SAFETY: the program lives until the last call, and the cubin's buffer has the size that NVRTC gave.
        unsafe {
            let (mut cubin, mut size) = (Vec::new(), 0);
            let outcome = result::compile_program(program, &[&OPTIONS[..], &[&target]].concat())
                .and_then(|()| sys::nvrtcGetCUBINSize(program, &mut size).result())
                .and_then(|()| {
                    cubin.resize(size, 0_u8);
                    sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()
                });
            let log = result::get_program_log(program).unwrap_or_default();
            let _ = result::destroy_program(program);
            outcome.map(|()| cubin).map_err(|error| {
                format!("{error}: {}", String::from_utf8_lossy(bytemuck::cast_slice(&log)).trim_end_matches('\0'))
            })
        }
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
    pub fn launch(&self, gpu: &Gpu, launch: &Launch) -> Result<()> {
        gpu.launch(&self.functions[&launch.kernel], launch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Type;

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
        let mut kernels = vec![Kernel::Normalize, Kernel::Activate];
        kernels.push(Kernel::Matvec(Type::ALL.to_vec()));
        kernels.extend(Type::ALL.map(|ty| Kernel::Gemm(vec![ty])));
        kernels.extend([Type::Q4_K, Type::F16].map(Kernel::GatedMatvec));
        kernels.extend(Type::ALL.map(Kernel::Pack));
        for size in [16, 256] {
            let of_size =
                [Kernel::AttendToken, Kernel::StorePrompt, Kernel::AttendPrompt, Kernel::MergeHeads, Kernel::GateHeads];
            kernels.extend(of_size.map(|kernel| kernel(size)));
            kernels.extend([Kernel::Convolve(size, 4), Kernel::DeltaRule(size, 4)]);
        }
        for architecture in [80, 90] {
            let compiler = Compiler::new(architecture, None).unwrap();
            let cubins = compiler.cubins(&Vec::from_iter(&kernels)).unwrap_or_else(|Failure(_, log)| panic!("{log}"));
            assert_eq!(cubins.iter().filter(|cubin| cubin.starts_with(b"\x7fELF")).count(), kernels.len());
        }
    }
}
