//! The part of OpenVINO's C API that the plugin calls, as `openvino/c/*.h` declares it.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;

use crate::Result;

/// Older releases number their element types differently.
const OLDEST_RELEASE: u32 = 2026;

/// A pointer to any of OpenVINO's opaque objects.
pub type Object = *mut c_void;
type Text = *const c_char;

#[repr(C)]
pub struct Shape {
    pub rank: i64,
    pub dims: *const i64,
}

#[repr(C)]
#[derive(Default)]
pub struct Devices {
    pub names: *const Text,
    pub count: usize,
}

macro_rules! functions {
    ($($name:ident: $signature:ty;)*) => {
        pub struct Api {
            $(pub $name: $signature,)*
            _library: Library,
        }

        impl Api {
            fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is the header's, and the library is kept beside its functions.
                unsafe { Ok(Self { $($name: *library.get(concat!("ov_", stringify!($name)))?,)* _library: library }) }
            }
        }
    };
}

functions! {
    get_openvino_version: unsafe extern "C" fn(*mut [Text; 2]) -> c_int;
    version_free: unsafe extern "C" fn(*mut [Text; 2]);
    get_last_err_msg: unsafe extern "C" fn() -> Text;
    free: unsafe extern "C" fn(Text);
    core_create: unsafe extern "C" fn(*mut Object) -> c_int;
    core_free: unsafe extern "C" fn(Object);
    core_get_available_devices: unsafe extern "C" fn(Object, *mut Devices) -> c_int;
    available_devices_free: unsafe extern "C" fn(*mut Devices);
    core_get_property: unsafe extern "C" fn(Object, Text, Text, *mut Text) -> c_int;
    core_set_property: unsafe extern "C" fn(Object, Text, ...) -> c_int;
    core_read_model_from_memory_buffer: unsafe extern "C" fn(Object, *const u8, usize, Object, *mut Object) -> c_int;
    core_compile_model: unsafe extern "C" fn(Object, Object, Text, usize, *mut Object, ...) -> c_int;
    core_import_model: unsafe extern "C" fn(Object, *const u8, usize, Text, *mut Object) -> c_int;
    model_free: unsafe extern "C" fn(Object);
    compiled_model_export_model: unsafe extern "C" fn(Object, Text) -> c_int;
    compiled_model_create_infer_request: unsafe extern "C" fn(Object, *mut Object) -> c_int;
    compiled_model_free: unsafe extern "C" fn(Object);
    infer_request_set_input_tensor_by_index: unsafe extern "C" fn(Object, usize, Object) -> c_int;
    infer_request_set_output_tensor_by_index: unsafe extern "C" fn(Object, usize, Object) -> c_int;
    infer_request_infer: unsafe extern "C" fn(Object) -> c_int;
    infer_request_free: unsafe extern "C" fn(Object);
    tensor_create: unsafe extern "C" fn(c_int, Shape, *mut Object) -> c_int;
    tensor_create_from_host_ptr: unsafe extern "C" fn(c_int, Shape, *mut u8, *mut Object) -> c_int;
    tensor_data: unsafe extern "C" fn(Object, *mut *mut u8) -> c_int;
    tensor_free: unsafe extern "C" fn(Object);
}

impl Api {
    /// The library is never unloaded, because its threads outlive its objects.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(|| Self::load(&super::find::library()?)).as_ref().map_err(Clone::clone)
    }

    fn load(path: &Path) -> Result<Self> {
        let remedy = format!("install OpenVINO {OLDEST_RELEASE} or later");
        // SAFETY: this is the user's OpenVINO, whose initialisers ask nothing of their caller.
        let api = unsafe { Library::new(path) }.and_then(Self::bind).map_err(|error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            format!("cannot load {}: {cause}; {remedy}", path.display())
        })?;
        let version = api.version()?;
        match version.split('.').next().and_then(|year| year.parse().ok()) {
            Some(OLDEST_RELEASE..) => Ok(api),
            _ => Err(format!("{} is OpenVINO {version}; {remedy}", path.display())),
        }
    }

    /// Such as `2026.5.1-23908-…`.
    pub fn version(&self) -> Result<String> {
        let mut version = [std::ptr::null(); 2];
        // SAFETY: `ov_version_t` is two strings, the build first, which live until they are freed.
        unsafe {
            self.check("give its version", (self.get_openvino_version)(&mut version))?;
            let build = text(version[0]);
            (self.version_free)(&mut version);
            Ok(build)
        }
    }

    /// Turns a failed status into OpenVINO's message.
    pub fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the message is null or a copy, which is ours to free.
        let message = unsafe { self.take_text((self.get_last_err_msg)()) };
        // The lines before the cause only name OpenVINO's own source files.
        let lines: Vec<_> =
            message.lines().filter(|line| !line.is_empty() && !line.starts_with("Exception from")).collect();
        Err(format!("OpenVINO could not {action} (status {status}): {}", lines.join(" ")))
    }

    /// # Safety
    /// `owned` is null, or a string that OpenVINO gave its caller to free.
    pub unsafe fn take_text(&self, owned: Text) -> String {
        // SAFETY: as the caller promises.
        unsafe {
            let copy = text(owned);
            (self.free)(owned);
            copy
        }
    }
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text(pointer: Text) -> String {
    // SAFETY: as the caller promises.
    unsafe { widelane_plugin::boundary::optional_text(pointer) }.unwrap_or_default()
}
