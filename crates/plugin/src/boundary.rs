//! What a plugin does at the C boundary.

use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::{self, Status, Text};

/// Exports the entry point. Its table holds the functions of the same names that are in scope.
#[macro_export]
macro_rules! export_table {
    (exact: $exact:literal) => {
        #[unsafe(no_mangle)]
        extern "C" fn widelane_plugin() -> *const $crate::abi::Plugin {
            use $crate::abi;
            static TABLE: abi::Plugin = abi::Plugin {
                size: size_of::<abi::Plugin>() as u32,
                abi_version: abi::ABI_VERSION,
                exact: $exact as u32,
                open,
                close,
                check_layer,
                check_head,
                load_layers,
                load_head,
                unload_head,
                new_state,
                free_state,
                forward,
                take_usage,
                weight_bytes_sent,
            };
            &TABLE
        }
    };
}

/// Turns a failure or a panic into a status and a message, so that no panic crosses the boundary.
pub fn guarded(text: &mut Text, work: impl FnOnce() -> Result<(), (Status, String)>) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let cause = cause.unwrap_or("a panic");
        Err((abi::FAILED, format!("the plugin has a bug ({cause}); report it, and use --offload none")))
    });
    let Err((status, message)) = outcome else { return abi::OK };
    *text = message.as_str().into();
    status
}

/// # Safety
/// `text` must be null or a C string.
pub unsafe fn optional_text(text: *const c_char) -> Option<String> {
    // SAFETY: by the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}
