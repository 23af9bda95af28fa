//! NVRTC, NVIDIA's compiler library, in a version whose code the driver can run.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::{Failure, Result, abi};

/// The versions of CUDA that the plugin is known to work with, newest first.
const MAJOR_VERSIONS: [i32; 2] = [13, 12];

type Program = *mut c_void;

pub struct Nvrtc {
    pub version: (i32, i32),
    /// Never unloaded, since it leaves exit handlers behind.
    library: &'static Library,
}

/// Calls a function that returns a status, which is 0 for success. Each use gives the types that nvrtc.h does.
macro_rules! call {
    ($library:expr, $function:literal($($argument:expr => $ty:ty),*)) => {
        // SAFETY: see above; the pointers are to locals, or to buffers of the size that NVRTC gave.
        match unsafe { $library.get::<unsafe extern "C" fn($($ty),*) -> c_int>($function).map(|it| it($($argument),*)) } {
            Ok(0) => Ok(()),
            Ok(status) => Err(format!("{} gave status {status}", $function)),
            Err(error) => Err(error.to_string()),
        }
    };
}

/// Every release of one major version has the same file name.
fn file_name(major: i32, windows: bool) -> String {
    if windows { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

/// What to say when a driver for CUDA `driver` has no NVRTC to go with it.
fn advice(driver: i32, too_new: Option<i32>) -> String {
    let package = if driver >= 13 { "nvidia-cuda-nvrtc==13.*" } else { "nvidia-cuda-nvrtc-cu12" };
    let problem = match too_new {
        Some(found) => format!("the only NVRTC is for CUDA {found}, whose code a driver for CUDA {driver} cannot run"),
        None => "NVRTC (libnvrtc), which compiles the kernels, is missing".to_owned(),
    };
    let (folder, variable) = if cfg!(windows) { ("bin", "PATH") } else { ("lib", "LD_LIBRARY_PATH") };
    format!(
        "{problem}; install the CUDA {driver} toolkit, or `pip install '{package}'` and add its {folder} folder to {variable}"
    )
}

impl Nvrtc {
    /// The newest that is installed and is not newer, in its major version, than the driver.
    pub fn for_driver(driver_major: i32) -> Result<Self> {
        // SAFETY: NVIDIA's library is trusted, as the driver is.
        let load = |major: i32| unsafe { Library::new(file_name(major, cfg!(windows))) }.ok();
        let (usable, too_new): (Vec<_>, Vec<_>) = MAJOR_VERSIONS.into_iter().partition(|&major| major <= driver_major);
        let Some(library) = usable.into_iter().find_map(load) else {
            let found = too_new.into_iter().find(|&major| load(major).is_some());
            return Err(Failure(abi::UNAVAILABLE, advice(driver_major, found)));
        };
        let (library, mut version) = (&*Box::leak(Box::new(library)), (0, 0));
        call!(library, "nvrtcVersion"(&mut version.0 => *mut c_int, &mut version.1 => *mut c_int))
            .map_err(|why| Failure(abi::UNAVAILABLE, why))?;
        Ok(Self { version, library })
    }

    /// A cubin, or the compiler's log.
    pub fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let (source, options) = (text(source)?, options.iter().copied().map(text).collect::<Result<Vec<_>, _>>()?);
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (library, mut program) = (self.library, null_mut());
        call!(library, "nvrtcCreateProgram"(
            &mut program => *mut Program, source.as_ptr() => *const c_char, null() => *const c_char,
            0 => c_int, null() => *const c_void, null() => *const c_void
        ))?;
        let compiled = call!(library, "nvrtcCompileProgram"(
            program => Program, options.len() as c_int => c_int, options.as_ptr() => *const *const c_char
        ));
        let outcome = match compiled {
            Ok(()) => self.cubin(program),
            Err(error) => Err(self.log(program).unwrap_or(error)),
        };
        call!(library, "nvrtcDestroyProgram"(&mut program => *mut Program)).and(outcome)
    }

    fn cubin(&self, program: Program) -> Result<Vec<u8>, String> {
        let mut size = 0;
        call!(self.library, "nvrtcGetCUBINSize"(program => Program, &mut size => *mut usize))?;
        let mut cubin = vec![0; size];
        call!(self.library, "nvrtcGetCUBIN"(program => Program, cubin.as_mut_ptr() => *mut u8)).map(|()| cubin)
    }

    fn log(&self, program: Program) -> Result<String, String> {
        let mut size = 0;
        call!(self.library, "nvrtcGetProgramLogSize"(program => Program, &mut size => *mut usize))?;
        let mut log = vec![0; size];
        call!(self.library, "nvrtcGetProgramLog"(program => Program, log.as_mut_ptr() => *mut u8))?;
        Ok(CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_is_sought_by_the_name_that_nvidia_gives_it() {
        assert_eq!(MAJOR_VERSIONS.map(|major| file_name(major, true)), ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]);
        assert_eq!(MAJOR_VERSIONS.map(|major| file_name(major, false)), ["libnvrtc.so.13", "libnvrtc.so.12"]);
    }

    #[test]
    fn the_advice_names_a_package_that_suits_the_driver() {
        let mismatch = advice(12, Some(13));
        assert!(mismatch.contains("is for CUDA 13") && mismatch.contains("nvidia-cuda-nvrtc-cu12"), "{mismatch}");
        assert!(advice(14, None).contains("nvidia-cuda-nvrtc==13.*"));
    }
}
